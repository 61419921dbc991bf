"""Mutable tensors that no model, checkpoint or export can see."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_labelguard._base._compat import replica_id

# TensorFlow frees a resource of this name with its last handle, and never shares it.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


class Cell:
    """A bare resource. Unlike a `tf.Variable` it is not tracked or mirrored, and any trace may make one."""

    def __init__(self, value: np.ndarray, shape: Sequence[int | None] | None = None) -> None:
        self.dtype = tf.as_dtype(value.dtype)
        self.shape = tf.TensorShape(value.shape if shape is None else shape)
        with tf.init_scope():
            if not tf.executing_eagerly():
                raise RuntimeError("tf_labelguard needs TensorFlow 2 behaviour. Leave eager execution on.")
            self.handle = tf.raw_ops.VarHandleOp(dtype=self.dtype, shape=self.shape, shared_name=_ANONYMOUS)
            self.write(value)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def write(self, value: ArrayLike | tf.Tensor) -> tf.Operation:
        """Returns the op, for a gradient function, in which TensorFlow may drop what nothing depends on."""
        return tf.raw_ops.AssignVariableOp(
            resource=self.handle, value=tf.convert_to_tensor(value, self.dtype)
        )

    def add(self, value: ArrayLike | tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignAddVariableOp(
            resource=self.handle, value=tf.convert_to_tensor(value, self.dtype)
        )


class PerReplica:
    """One object for each replica and name, made on first use, on that replica's device."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, Hashable], Any] = {}

    def get(self, name: Hashable, make: Callable[[], Any]) -> Any:
        key = (replica_id(), name)
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def values(self) -> list[Any]:
        return list(self._made.values())

    def items(self) -> list[tuple[Any, Any]]:
        """This replica's."""
        return [(key[1], made) for key, made in self._made.items() if key[0] == replica_id()]
