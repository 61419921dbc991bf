"""The ledger's table in stock ops, for a step that cannot call the host: under XLA, or on remote workers."""

import atexit
import weakref

import numpy as np
import tensorflow as tf

from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._inputs import require
from tf_labelguard.privacy._ledger import MOST_LOAD, ReportLedger, slots_for

_LEAST_ROOM = 10_000_000
_JOURNAL = 2**18
_FULL = (
    "The table of first reports is full inside this compiled step, so no gradient is sent. Call "
    "guard.check() now and then, which makes room, or raise ledger_ids."
)
_in_use: list["CompiledLedger"] = []  # Keeps each one until its reports are recorded.


class CompiledLedger:
    """New entries also go to a short journal, from which the host takes them."""

    def __init__(self, ledger: ReportLedger, room: int, owner: object, account: object) -> None:
        _release_unused()
        self._ledger, self._owner = ledger, weakref.ref(owner)
        self._account = account  # A later guard with this key must find the same account, and so this table.
        self._room = max(room, _LEAST_ROOM)
        ledger.exchange()
        # Rows with nothing to write use the spare last place of the table and of the journal.
        self._table = Cell(np.zeros(1, np.int64), [None])
        self._journal = Cell(np.zeros(_JOURNAL + 1, np.int64))
        self._count = Cell(np.zeros([], np.int64))
        self._slots = Cell(np.zeros([], np.int64))
        self._fill(slots_for(ledger.count + self._room))
        ledger.mirrors.append(self)
        _in_use.append(self)

    def _fill(self, slots: int) -> None:
        with tf.init_scope():
            self._table.write(np.append(self._ledger.table_of(slots), 0))
            self._count.write(self._ledger.count)
            self._slots.write(slots)
        self._taken, self._size = self._ledger.count, slots

    def exchange(self) -> None:
        """Call between steps."""
        self._ledger.exchange()
        if self._ledger.count > 0.9 * MOST_LOAD * self._size:
            self._fill(2 * self._size)

    def take_new(self) -> np.ndarray:
        with tf.init_scope():
            first, self._taken = self._taken, int(self._count.read())
            if self._taken == first:
                return np.zeros(0, np.int64)
            if self._taken - first > _JOURNAL:
                table = self._table.read().numpy()[:-1]
                return np.array(table[table != 0])
            return np.array(_gather(self._journal, tf.constant(np.arange(first, self._taken) % _JOURNAL)))

    def add(self, entries: np.ndarray) -> None:
        with tf.init_scope():
            if self._ledger.count > MOST_LOAD * self._size and int(self._count.read()) == self._taken:
                self._fill(slots_for(self._ledger.count + self._room))
            else:
                self.first_reports(tf.constant(entries), tf.constant(True))

    def first_reports(self, entries: tf.Tensor, valid: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """As `ReportLedger.first_reports`, and whether they could be recorded."""
        slots, count, shift = self._slots.read(), self._count.read(), self._ledger.report_bits
        has_room = tf.cast(count + tf.size(entries, tf.int64), tf.float64) < 0.9 * tf.cast(slots, tf.float64)
        require(has_room, _FULL)
        valid &= has_room
        names = tf.bitwise.right_shift(entries, shift)
        writes = valid & is_first_of_its_name(names)

        def probe(slot: tf.Tensor, found: tf.Tensor, new: tf.Tensor) -> list[tf.Tensor]:
            # Rows that want one slot race, and the losers move on.
            claims = writes & (found == 0) & (_gather(self._table, slot) == 0)
            with tf.control_dependencies([_scatter(self._table, tf.where(claims, slot, slots), entries)]):
                held = _gather(self._table, slot)
            mine = tf.bitwise.right_shift(held, shift) == names
            slot = tf.where(mine, slot, (slot + 1) & (slots - 1))
            return [slot, tf.where(mine, held, found), new | (claims & mine)]

        _, found, new = tf.while_loop(
            lambda slot, found, new: valid & tf.reduce_any(found == 0),
            probe,
            [names & (slots - 1), tf.zeros_like(entries), tf.zeros_like(writes)],
        )
        added = tf.cast(new, tf.int64)
        places = tf.where(new, (count + tf.cumsum(added, exclusive=True)) % _JOURNAL, _JOURNAL)
        recorded = [_scatter(self._journal, places, entries), self._count.add(tf.reduce_sum(added))]
        with tf.control_dependencies(recorded):
            return tf.where(valid, found, entries), tf.identity(valid)


def is_first_of_its_name(names: tf.Tensor) -> tf.Tensor:
    order = tf.argsort(names, stable=True)
    ordered = tf.gather(names, order)
    differs = ordered != tf.concat([ordered[:1] - 1, ordered[:-1]], 0)
    return tf.scatter_nd(order[:, None], tf.cast(differs, tf.int64), tf.shape(names)) > 0


def _gather(cell: Cell, places: tf.Tensor) -> tf.Tensor:
    values = tf.raw_ops.ResourceGather(resource=cell.handle, indices=places, dtype=tf.int64)
    return tf.ensure_shape(values, places.shape)


def _scatter(cell: Cell, places: tf.Tensor, values: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.ResourceScatterNdUpdate(ref=cell.handle, indices=places[:, None], updates=values)


def _release_unused() -> None:
    for compiled in [each for each in _in_use if each._owner() is None]:
        compiled._ledger.sync()
        compiled._ledger.mirrors.remove(compiled)
        _in_use.remove(compiled)


@atexit.register
def _record_all() -> None:
    for compiled in _in_use:
        compiled._ledger.sync()
