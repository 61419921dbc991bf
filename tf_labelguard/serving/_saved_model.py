"""Writes concrete functions as a SavedModel."""

import contextlib
import errno
import keyword
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tf_labelguard.serving._protocol import SIGNATURE


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """TensorFlow reports a failed write in an error of its own, which ends in the system's words."""
    try:
        yield
    except tf.errors.OpError as error:
        for number in errno.errorcode:
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number)) from error
        raise


def node_names(names: Iterable[str]) -> dict[str, str]:
    """A graph node cannot be called "Home town", nor differ from another only in punctuation."""
    nodes, taken = {}, {"self"}  # A signature is called from Python with keywords.
    for index, name in enumerate(names):
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        usable = re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and plain.lower() not in taken
        nodes[name] = name if usable and not keyword.iskeyword(name) else f"input{index}_{plain}"
        taken |= {plain.lower(), nodes[name].lower()}
    return nodes


def save(
    model: keras.layers.Layer,
    signatures: Mapping[str, Any],
    path: Path,
    nodes: Mapping[str, str],
    aliases: Sequence[str],
) -> None:
    """Tracks only what the default signature reads, so no adversary, shadow head or accountant is written.

    `nodes` gives each input's node, and `aliases` are further names of the default signature.
    """
    root, serve = tf.Module(), signatures[SIGNATURE]
    order = {id(variable.value): index for index, variable in enumerate(model.variables)}
    root.weights = sorted(serve.variables, key=lambda variable: order.get(id(variable), len(order)))
    parts = tf.train.TrackableView(model).descendants()
    resources = [part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)]
    root.tables = [
        part for part in resources if any(part.resource_handle is x for x in serve.captured_inputs)
    ]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with as_os_error():
        tf.saved_model.save(root, os.fspath(path), signatures=dict(signatures), options=options)
    if aliases or any(name != node for name, node in nodes.items()):
        _rename(path, list(signatures), nodes, aliases)


def _rename(path: Path, signatures: Sequence[str], nodes: Mapping[str, str], aliases: Sequence[str]) -> None:
    saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    definitions = saved.meta_graphs[0].signature_def
    for signature in signatures:
        inputs = definitions[signature].inputs
        tensors = {name: inputs[node].SerializeToString() for name, node in nodes.items()}
        inputs.clear()
        for name, tensor in tensors.items():
            inputs[name].ParseFromString(tensor)
    for alias in aliases:
        definitions[alias].ParseFromString(definitions[SIGNATURE].SerializeToString())
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    (path / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and describes the old bytes.
