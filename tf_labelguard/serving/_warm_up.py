"""The requests that a server runs before it serves a version. They are constants, and nobody's record."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from tf_labelguard.serving._protocol import SIGNATURE, ServingError
from tf_labelguard.serving._saved_model import as_os_error

_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_BATCH_ROWS, _MOST_BATCH_VALUES = 32, 2**16
_ONE_PIXEL_GIF = b"GIF87a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
# A number and a text. The number 1 and the first text are also valid noise seeds.
_FILLINGS = ((1, b"1" * 32), (0, b""), (1, b""), (1, _ONE_PIXEL_GIF))


def read(path: Path) -> Iterator[predict_pb2.PredictRequest]:
    if (path / _FILE).exists():
        for record in tf.data.TFRecordDataset(os.fspath(path / _FILE)):
            yield prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request


def write(
    path: Path, examples: Mapping[str, tf.Tensor], run: Callable[[predict_pb2.PredictRequest], object]
) -> None:
    """Writes the first filling that `run` accepts, or no file: a failed warm-up would fail the load."""
    row_values = sum(x.shape[1:].num_elements() for x in examples.values())
    sizes = [1, _BATCH_ROWS] if row_values * _BATCH_ROWS <= _MOST_BATCH_VALUES else [1]
    for number, text in _FILLINGS:
        requests = [_request(examples, rows, number, text) for rows in sizes]
        try:
            for request in requests:
                run(request)
        except ServingError:
            continue
        with as_os_error(), tf.io.TFRecordWriter(os.fspath(path / _FILE)) as writer:
            for request in requests:
                log = prediction_log_pb2.PredictionLog()
                log.predict_log.request.CopyFrom(request)
                writer.write(log.SerializeToString())
        return


def _request(
    examples: Mapping[str, tf.Tensor], rows: int, number: int, text: bytes
) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest(model_spec={"signature_name": SIGNATURE})
    for name, x in examples.items():
        value = text if x.dtype == tf.string else x.dtype.as_numpy_dtype(number)
        proto = tf.make_tensor_proto(value, x.dtype, [rows, *x.shape[1:]])  # It holds the value once.
        request.inputs[name].CopyFrom(proto)
    return request
