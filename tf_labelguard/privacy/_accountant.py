"""Keeps a model's weights and its account in step, and charges draws that have no ID inside the graph.

The weights hold a copy of the total, so that a checkpoint carries it to another process. Loading older
weights lowers nothing, since the highest total is also held where no checkpoint reaches.
"""

import secrets
import warnings
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.ops._cell import Cell, PerReplica
from tf_labelguard.ops._inputs import require
from tf_labelguard.privacy import _ledger_format_1
from tf_labelguard.privacy._account import Account, over_cap, within
from tf_labelguard.privacy._keyring import OTHER_KEY

# The slots of `state`: the latest keyed setting, whether any draw was made, the number of the model's
# lineage, and the key's fingerprint. A fifth keeps the shape of stored models.
SETTING, TRAINED, LINEAGE, KEY = 0, 1, 2, 3
_LEAST_LINEAGE = 2**8  # Format 1 kept a small counter in that slot.
# With no key, the highest totals of all models in this process that were loaded from one another's weights.
_lineages: dict[int, set[Cell]] = {}
_NO_PASS, _UNPAID, _PAID = 0, 1, 2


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


def charge_name(key_print: int, setting: int, look: int = 0) -> str:
    return f"{key_print:x}-{setting:x}-{look}"


@dataclass(eq=False)
class _AccountInUse:
    account: Account = field(default_factory=Account)
    meters: PerReplica = field(default_factory=PerReplica)  # Each is (highest total, state of the pass).
    pass_state: int = _NO_PASS
    second_record: Account | None = None
    lineage: int | None = None


