"""Runs a NumPy function inside a training step, once for all replicas, in the process that has the key."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.ops._errors import require
from tf_labelguard.ops._inputs import as_tensor, per_row
from tf_labelguard.ops._replicas import replica_count, summed
from tf_labelguard.privacy._key import digest
from tf_labelguard.privacy._rows import NEEDS_IDS, SAMPLED_INPUTS, sample_weights_and_base

_TEXT_BYTES = 256
_NAMES = ("ids", "users", "id_numbers", "user_numbers")


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process runs the first replica, and so is the only one that needs the key."""
    return (
        not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        or strategy.extended.should_checkpoint
    )


def on_host(
    function: Callable[..., Sequence[np.ndarray]],
    columns: Mapping[Any, tf.Tensor],
    shared: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Calls `function(columns, *shared)`, with the columns of all replicas joined in their order.

    Its first result has a row for each of those, and each replica gets its own. All get the other results,
    but of a message only whether it is empty.
    """
    if _compat.under_xla():
        raise ValueError(
            "A guard with a proof asks its account on the host, which XLA cannot. Let "
            "compile(jit_compile=True) compile the step, and not a function of your own."
        )
    if replica_count() > 1:
        return _on_first_replica(function, columns, shared, specs)
    return _call(function, columns, shared, specs)


def _call(
    function: Callable[..., Sequence[np.ndarray]],
    columns: Mapping[Any, tf.Tensor],
    shared: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    def unpacked(*arrays: np.ndarray) -> Sequence[np.ndarray]:
        return function(dict(zip(columns, arrays, strict=False)), *arrays[len(columns) :])

    place: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        place = tf.device(tf.config.list_logical_devices("CPU")[0].name)  # The coordinator, and no worker.
    with place:
        results = tf.numpy_function(unpacked, [*columns.values(), *shared], [spec.dtype for spec in specs])
    return [tf.ensure_shape(x, spec.shape) for x, spec in zip(tf.nest.flatten(results), specs, strict=True)]


def _on_first_replica(
    function: Callable[..., Sequence[np.ndarray]],
    columns: Mapping[Any, tf.Tensor],
    shared: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    replica, rows = _compat.replica_id_in_cluster(), tf.shape(next(iter(columns.values())))[0]
    counts = summed(rows * tf.one_hot(replica, replica_count(), dtype=tf.int32))
    before, after = tf.reduce_sum(counts[:replica]), tf.reduce_sum(counts[replica + 1 :])
    texts = {name for name, column in columns.items() if column.dtype == tf.string}
    joined = {}
    for name, column in columns.items():
        numbers = _as_numbers(column)
        joined[name] = summed(tf.pad(numbers, [[before, after], *[[0, 0]] * (numbers.shape.rank - 1)]))

    def with_texts(arrays: dict[Any, np.ndarray], *more: np.ndarray) -> Sequence[np.ndarray]:
        for name in texts:
            arrays[name] = np.ascontiguousarray(arrays[name]).view(f"S{_TEXT_BYTES}")[..., 0].astype(object)
        return function(arrays, *more)

    # Every replica runs every collective, so the others add zeros.
    if replica == 0:
        own = _call(with_texts, joined, shared, specs)
    else:
        shapes = [[tf.reduce_sum(counts), *specs[0].shape[1:]], *(spec.shape for spec in specs[1:])]
        own = [tf.zeros(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]
    results = [_shared_message(x) if x.dtype == tf.string else summed(x) for x in own]
    return [results[0][before : before + rows], *results[1:]]


def _shared_message(message: tf.Tensor) -> tf.Tensor:
    is_elsewhere = (summed(tf.strings.length(message)) > 0) & (message == "")
    return tf.where(is_elsewhere, "The chief refused this step, and its own error says why.", message)


def _as_numbers(column: tf.Tensor) -> tf.Tensor:
    """In a type that collectives carry."""
    if column.dtype.is_floating:
        return column
    if column.dtype != tf.string:
        return tf.cast(column, tf.int64)
    fits = tf.reduce_all(tf.strings.length(column) <= _TEXT_BYTES)
    require(
        fits, f"Over several replicas an ID, user or group may have {_TEXT_BYTES} bytes. Hash longer ones."
    )
    return tf.io.decode_raw(column, tf.int64, fixed_length=_TEXT_BYTES)


def row_name_columns(row_names: Mapping[str, Any], labels: tf.Tensor) -> dict[str, tf.Tensor]:
    """What `Rows.named` reads, with one value for each row of `labels`."""
    if row_names.get("ids") is None and row_names.get("id_numbers") is None:
        raise ValueError(NEEDS_IDS)
    columns = {}
    for role in _NAMES:
        if row_names.get(role) is not None:
            column = as_tensor(role, row_names[role])
            if column.dtype != tf.string and not column.dtype.is_integer:
                raise ValueError(
                    f"{role} must be integers or text, but are {column.dtype.name}, which rounds long IDs "
                    "together. In pandas, one missing ID turns the whole column into floats."
                )
            columns[role] = per_row(column, labels, f"{role} must have one value for each row.")
    if (samples := _samples(row_names.get("features") or {})) is not None:
        columns["samples"] = samples
    return columns


def _samples(features: Mapping[str, Any]) -> tf.Tensor | None:
    """A few bits from each of the first inputs whose rows have a fixed shape."""
    dense = {name: x for name, x in sorted(features.items()) if isinstance(x, tf.Tensor | np.ndarray)}
    tensors = {name: as_tensor("features", x) for name, x in dense.items()}
    fixed = [(name, x) for name, x in tensors.items() if x.shape[1:].num_elements()][:SAMPLED_INPUTS]
    if not fixed:
        return None
    signature = digest([(name, x.dtype.name, x.shape[1:].num_elements()) for name, x in fixed])
    weights, base = sample_weights_and_base(signature, len(fixed))
    hashes = tf.stack([tf.fingerprint(x)[:, 0] for _, x in fixed], axis=1)
    return base + tf.reduce_sum(tf.cast(hashes, tf.int64) % 16 * weights, axis=1)
