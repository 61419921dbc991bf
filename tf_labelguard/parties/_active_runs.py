"""The active party's runs on disk: which one to resume, how one begins, and how it ends."""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties import _history, _protocol
from tf_labelguard.parties._answerer import Answerer
from tf_labelguard.parties._batches import Batches, ModelBatch
from tf_labelguard.parties._exports import export_head
from tf_labelguard.parties._groups import ReceivedTokens
from tf_labelguard.parties._halves import Half, HalfBuilder
from tf_labelguard.parties._ids import CHUNK_IDS, IdSet, is_test
from tf_labelguard.parties._label_checks import positives_among, warn_of_matched_rows
from tf_labelguard.parties._learner import HeldOutLogits, Learner, Terms
from tf_labelguard.parties._matching import load_examples, save_examples
from tf_labelguard.parties._record import Record, has_answers
from tf_labelguard.parties._released import released_active_runs, released_labels_differ
from tf_labelguard.parties._result import result_document
from tf_labelguard.parties._runs import ENCODER, KEY, RESULT, RUN, Runs, sequence_of
from tf_labelguard.parties._schedule import BatchSchedule, BlockSchedule, TextOrder, TextOrderSchedule
from tf_labelguard.parties._spool import Spool
from tf_labelguard.parties._store import CHECKPOINT, Store
from tf_labelguard.privacy._keyring import Keyring


@dataclass(frozen=True)
class RunSettings:
    """What a run decided as it began.

    Attributes:
        key: A digest of the key file, if the guard uses one.
        is_released: Release 0.1.0 began it. It has a key of its own, and its shadow sees every input.
    """

    run: str
    protocol: int
    order_seed: str
    checkpoint_every: int
    rows: int
    has_proof: bool
    labels_digest: str
    key: str
    parent: str = ""
    groups: Sequence[str] = ()
    is_released: bool = False
    epsilon_apart: float = 0.0


def key_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def _require_key(path: Path, digest: str) -> None:
    if digest and key_digest(path) != digest:
        fault = "damaged, or another one" if path.exists() else "missing"
        raise InputError(
            f"The label key {path} is {fault}. Restore it from a backup, "
            "which spends no epsilon. A new key would randomise every label afresh, and spend it again."
        )


