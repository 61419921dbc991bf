"""Writes, verifies and publishes a SavedModel."""

import keyword
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from tf_labelguard._errors import InputError
from tf_labelguard._files import write_json
from tf_labelguard.serving import _graph_check, _versions
from tf_labelguard.serving._loaded import SIGNATURE, Loaded

_CARD_FORMAT = 1
_EXAMPLE_ROWS = 256
Predict = Callable[[Mapping[str, Any]], dict[str, np.ndarray]]


def _named(structure: Any, default: str, names: list[str] | None = None) -> dict[str, Any]:
    if isinstance(structure, Mapping):
        return dict(structure)
    parts = list(structure) if isinstance(structure, list | tuple) else [structure]
    if names is None or len(set(names)) != len(parts):
        names = [default] if len(parts) == 1 else [f"{default}_{index}" for index in range(len(parts))]
    return dict(zip(names, parts, strict=True))


def _example_tensors(model: keras.Model, examples: Any) -> dict[str, tf.Tensor]:
    declared = getattr(model, "inputs", None)
    names = [x.name for x in declared] if declared else None
    given = _named(
        examples, "input", None if any(n.startswith("keras_tensor") for n in names or ()) else names
    )
    order = sorted(given) if isinstance(examples, Mapping) else list(given)
    types = dict(zip(order, (x.dtype for x in declared), strict=False)) if declared else {}
    tensors = {name: tf.convert_to_tensor(np.asarray(given[name])[:_EXAMPLE_ROWS]) for name in given}
    return {
        name: x if x.dtype == tf.string else tf.cast(x, types.get(name, x.dtype))
        for name, x in tensors.items()
    }


def _limit(scores: tf.Tensor, decimals: int | None, label_only: bool) -> tf.Tensor:
    if decimals is None and not label_only:
        return scores
    if label_only and scores.shape.rank == 2 and scores.shape[1] > 1:
        return tf.one_hot(tf.argmax(scores, 1), scores.shape[1])
    return tf.round(scores * 10.0 ** (decimals or 0)) / 10.0 ** (decimals or 0)


def _node_names(names: Iterable[str]) -> dict[str, str]:
    """A graph node cannot be called "Home town", nor differ from another only in punctuation."""
    nodes, taken = {}, set()
    for index, name in enumerate(names):
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        usable = re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and plain.lower() not in taken
        nodes[name] = name if usable and not keyword.iskeyword(name) else f"input{index}_{plain}"
        taken.add(plain.lower())
    return nodes