class Accountant(keras.layers.Layer):
    def __init__(self, ledger_ids: int, cap: float | None) -> None:
        super().__init__(name="accountant", dtype="float32")
        self.cap = cap
        options = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.total = self.add_weight(name="total", shape=[], dtype="float64", **options)
        self.state = self.add_weight(name="state", shape=[5], dtype="int64", **options)
        shape = _ledger_format_1.shape_for(ledger_ids)
        self.ledger = self.add_weight(name="ledger", shape=shape, dtype="int64", **options)
        self._unsaved = _AccountInUse()
        self.built = True

    @property
    def account(self) -> Account:
        return self._unsaved.account

    def known_key(self) -> int:
        """The fingerprint of the key that these weights were trained with, or 0."""
        return int(read(self.state)[KEY])

    def has_trained(self) -> bool:
        return bool(read(self.state)[TRAINED])

    def use(self, account: Account) -> None:
        """Goes on in another account, which takes over what was spent."""
        if account is not self.account:
            self._unsaved.account, notes = account, self.account.notes()
            for assumption in notes:
                account.note(assumption)
        self.settle()

    def follow_lineage(self) -> None:
        """For a model with no key: counts what older copies of it have spent since they were saved."""
        self._meter()
        state = read(self.state)
        if state[TRAINED] and int(state[LINEAGE]) not in _lineages:
            warnings.warn(
                "This model has no key, so its epsilon goes on from what its saved weights hold. Steps that "
                "were taken after they were saved are not counted. Train with ids= and key_file=.",
                RuntimeWarning,
                stacklevel=2,
            )
        if state[LINEAGE] < _LEAST_LINEAGE:
            state[LINEAGE] = self._unsaved.lineage or _LEAST_LINEAGE + secrets.randbits(62)
            write(self.state, state)
        self._unsaved.lineage = lineage = int(state[LINEAGE])
        _lineages.setdefault(lineage, set()).update(highest for highest, _ in self._unsaved.meters.values())

    def also_record_in(self, account: Account | None) -> None:
        """Keeps the total in a second place too, which a restart can find."""
        self._unsaved.second_record = account
        self.settle()

    def settle(self) -> float:
        """Brings the account and the weights to the higher of their totals, and returns it."""
        state, meters = read(self.state), self._unsaved.meters.values()
        with tf.init_scope():
            cells = [*(highest for highest, _ in meters), *_lineages.get(int(state[LINEAGE]), ())]
            held = max([float(read(self.total)), *(float(cell.read()) for cell in cells)])
            if held:
                keyed = state[KEY] and state[SETTING]
                self.account.carry_over(held, charge_name(state[KEY], state[SETTING]) if keyed else None)
            if (second := self._unsaved.second_record) is not None:
                self.account.carry_over(second.total().epsilon, None)
                second.carry_over(self.account.total().epsilon, None)
            total = self.account.total().epsilon
            if state[TRAINED] or meters:
                write(self.total, total)
                for highest, _ in meters:
                    highest.write(total)
        return total

    def note_paid(self, setting: int) -> None:
        """The weights name the latest setting, so that they can go on with it where the account is not."""
        self.settle()
        state = read(self.state)
        if state[KEY]:
            state[SETTING] = setting
            write(self.state, state)

    def settle_if_training(self) -> None:
        if self._unsaved.meters.values():
            self.settle()

    def prepare_to_save(self) -> None:
        """What is saved may reach the partner, so the account is on disk first."""
        self.settle_if_training()
        self.account.sync()

    def save_own_variables(self, store: Any) -> None:
        self.prepare_to_save()
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.settle_if_training()

    def declare_pass(self, *, paid: bool = False) -> None:
        """Until the pass ends, the first step pays for all."""
        self._set_pass(_PAID if paid else _UNPAID)

    def end_pass(self) -> bool:
        """Returns whether it was paid."""
        with tf.init_scope():
            paid = any(int(state.read()) == _PAID for _, state in self._unsaved.meters.values())
        paid |= self._unsaved.pass_state == _PAID
        self._set_pass(_NO_PASS)
        return paid

    def _set_pass(self, value: int) -> None:
        self._unsaved.pass_state = value
        with tf.init_scope():
            for _, state in self._unsaved.meters.values():
                state.write(value)

    def _meter(self) -> tuple[Cell, Cell]:
        def make() -> tuple[Cell, Cell]:
            return Cell(np.array(self.settle())), Cell(np.array(self._unsaved.pass_state, np.int64))

        meter: tuple[Cell, Cell] = self._unsaved.meters.get("meter", make)
        return meter

    def mark_keyed(self, key_print: int, setting: int, valid: tf.Tensor) -> tf.Tensor:
        """Notes a paid setting in the weights. Returns whether the batch may be sent: they have this key."""
        highest, _ = self._meter()
        state = self._read(self.state)
        right_key = (state[KEY] == 0) | (state[KEY] == key_print)
        if key_print:
            right_key &= tf.reduce_all(from_all_replicas(tf.constant([key_print], tf.int64)) == key_print)
        require(right_key, OTHER_KEY)
        valid &= right_key
        # A setting that weights brought along stays until `settle` has seen it.
        marks = tf.constant([setting if key_print else 0, 1, 0, key_print, 0], tf.int64)
        total = tf.maximum(self._read(self.total), highest.read())
        written = [
            self._assign(self.state, tf.where(valid & (state == 0), marks, state)),
            self._assign(self.total, total),
        ]
        with tf.control_dependencies(written):
            return tf.identity(valid)

    def pay_for_fresh_draws(self, epsilon: float, valid: tf.Tensor) -> tf.Tensor:
        """Charges a step, or the first step of a declared pass. Returns whether the batch may be sent."""
        highest, pass_cell = self._meter()
        pass_state, state = pass_cell.read(), self._read(self.state)
        before = tf.maximum(self._read(self.total), highest.read())
        needs_paying = pass_state != _PAID
        after = before + tf.cast(needs_paying, tf.float64) * epsilon
        if self.cap is not None:
            affordable = ~needs_paying | within(after, self.cap)
            require(affordable, over_cap(self.cap))
            valid &= affordable
        total = tf.where(valid, after, before)
        trained = tf.one_hot(TRAINED, 5, dtype=tf.int64) * tf.cast(valid, tf.int64)
        written = [
            highest.write(total),
            pass_cell.write(tf.where(valid & (pass_state == _UNPAID), tf.cast(_PAID, tf.int64), pass_state)),
            self._assign(self.total, total),
            self._assign(self.state, tf.maximum(state, trained)),
        ]
        with tf.control_dependencies(written):
            return tf.identity(valid)

    @staticmethod
    def _read(variable: keras.Variable) -> tf.Tensor:
        """This replica's own copy."""
        value = tf.raw_ops.ReadVariableOp(resource=variable.value.handle, dtype=variable.dtype)
        return tf.ensure_shape(value, variable.shape)

    @staticmethod
    def _assign(variable: keras.Variable, value: tf.Tensor) -> Any:
        return tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value)


def from_all_replicas(rows: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return rows if context is None or context.num_replicas_in_sync == 1 else context.all_gather(rows, axis=0)