class ActiveRuns:
    """A run is known by its terms, its model and the rows' IDs and features. No label enters that."""

    def __init__(
        self, runs: Runs, spool: Spool, blueprint: HalfBuilder, terms: Terms, notify: Callable[[str], None]
    ) -> None:
        self.runs, self.folder, self.spool, self.notify = runs, runs.folder, spool, notify
        self.blueprint, self.cut, self.terms = blueprint, blueprint.cut, terms
        self.key_file = terms.own_key_file or self.folder / KEY
        is_only_looks = terms.looks not in blueprint.required_columns
        self.feature_names = [
            name for name in spool.feature_names if name != terms.looks or not is_only_looks
        ]
        rows = (
            () if terms.match == "partner" else (spool.ids.digest, spool.feature_names, spool.features_digest)
        )
        self.tag = hashlib.sha256(repr((terms.identity, blueprint.signature, rows)).encode()).hexdigest()[:16]

    @functools.cached_property
    def text_order(self) -> TextOrder:
        return TextOrder(self.spool)

    def next_sequence(self) -> int:
        return self.runs.next_sequence()

    def resumable(self) -> "ActiveRun | None":
        """Checks the state that it or a new run would need, so that damage shows before anyone connects."""
        self._check_key()
        if store := self.runs.latest(self.tag):
            run = ActiveRun(self, store)
            if not (self.terms.warm_start and run.is_exported):
                return run
        self._parent()
        return None

    def begin(self, run_id: str, protocol: int, examples: IdSet, groups: Sequence[str]) -> "ActiveRun":
        terms, parent = self.terms, self._parent()
        if has_key := terms.has_proof and terms.seed is None:
            Keyring(self.key_file, terms.account_dir).secret()
        settings = RunSettings(
            run=run_id,
            protocol=protocol,
            order_seed=secrets.token_hex(16) if terms.seed is None else f"{terms.seed:032x}",
            checkpoint_every=terms.checkpoint_every,
            rows=len(examples),
            groups=list(groups),
            has_proof=has_key,
            labels_digest=self.spool.labels_digest,
            key=key_digest(self.key_file) if has_key else "",
            parent=parent.document(RUN)["run"] if parent else "",
        )
        schedule = self.schedule(settings, examples)
        if isinstance(schedule, BlockSchedule) and not schedule.is_even:
            raise _protocol.Disagreement("The examples' ID numbers are too uneven to be hashes of real IDs.")
        if warning := _history.repeats_warning(self.earlier(None), terms.has_proof):
            self.notify(warning)
        warn_of_matched_rows(examples, self.spool, terms.match, self.notify)
        fitted = (
            parent.document(ENCODER)
            if parent
            else self.blueprint.fit(self.spool, schedule, self.feature_names)
        )
        learner = self.learner(fitted, self.key_file)
        if parent:  # A released run's shadow saw other inputs, and its accountant knows another key.
            is_released = parent.document(RUN)["is_released"]
            (learner.restore_head if is_released else learner.restore)(parent.checkpoint()[1])
        with self.runs.draft(self.next_sequence(), self.tag) as draft:
            draft.save_document(RUN, dataclasses.asdict(settings))
            draft.save_document(ENCODER, fitted)
            if terms.match != "exact":
                save_examples(draft, examples)
            Record.create(draft, 0, learner.state())
        return ActiveRun(self, Store(self.folder / draft.name), learner)

    def learner(self, fitted: Mapping[str, Any], key_file: Path, *, is_released: bool = False) -> Learner:
        half = self.blueprint.build(fitted, self.spool, self.feature_names)
        return Learner(half, self.cut, self.terms, key_file, is_released=is_released)

    def plan(self, settings: RunSettings) -> Any:
        return _protocol.Plan(
            protocol=settings.protocol,
            run=settings.run,
            order_seed=bytes.fromhex(settings.order_seed),
            epochs=self.terms.epochs,
            batch_size=self.terms.batch_size,
            width=self.cut.matrix_width,
            checkpoint_every=settings.checkpoint_every,
            parent=settings.parent,
        )

    def schedule(self, settings: RunSettings, examples: IdSet) -> BatchSchedule:
        if settings.protocol == 1:
            return TextOrderSchedule(self.plan(settings), self.text_order, draws_by_text=settings.is_released)
        return BlockSchedule(self.plan(settings), examples)

    def earlier(self, current: "ActiveRun | None") -> list[_history.EarlierRun]:
        others = [store for store in self.runs.all() if not current or store.name != current.store.name]
        released = [run.as_earlier_run() for run in released_active_runs(self.folder)]
        return [*released, *_history.earlier_runs(others)]

    def _check_key(self) -> None:
        digest, has_spent = "", False
        for store in self.runs.all():
            try:
                settings = RunSettings(**store.document(RUN))
            except InputError:  # Another run's damage must not stand in the way of a new one.
                continue
            if settings.key and not settings.is_released:
                digest, has_spent = settings.key, has_spent or has_answers(store)
        _require_key(self.key_file, digest)
        if has_spent:
            keyring = Keyring(self.key_file, self.terms.account_dir)
            account = keyring.account(keyring.secret())
            if account is not None and not any(account.total()):
                raise InputError(
                    f"The privacy account {account.folder} is missing, so what was spent is not known. "
                    "Restore it from a backup, which spends no epsilon."
                )

    def _parent(self) -> Store | None:
        if not self.terms.warm_start:
            return None
        finished = [store for store in self.runs.all() if store.has(RESULT)]
        if not finished:
            convert = " Run the last command of release 0.1.0 once more, which converts its state."
            raise InputError(
                f"`warm_start`: {self.folder.parent} holds no finished run. Check `out`, or leave "
                f"`warm_start` out for the first run.{convert if released_active_runs(self.folder) else ''}"
            )
        cure = "Restore it from a backup, or leave out `warm_start`, which spends no epsilon."
        parent = Store(finished[-1].folder, cure=cure)
        for name in (RUN, ENCODER, RESULT):
            parent.document(name)
        parent.read(CHECKPOINT)
        return parent