def _save(model: keras.Model, serve: Any, path: Path, nodes: Mapping[str, str]) -> None:
    """Tracks only what `serve` reads, so no adversary, shadow head or accountant is written."""
    root = tf.Module()
    order = {id(variable.value): index for index, variable in enumerate(model.variables)}
    root.weights = sorted(serve.variables, key=lambda variable: order.get(id(variable), len(order)))
    parts = tf.train.TrackableView(model).descendants()
    resources = [part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)]
    root.tables = [
        part for part in resources if any(part.resource_handle is x for x in serve.captured_inputs)
    ]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, os.fspath(path), signatures={SIGNATURE: serve}, options=options)
    if renamed := {name: node for name, node in nodes.items() if name != node}:
        saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
        inputs = saved.meta_graphs[0].signature_def[SIGNATURE].inputs
        for name, node in renamed.items():
            inputs[name].CopyFrom(inputs[node])
            del inputs[node]
        (path / "saved_model.pb").write_bytes(saved.SerializeToString())
        (path / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and describes the old bytes.


def _write_warm_up(path: Path, examples: Mapping[str, tf.Tensor]) -> None:
    """Zeros and empty strings in the examples' shapes: an export must not carry anyone's record."""
    with tf.io.TFRecordWriter(os.fspath(path / "tf_serving_warmup_requests")) as writer:
        for rows in (1, _EXAMPLE_ROWS):
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = SIGNATURE
            for name, x in examples.items():
                blank = tf.zeros([rows, *x.shape[1:]], x.dtype)
                log.predict_log.request.inputs[name].ParseFromString(tf.io.serialize_tensor(blank).numpy())
            writer.write(log.SerializeToString())


def export(
    model: keras.Model,
    folder: str | os.PathLike[str],
    examples: Any,
    *,
    card: Mapping[str, Any] | Callable[[Predict], Mapping[str, Any]] | None = None,
    decimals: int | None = None,
    label_only: bool = False,
) -> Path:
    """Publishes `model` as the next version under `folder`, and returns that version's path.

    The version appears whole or not at all. It holds inference only: no guard, label input or secret.

    Args:
        model: Any Keras model: a released extractor, a guarded model, or either half of one.
        examples: A few input rows, as an array, a list of them or a dict. They set the signature and
            verify the export, and are not stored.
        card: Facts for the model card. A function gets the export's own `predict` and returns them; if it
            raises, nothing is published.
        decimals: Rounds the output probabilities, which blunts membership attacks.
        label_only: Serves only the predicted class: 0 or 1, or a one-hot row.
    """
    tensors = _example_tensors(model, examples)

    def run(inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        parts = [inputs[name] for name in tensors]
        packed = dict(inputs) if isinstance(examples, Mapping) else parts if len(parts) > 1 else parts[0]
        outputs = _named(model(packed, training=False), "output")
        return {name: tf.cast(x, tf.float32) if x.dtype.is_floating else x for name, x in outputs.items()}

    def limited(inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {name: _limit(x, decimals, label_only) for name, x in run(inputs).items()}

    if (decimals is not None or label_only) and any(np.any((x < 0) | (x > 1)) for x in run(tensors).values()):
        raise ValueError("decimals and label_only need probabilities. End the model in a sigmoid or softmax.")
    expected = limited(tensors)
    nodes = _node_names(tensors)
    specs = {name: tf.TensorSpec([None, *x.shape[1:]], x.dtype, nodes[name]) for name, x in tensors.items()}
    serve = tf.function(limited, autograph=False).get_concrete_function(specs)
    _graph_check.require_stock(serve.graph.as_graph_def())
    half = any("16" in layer.compute_dtype for layer in model._flatten_layers())

    try:
        with _versions.draft(Path(folder)) as path:
            _save(model, serve, path, nodes)
            (extra := path / "assets.extra").mkdir()
            _write_warm_up(extra, tensors)
            loaded = Loaded(path)  # This replays the warm-up.
            _graph_check.require_stock(loaded.meta_graph.graph_def)
            _verify(loaded.predict(tensors), expected, 1e-2 if half else 1e-5)
            facts = card(loaded.predict) if callable(card) else card
            about = {
                "inputs": {name: _describe(x) for name, x in tensors.items()},
                "outputs": {name: _describe(x) for name, x in expected.items()},
                "host_ops": _graph_check.host_ops(serve.graph.as_graph_def()),
                "decimals": decimals,
                "label_only": label_only,
                "versions": {
                    "tensorflow": tf.__version__,
                    "tf_labelguard": metadata.version("tf_labelguard"),
                },
            }
            write_json(extra / "model_card.json", {**(facts or {}), "format": _CARD_FORMAT, **about})
            return _versions.publish(path)
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror}. Choose another folder.") from error


def _describe(x: tf.Tensor) -> dict[str, Any]:
    return {"dtype": x.dtype.name, "shape": [None, *x.shape[1:]]}


def _verify(served: Mapping[str, np.ndarray], expected: Mapping[str, tf.Tensor], tolerance: float) -> None:
    for name, x in expected.items():
        if x.dtype.is_floating and not np.allclose(served[name], x, tolerance, tolerance):
            raise ValueError(
                f"The export's {name} is not finite or differs from the model's, so nothing was published. "
                "Check the model for NaN, and for layers that are random at inference."
            )
