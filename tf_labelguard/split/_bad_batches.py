"""Refuses a batch whose features would ruin the weights, and reports a step's refusals in plain words."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._tensors import is_float

_FAILED_CHECK = re.compile(r"assertion failed: \[((?:(?!\] \[).)*)\]\s*$", re.MULTILINE)


class BadBatch(tf.errors.InvalidArgumentError, ValueError):
    """A check inside a step failed. It is the same error whether the step ran eagerly or as a graph."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return BadBatch, (self.message,)


@contextlib.contextmanager
def plain_errors(guard: Guard) -> Iterator[None]:
    """Around a step. TensorFlow puts a check's message at the end of a long trace, and XLA drops it."""
    try:
        yield
    except tf.errors.OutOfRangeError:  # The end of the data.
        raise
    except tf.errors.OpError as error:
        guard.check()
        if failed := _FAILED_CHECK.search(error.message):
            raise BadBatch(codecs.escape_decode(failed[1])[0].decode()) from None
        raise
    guard.check()


class NanCheck:
    """A model may fill in a feature's NaN itself, so it is tried on the first batch that holds one.

    Args:
        predict: The model's outputs for a dict of features and any further arguments, without training.
    """

    def __init__(self, predict: Callable[..., Any]) -> None:
        self._predict = predict
        self._filled_in: set[str] = set()

    def in_step(self, features: Mapping[str, Any]) -> list[tf.Tensor]:
        """Returns what the rest of the step must wait for."""
        floats = [*filter(is_float, tf.nest.flatten(features, expand_composites=True))]
        if not floats or _compat.under_xla():
            return []
        parts = [part for part in tf.nest.flatten(features) if part is not None]

        def on_host(*values: tf.Tensor) -> str:
            given = iter(values)
            return self.refusal(tf.nest.map_structure(lambda x: x if x is None else next(given), features))

        def look_closer() -> tf.Tensor:
            message = tf.ensure_shape(tf.py_function(on_host, parts, tf.string), [])
            with tf.control_dependencies([tf.raw_ops.Assert(condition=message == "", data=[message])]):
                return tf.constant(True)

        total = tf.add_n([tf.cast(tf.reduce_sum(part), tf.float32) for part in floats])
        return [tf.cond(tf.math.is_finite(total), lambda: tf.constant(True), look_closer)]

    def refusal(self, features: Mapping[str, Any], *arguments: Any) -> str:
        """Why the model must not learn from these tensors. It is empty if it may."""
        for name in sorted(features.keys() - self._filled_in):
            if _is_finite(features[name]):
                continue
            others = tf.nest.map_structure(_zero_for_nan, dict(features), expand_composites=True)
            with tf.GradientTape() as tape:
                outputs = tf.nest.flatten(self._predict({**others, name: features[name]}, *arguments))
            if not _is_finite([outputs, tape.gradient(outputs, tape.watched_variables())]):
                return (
                    f"The feature {name!r} holds NaN or infinity, which would ruin the weights. Nothing was "
                    "learnt from this batch. Fill in those values, or leave out their rows."
                )
            self._filled_in.add(name)
        return ""


def _is_finite(tensors: Any) -> bool:
    floats = filter(is_float, tf.nest.flatten(tensors, expand_composites=True))
    return all(tf.reduce_all(tf.math.is_finite(part)) for part in floats)


def _zero_for_nan(x: Any) -> Any:
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x)) if is_float(x) else x