class ActiveRun:
    """Its files are checked at once. Its model is built and restored only when a step needs it."""

    def __init__(self, runs: ActiveRuns, store: Store, learner: Learner | None = None) -> None:
        self._runs, self.store, self._learner = runs, store, learner
        self.settings = RunSettings(**store.document(RUN))
        self.id, self.protocol = self.settings.run, self.settings.protocol
        self.result = store.document(RESULT) if store.has(RESULT) else None
        self._key_file = store.folder / KEY if self.settings.is_released else runs.key_file
        _require_key(self._key_file, self.settings.key)
        self._answerer: Answerer | None = None
        self._record: Record | None = None
        self.tokens: ReceivedTokens | None = None
        if self.result is None or store.has(CHECKPOINT):  # A later run prunes a finished one's files.
            self._record, self._fitted = Record(store), store.document(ENCODER)
            is_exact = runs.terms.match == "exact"
            self._examples = runs.spool.ids if is_exact else load_examples(store, runs.folder)
            self._schedule = runs.schedule(self.settings, self._examples)
            if columns := len(self.settings.groups):
                self.tokens = ReceivedTokens(
                    store, self.settings.rows, columns, must_exist=self.next_step > 0
                )
        if self.settings.is_released and self.labels_differ and self.result is None:
            raise released_labels_differ(store.folder)

    @property
    def is_open(self) -> bool:
        return self._learner is not None

    @property
    def is_finished(self) -> bool:
        return self.result is not None

    @property
    def is_exported(self) -> bool:
        return self.result is not None and "export" in self.result

    @property
    def labels_differ(self) -> bool:
        return self.settings.labels_digest != self._runs.spool.labels_digest

    @property
    def next_step(self) -> int:
        return self._record.next_step if self._record else (self.result or {}).get("steps", 0)

    @property
    def steps(self) -> int:
        return self._schedule.steps if self._record else self.next_step

    def plan(self) -> Any:
        plan = self._runs.plan(self.settings)
        plan.next_step, plan.finished, plan.sequence = (
            self.next_step,
            self.is_finished,
            sequence_of(self.store),
        )
        plan.wants_groups = self.tokens is not None and not self.tokens.is_whole
        return plan

    @property
    def answerer(self) -> Answerer:
        if self.tokens and not self.tokens.is_whole:
            raise _protocol.Refusal("Send the groups' tokens first.")
        return self._answerer or self._open()[1]

    def get_ready(self) -> None:
        if self._answerer and not self.is_finished:
            self._answerer.get_ready()

    def publish(self, out: Path) -> dict[str, Any]:
        """Exports a finished run, unless that has been done, and leaves the model at its last weights."""
        assert self.result is not None
        if self._record is None:
            return self.result
        learner, runs = self._open()[0], self._runs
        if self._record.first < self._record.next_step:  # Release 0.1.0 kept no last checkpoint.
            self._record.save_checkpoint(learner.state())
        if not self.is_exported or not (out / "model" / Path(self.result["export"]).name).exists():
            privacy = self.result.get("privacy") or self._statement(learner).to_dict()
            added = {"privacy": privacy}
            if learner.shareable:  # The positive rate comes from true labels, so it stays here.
                card = {"privacy": {**privacy, "positive_rate": None, "positive_if_reported": None}}
                added["shareable_export"] = self._export(learner.shareable, out / "shareable", card)
            added["export"] = self._export(learner.half, out / "model", {"privacy": privacy})
            self._save_result({"run": self.id, "steps": self.steps, **self.result, **added})
        runs.runs.prune_before(self.store)
        return self.result

    def _export(self, half: Half, folder: Path, card: dict[str, Any]) -> str:
        return str(export_head(half, self._runs.cut, self._runs.spool, folder, self.id, card))

    def _open(self) -> tuple[Learner, Answerer]:
        assert self._record is not None
        runs, settings = self._runs, self.settings
        if self._learner is None:
            self._learner = runs.learner(self._fitted, self._key_file, is_released=settings.is_released)
            self._learner.restore(self.store.checkpoint()[1])
        if self._answerer is None:
            groups = self._block_tokens if self.tokens else None
            if groups and self._record.first < self.steps:
                self._learner.count(self._rows_to_count)
            batches = Batches(runs.spool, self._schedule, self._learner.encode, groups)
            self._answerer = Answerer(
                self._learner, runs.cut, batches, self._record, settings.checkpoint_every, self._on_tested
            )
        return self._learner, self._answerer

    def _block_tokens(self, block: int) -> np.ndarray:
        assert self.tokens is not None and isinstance(self._schedule, BlockSchedule)
        return self.tokens.read(*self._schedule.span(block))

    def _rows_to_count(self) -> Iterator[ModelBatch]:
        assert self.tokens is not None
        for index, numbers in enumerate(self._examples.chunks()):
            tokens, kept = self.tokens.read(index * CHUNK_IDS, (index + 1) * CHUNK_IDS), ~is_test(numbers)
            if kept.any():
                yield ModelBatch(
                    {}, self._runs.spool.labels(numbers[kept]), numbers[kept].view("<i8"), tokens[kept]
                )

    def _statement(self, learner: Learner, positive_rate: float | None = None) -> Any:
        statement = dataclasses.replace(learner.privacy_statement(), positive_rate=positive_rate)
        return _history.amended(statement, self._runs.earlier(self), self._runs.terms.match)

    def _on_tested(self, scores: HeldOutLogits) -> None:
        runs, learner = self._runs, self._open()[0]
        positives = positives_among(self._examples, runs.spool)
        counts = {
            "rows": len(runs.spool.ids),
            "rows_matched": self.settings.rows,
            "positives": positives,
            "steps": self.steps,
        }
        statement = self._statement(learner, positives / self.settings.rows)
        document = result_document(runs.terms, runs.feature_names, scores, learner.leaks(), statement)
        self._save_result({"run": self.id, **counts, **document})

    def _save_result(self, result: dict[str, Any]) -> None:
        self.store.save_document(RESULT, result)
        self.result = self.store.document(RESULT)
