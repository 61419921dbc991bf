"""Randomised response as a source of private labels. Nothing is reported before it is paid for."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.ops._cell import Cell, PerReplica
from tf_labelguard.ops._inputs import as_tensor, per_row, require
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.privacy import _ids, _ledger_format_1
from tf_labelguard.privacy._account import Cost, over_cap, within
from tf_labelguard.privacy._accountant import Accountant, charge_name, from_all_replicas, read
from tf_labelguard.privacy._compiled_ledger import CompiledLedger, is_first_of_its_name
from tf_labelguard.privacy._keyring import Keyring
from tf_labelguard.privacy._randomizer import Key, Mechanism, fingerprint

_MOST_REPORT_BITS = 20
_MOST_LOOKS = 256
_NO_LEDGER = "An ID keeps one label and one spelling. With ledger_ids=0 nothing checks that."
_EARLIER_REPORTS = (
    "Some reports were sent before this account kept first reports. The labels of those examples have not "
    "changed since, unless the model's own ledger holds them."
)
_TEXT_UNDER_XLA = (
    "XLA cannot compile text IDs. Use lg.protect, which reads them outside XLA; or give integer IDs, or "
    "jit_compile=False."
)


class RandomizedResponse:
    """One guard's draws, keyed by ID or fresh.

    Attributes:
        uses_ids: Whether the latest draws were keyed.
        syncs_each_step: Whether new reports are flushed to the disk itself before a step goes on. `fit`
            turns that off, since its gradients leave the process only in what it saves.
    """

    def __init__(self, keyring: Keyring, accountant: Accountant, ledger_ids: int | None) -> None:
        self.keyring, self.accountant = keyring, accountant
        self._keeps_first_reports = ledger_ids is None or _checks.count("ledger_ids", ledger_ids, least=0) > 0
        self._room = ledger_ids or 0
        self.syncs_each_step = True
        self.uses_ids = keyring.key_file is not None
        self._keys, self._compiled = PerReplica(), PerReplica()
        self._watch = _ids.SharedIdWatch()
        self._latest: tuple[int, Mechanism] | None = None

    @property
    def shared_ids_seen(self) -> bool:
        return self._watch.warned

    def open(self) -> bytes:
        """The secret. Its account is the accountant's from here on."""
        secret = self.keyring.secret(self.accountant.known_key())
        self.accountant.use(self.keyring.account(secret) or self.accountant.account)
        return secret

    def spent(self) -> float:
        """It creates no key, and a model without its key still tells what its weights hold."""
        if self.keyring.key_file is not None and os.path.exists(self.keyring.key_file):
            try:
                secret = self.keyring.secret(self.accountant.known_key())
            except ValueError:
                return self.accountant.settle()
            self.accountant.use(self.keyring.account(secret) or self.accountant.account)
        return self.accountant.settle()

    def check_new_pass(self, epsilon: float) -> None:
        """Refuses a pass before its first step, if its key is wrong or its draws cannot be paid for."""
        cap = self.accountant.cap
        draws_afresh = not self.uses_ids and self.keyring.seed is None
        if self.keyring.key_file is not None:
            self.open()
        elif cap is not None and draws_afresh and not within(self.accountant.settle() + epsilon, cap):
            raise ValueError(over_cap(cap))

    def examples_by_look(self) -> tuple[int, ...]:
        if self._latest is None:
            return ()
        (key_print, mechanism), account = self._latest, self.accountant.account
        counts: list[int] = []
        while account.has_ledger(name := charge_name(key_print, mechanism.setting, len(counts))):
            (ledger := account.ledger(name, mechanism.report_bits)).exchange()
            counts.append(ledger.count)
        return tuple(counts)

    def exchange(self) -> None:
        """Records what compiled steps have reported."""
        for ledger, signs in self._compiled.values():
            ledger.exchange()
            if self.syncs_each_step:
                self.accountant.account.sync()
            self._watch.see(*(counts := signs.read().numpy()))
            signs.add(-counts)

    def fresh(
        self, mechanism: Mechanism, labels: Sequence[tf.Tensor], valid: tf.Tensor, key: tf.Tensor, path: str
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """New draws, and whether they may be sent."""
        self.uses_ids = False
        if not self.keyring.lasts:
            self.accountant.follow_lineage()
        paid = self.accountant.pay_for_fresh_draws(mechanism.epsilon, valid)
        return mechanism.randomize_afresh(labels, key, path), paid

    def keyed(
        self,
        mechanism: Mechanism,
        labels: Sequence[tf.Tensor],
        valid: tf.Tensor,
        ids: Any,
        looks: Any,
        path: str,
        *,
        marks_weights: bool = True,
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The first report of each ID at its look, and whether they may be sent."""
        if _compat.under_xla() and as_tensor("ids", ids).dtype == tf.string:
            raise ValueError(_TEXT_UNDER_XLA)
        self.uses_ids = True
        rows = tf.reshape(labels[0], [-1, mechanism.tasks[0].columns])
        draw_ids, examples, sound = _ids.id_numbers(ids)
        draw_ids = per_row(draw_ids, rows, "There must be one ID for each row.")
        valid &= sound
        if looks is not None:
            looks, sound = self._checked_looks(looks, rows)
            valid &= sound
        key, key_print = self._keys.get((mechanism, self.keyring.key_file), lambda: self._pay(mechanism))
        if marks_weights:
            valid = self.accountant.mark_keyed(key_print * self.keyring.lasts, mechanism.setting, valid)
        if not self._keeps_first_reports:
            return mechanism.randomize(labels, key.words.read(), draw_ids, path), valid

        codes, pseudonyms = mechanism.pack(labels), key.pseudonyms(examples, path)
        if looks is None and marks_weights and self.accountant.ledger.shape[0] > 1:
            earlier = pseudonyms if examples is draw_ids else key.pseudonyms(draw_ids, path)
            table = self.accountant.ledger.value
            labels = mechanism.unpack(_ledger_format_1.first_codes(table, earlier, codes))
        reports = mechanism.pack(mechanism.randomize(labels, key.words.read(), draw_ids, path, looks))
        report_mask = 2**mechanism.report_bits - 1
        entries = (pseudonyms[:, 0] & ~report_mask) | reports | 2**62  # No entry is 0.
        first, valid = self._first_reports(mechanism, key_print, entries, codes, looks, valid)
        return mechanism.unpack(first & report_mask), valid

    def _checked_looks(self, looks: Any, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not self._keeps_first_reports or _cannot_call_host():
            raise ValueError(
                "looks= needs the ledger of first reports on the host. Leave out ledger_ids=0, and let "
                "compile(jit_compile=True) compile the step, not a function of your own."
            )
        given = per_row(tf.cast(as_tensor("looks", looks), tf.float64), rows, "Give one look for each row.")
        numbers = tf.clip_by_value(tf.cast(given, tf.int64), 0, _MOST_LOOKS - 1)
        sound = tf.reduce_all(tf.cast(numbers, tf.float64) == given)
        require(sound, f"A look must be a whole number from 0 to {_MOST_LOOKS - 1}: 0 first, then 1.")
        return numbers, sound

    def _pay(self, mechanism: Mechanism) -> tuple[Key, int]:
        if self._keeps_first_reports and mechanism.report_bits > _MOST_REPORT_BITS:
            raise ValueError(
                "The ledger cannot hold this many tasks. Pass ledger_ids=0 if labels never change."
            )
        if not self.keyring.lasts:
            self.accountant.follow_lineage()
        secret = self.open()
        account, key_print = self.accountant.account, fingerprint(secret)
        name = charge_name(key_print, mechanism.setting)
        with account.locked():
            reported_before = account.has_paid(name) and not account.has_ledger(name)
            account.pay(name, Cost(mechanism.epsilon), self.accountant.cap)
            if self._keeps_first_reports:
                account.ledger(name, mechanism.report_bits)
        if not self._keeps_first_reports:
            account.note(_NO_LEDGER)
        elif reported_before and account.folder is not None:
            account.note(_EARLIER_REPORTS)
            if not read(self.accountant.ledger).any():
                warnings.warn(
                    f"This key has sent reports that {account.folder} does not hold, so a label that has "
                    "changed since could show. If there is an earlier account folder, restore it; if labels "
                    "changed, raise revision=.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self.accountant.note_paid(mechanism.setting if self.keyring.lasts else 0)
        self._latest = key_print, mechanism
        return Key(secret, mechanism), key_print

    def _first_reports(
        self,
        mechanism: Mechanism,
        key_print: int,
        entries: tf.Tensor,
        codes: tf.Tensor,
        looks: tf.Tensor | None,
        valid: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each replica records the global batch, since an ID may come to another worker next time."""
        own_rows = tf.shape(entries)[0]
        columns = tf.stack([entries, codes, tf.zeros_like(codes) if looks is None else looks], 1)
        if replica_count() > 1:
            sizes = from_all_replicas(tf.stack([own_rows, tf.cast(valid, tf.int32)])[None])
            start, valid = tf.reduce_sum(sizes[: _compat.replica_id(), 0]), tf.reduce_all(sizes[:, 1] == 1)
            columns = from_all_replicas(columns)
        if _cannot_call_host():
            first, valid = self._in_graph(mechanism, key_print, columns[:, 0], columns[:, 1], valid)
        elif tf.executing_eagerly():
            first = tf.constant(self._on_host(mechanism, key_print, columns.numpy(), bool(valid)))
        else:
            on_host = functools.partial(self._on_host, mechanism, key_print)
            first = tf.numpy_function(on_host, [columns, valid], tf.int64)
        if replica_count() > 1:
            first = first[start : start + own_rows]
        return tf.ensure_shape(first, entries.shape), valid

    def _on_host(self, mechanism: Mechanism, key_print: int, columns: np.ndarray, valid: bool) -> np.ndarray:
        (entries, codes, looks), account = columns.T, self.accountant.account
        first = entries.copy()
        if not valid:
            return first
        for look in map(int, np.unique(looks)) if looks.any() else [0]:
            name, rows = charge_name(key_print, mechanism.setting, look), looks == look
            account.pay(name, Cost(mechanism.epsilon), self.accountant.cap)
            ledger = account.ledger(name, mechanism.report_bits)
            first[rows] = ledger.first_reports(entries[rows])
            if self.syncs_each_step:
                ledger.sync()
            self._watch.see_batch(entries[rows], first[rows], codes[rows])
        return first

    def _in_graph(
        self, mechanism: Mechanism, key_print: int, entries: tf.Tensor, codes: tf.Tensor, valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        name = charge_name(key_print, mechanism.setting)

        def make() -> tuple[CompiledLedger, Cell]:
            account = self.accountant.account
            if account.folder is not None and self.syncs_each_step:
                warnings.warn(
                    "A step that you compile or schedule yourself cannot write to the key's account. Call "
                    "guard.check() after each step, before its gradient leaves. Otherwise a crash loses "
                    "the latest first reports, and a label that changes afterwards could show.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            ledger = account.ledger(name, mechanism.report_bits)
            return CompiledLedger(ledger, self._room, self, account), Cell(np.zeros(2, np.int64))

        ledger, signs = self._compiled.get(name, make)
        first, valid = ledger.first_reports(entries, valid)
        found = _ids.signs_of_shared_ids(~is_first_of_its_name(first), entries, first, codes)
        signs.add(tf.stack([tf.math.count_nonzero(found), tf.size(found, tf.int64)]))
        return first, valid


def _cannot_call_host() -> bool:
    on_remote_workers = isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)
    return _compat.under_xla() or on_remote_workers
