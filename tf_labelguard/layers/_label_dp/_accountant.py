"""The epsilon that the most exposed example has spent. It is kept in weights, so every checkpoint has it."""

import secrets
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard.layers._label_dp import _ledger
from tf_labelguard.ops.internal import require

OTHER_KEY = (
    "This model was trained with another key, and a new key would randomise every label afresh. "
    "Set key_file to the original file, on every worker."
)
# The slots of `state`. DRAWS counts the most exposed example's draws under the latest SETTING.
SETTING, DRAWS, GENERATION, KEY, PASS = range(5)


def over_cap(cap: float) -> str:
    return (
        f"Another draw of a label would spend more than max_epsilon={cap:g}, so no gradient is sent. Stop "
        "here or raise the cap. With ids=, and labels that do not change, further epochs are free."
    )


def copies(variable: keras.Variable) -> tuple[tf.Variable, ...]:
    """The variable on each of this process's replicas."""
    return tuple(getattr(variable.value, "values", (variable.value,)))


def read(variable: keras.Variable) -> Any:
    with tf.init_scope():
        return copies(variable)[0].numpy()


def write(variable: keras.Variable, value: Any) -> None:
    with tf.init_scope():
        for copy in copies(variable):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.convert_to_tensor(value, copy.dtype))


class Accountant(keras.layers.Layer):
    def __init__(self, ledger_ids: int, cap: float | None) -> None:
        super().__init__(name="accountant", dtype="float32")
        self.cap, self._buckets = cap, _ledger.buckets_for(ledger_ids)
        # PASS holds this while a declared pass is unpaid, and its negative once paid. So a pass that was
        # open when a checkpoint was written is not open after a restart.
        self._token = secrets.randbits(62) + 1
        options = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.total = self.add_weight(name="total", shape=[], dtype="float64", **options)
        self.state = self.add_weight(name="state", shape=[5], dtype="int64", **options)
        shape = [self._buckets + 1, _ledger.SLOTS]
        self.ledger = self.add_weight(name="ledger", shape=shape, dtype="int64", **options)
        self.built = True

    def allows(self, total: Any) -> Any:
        return self.cap is None or total <= self.cap * (1 + 1e-9)

    def declare_pass(self, is_open: bool) -> None:
        state = read(self.state)
        state[PASS] = self._token if is_open else 0
        write(self.state, state)

    def charge(
        self, epsilon: float, setting: int, key: int, entries: tf.Tensor | None, most: int, valid: tf.Tensor
    ) -> tf.Tensor:
        """Pays for one batch, and tells whether it may be sent.

        Args:
            setting: Names the mechanism. Another one's draws are independent, so counting starts anew.
            key: The key's fingerprint, or 0 for fresh draws.
            entries: The batch's ledger entries, if there is a ledger.
            most: The most draws that a key can give one example.
            valid: False for a batch that is refused anyway.
        """
        handle = self.state.value.handle
        state = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        old_setting, draws, generation, old_key, passes = tf.unstack(state, 5)
        same = old_setting == setting
        draws = tf.where(same, draws, 0)
        generation = tf.where(same, generation, generation % (_ledger.GENERATIONS - 1) + 1)
        if key:
            keys = _from_all_replicas(tf.constant([key], tf.int64))
            right_key = tf.reduce_all(keys == key) & ((old_key == 0) | (old_key == key))
            require(right_key, OTHER_KEY)
            needed = tf.maximum(draws, 1)
            if entries is not None:
                entries = _from_all_replicas(entries)
                table = self.ledger.value.handle
                count = tf.cond(
                    right_key & valid,
                    lambda: _ledger.record(table, self._buckets, entries, generation),
                    lambda: needed,
                )
                needed = tf.maximum(needed, tf.minimum(count, most))
            valid &= right_key
            old_key = tf.constant(key, tf.int64)
        else:
            needed = draws + tf.cast((passes != -self._token) | ~same, tf.int64)
            passes = tf.where(passes == self._token, -passes, passes)

        total_handle = self.total.value.handle
        old_total = tf.raw_ops.ReadVariableOp(resource=total_handle, dtype=tf.float64)
        total = old_total + tf.cast(needed - draws, tf.float64) * epsilon
        if self.cap is not None:
            require(self.allows(total), over_cap(self.cap))
            valid &= self.allows(total)
        new_state = tf.stack([tf.constant(setting, tf.int64), needed, generation, old_key, passes])
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(valid, new_state, state))
        tf.raw_ops.AssignVariableOp(resource=total_handle, value=tf.where(valid, total, old_total))
        return valid


def _from_all_replicas(rows: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return rows if context.num_replicas_in_sync == 1 else context.all_gather(rows, axis=0)
