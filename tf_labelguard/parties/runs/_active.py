"""The active party's runs on disk: which one to resume, how one begins, and how it ends."""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching._groups import ReceivedTokens
from tf_labelguard.parties.matching._matching import Matched
from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._ids import CHUNK_IDS, IdSet
from tf_labelguard.parties.rows._reading import USERS
from tf_labelguard.parties.rows._schedule import Batch, Batches, Schedule, Use
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs import _result
from tf_labelguard.parties.runs._answerer import Answerer, party_state
from tf_labelguard.parties.runs._exports import MODEL, SHAREABLE, Exports
from tf_labelguard.parties.runs._folder import (
    CHECKPOINT,
    DROPPED,
    ENCODER,
    EXAMPLES,
    GROUPS,
    RESULT,
    RUN,
    SENT,
    Runs,
    RunStore,
)
from tf_labelguard.parties.runs._halves import HalfSpec, flat_argument, is_finite
from tf_labelguard.parties.runs._history import History
from tf_labelguard.parties.runs._learner import Learner
from tf_labelguard.parties.runs._record import Record
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Message

_DIVERGED = "The head's weights or scores are not finite. Check the features for extreme values."


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What a run decided as it began. Only `epochs` changes later, when it stops early.

    Attributes:
        seats: Each partner's `Seat`, as a list, in the order of their first tensors.
        sum_kl: What the run uses of a noise guard that counts passes.
    """

    protocol: int = _protocol.VERSION
    run: str
    parent: str
    order_seed: str
    epochs: int
    checkpoint_every: int
    rows: int
    seats: Mapping[str, Sequence[Any]]
    has_proof: bool
    revision: int
    sum_kl: float | None
    labels_digest: str


def seats_of(run: RunStore) -> dict[str, Seat]:
    return {partner: Seat(*seat) for partner, seat in run.document(RUN)["seats"].items()}


class ActiveRuns:
    """A run is known by its terms, its model and the rows' IDs and features. No label enters that."""

    def __init__(self, stored: Runs, spool: Spool, head: HalfSpec, terms: Terms) -> None:
        self.stored, self.spool, self.head, self.terms = stored, spool, head, terms
        self.history = History(stored, terms)
        helpers = {USERS, terms.looks} - set(head.named_columns)
        self.feature_names = [name for name in spool.feature_names if name not in helpers]

    @functools.cached_property
    def revision(self) -> int:
        return self.history.revision()

    @functools.cached_property
    def tag(self) -> str:
        spool, is_log = self.spool, self.terms.match == "partner"
        rows = () if is_log else (spool.ids.digest, spool.feature_names, spool.features_digest)
        described = self.terms.identity(self.revision), self.head.signature, rows
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def latest(self) -> "ActiveRun | None":
        """The last run of these terms and rows."""
        store = self.stored.latest(self.tag)
        return ActiveRun(self, store) if store else None

    def parent(self) -> RunStore | None:
        """Checks its files, so that damage shows before anyone connects."""
        if not self.terms.warm_start:
            return None
        if (parent := self.stored.last_published()) is None:
            raise InputError(
                f"`warm_start`: {self.stored.out} holds no finished run. Check `out`, or leave `warm_start` "
                "out for the first run."
            )
        for name in (RUN, ENCODER):
            parent.document(name)
        parent.read(CHECKPOINT)
        return parent

    def new_settings(self, run_id: str, seats: Mapping[str, Seat], rows: int) -> RunSettings:
        terms = self.terms
        return RunSettings(
            run=run_id,
            parent="",
            order_seed=secrets.token_hex(16) if terms.seed is None else f"{terms.seed:032x}",
            epochs=terms.epochs,
            checkpoint_every=terms.checkpoint_every,
            rows=rows,
            seats=dict(sorted(seats.items(), key=lambda item: min(item[1].tensors))),
            has_proof=terms.has_proof,
            revision=self.revision,
            sum_kl=terms.sum_kl.of_run if terms.sum_kl else None,
            labels_digest=self.spool.labels_digest,
        )

    def begin(self, run_id: str, seats: Mapping[str, Seat], matched: Matched) -> "ActiveRun":
        settings = self.new_settings(run_id, seats, len(matched.examples))
        schedule = Schedule(self.plan(settings), matched.examples)
        if not schedule.is_even:
            raise _protocol.Disagreement("The examples' ID numbers are too uneven to be hashes of real IDs.")
        self.history.require_passes_left(matched.examples)
        if parent := self.parent():
            learner = self.learner(fitted := parent.document(ENCODER))
            learner.restore(party_state(parent.checkpoint()[1]))
            settings = dataclasses.replace(settings, parent=parent.document(RUN)["run"])
        else:
            learner = self.learner(fitted := self.head.fit(self.spool, schedule, self.feature_names))
        return self.create(settings, matched, fitted, learner)

    def create(
        self, settings: RunSettings, matched: Matched, fitted: Mapping[str, Any], learner: Learner
    ) -> "ActiveRun":
        """Stores a new run, at the weights that `learner` has."""
        learner.party.guard.plan_passes(self.terms.epochs)
        with self.stored.new_run(self.stored.next_sequence(), self.tag) as draft:
            draft.save_document(RUN, dataclasses.asdict(settings))
            draft.save_document(ENCODER, fitted)
            if self.terms.match != "exact":
                draft.save_ids(EXAMPLES, matched.examples)
            if not self.terms.has_proof:
                draft.save_ids(SENT, matched.examples if self.terms.sum_kl else IdSet(draft.folder))
            for partner, bitmap in matched.dropped.items():
                draft.write(_of_seat(DROPPED, Seat(*settings.seats[partner])), [bitmap])
            Record.create(draft, learner.party.state())
        return ActiveRun(self, RunStore(self.stored.folder / draft.name), learner)

    def learner(self, fitted: Mapping[str, Any]) -> Learner:
        if self.terms.seed is not None:
            keras.utils.set_random_seed(self.terms.seed)
        half = self.head.build(fitted, self.feature_names)
        return Learner(self.head, half, self.terms, self.history.key_file, self.revision)

    def plan(self, settings: RunSettings) -> Message:
        return _protocol.Plan(
            protocol=_protocol.VERSION,
            run=settings.run,
            parent=settings.parent,
            order_seed=bytes.fromhex(settings.order_seed),
            epochs=settings.epochs,
            batch_size=self.terms.batch_size,
            validates=self.terms.patience is not None,
            checkpoint_every=settings.checkpoint_every,
        )


def _of_seat(name: str, seat: Seat) -> str:
    """The name of something that each partner has."""
    return f"{name}.{min(seat.tensors)}" if min(seat.tensors) else name


class ActiveRun:
    """Its files are checked at once. Its model is built and restored only when a step needs it.

    Attributes:
        result: Empty while the run trains. Then it has "failed", or the figures; and at last "export".
    """

    def __init__(self, runs: ActiveRuns, store: RunStore, learner: Learner | None = None) -> None:
        self._runs, self.store, self._learner = runs, store, learner
        self.settings, self.seats = RunSettings(**store.document(RUN)), seats_of(store)
        self.id, self.result = self.settings.run, store.document(RESULT) if store.has(RESULT) else {}
        self._exports = Exports(runs.stored.out, store, self.id, runs.spool)
        self._answerer: Answerer | None = None
        self._is_staged, self._dropped = False, dict[str, bytes]()
        self.tokens: dict[str, ReceivedTokens] = {}
        self.has_files = not self.failure and (not self.result or store.has(CHECKPOINT))  # Unless pruned.
        if self.has_files:
            self._open_files()

    def _open_files(self) -> None:
        runs, store = self._runs, self.store
        self._record, self._fitted = Record(store, len(self.seats)), store.document(ENCODER)
        self.examples = runs.spool.ids if runs.terms.match == "exact" else store.ids(EXAMPLES)
        self._schedule = Schedule(runs.plan(self.settings), self.examples)
        for partner, seat in self.seats.items():
            if seat.groups:
                self.tokens[partner] = ReceivedTokens(
                    store,
                    _of_seat(GROUPS, seat),
                    len(self.examples),
                    len(seat.groups),
                    must_exist=self.next_step > 0,
                )
            if runs.terms.match == "intersect" and len(self.seats) > 1:
                self._dropped[partner] = store.read(_of_seat(DROPPED, seat))

    @property
    def is_open(self) -> bool:
        return self._learner is not None

    @property
    def is_over(self) -> bool:
        return bool(self.result)

    @property
    def is_published(self) -> bool:
        return "export" in self.result

    @property
    def failure(self) -> str | None:
        return self.result.get("failed")

    @property
    def labels_differ(self) -> bool:
        return self.settings.labels_digest != self._runs.spool.labels_digest

    @property
    def next_step(self) -> int:
        return self._record.next_step if self.has_files else 0

    @property
    def steps(self) -> int:
        return self._schedule.steps if self.has_files else 0

    @property
    def counts(self) -> dict[str, Any]:
        spool = self._runs.spool
        positives = spool.positives_among(self.examples)
        return {
            "run": self.id,
            "rows": len(spool.ids),
            "rows_matched": len(self.examples),
            "positives": positives,
        }

    def greet(self, partner: str) -> Message:
        """The plan, for a partner who starts or starts again."""
        if self._answerer:
            self._answerer.forget(partner)
        plan, names = self._runs.plan(self.settings), self._runs.head.cut.served_names
        plan.next_step, plan.finished, plan.sequence = self.next_step, self.is_over, self.store.sequence
        plan.wants_groups = partner in self.tokens and not self.tokens[partner].is_whole
        plan.dropped = self._dropped.get(partner, b"")
        plan.outputs.extend(names[place] for place in self.seats[partner].tensors)
        return plan

    def step(self, partner: str, request: Message) -> bytes | None:
        if self.is_over:
            raise _protocol.Refusal("This run is finished, and no step is answered twice.")
        if partner in self.tokens and not self.tokens[partner].is_whole:
            raise _protocol.Refusal("Send the groups' tokens first.")
        if not all(tokens.is_whole for tokens in self.tokens.values()):
            return None
        return self._open().step(partner, request)

    def get_ready(self) -> None:
        if self._answerer and not self.is_over:
            self._answerer.get_ready()

    def conclude(self) -> None:
        """After the last step: stores the figures and stages the exports, or else fails the run."""
        if not self.is_over:
            answerer, learner = self._open(), self._restored_learner()
            logits, labels = answerer.tested()
            self._runs.history.mark_account()
            if not (np.isfinite(logits).all() and is_finite(learner.half.model.weights)):
                self.fail(_DIVERGED)
                return
            answerer.save_checkpoint()
            self._save_result(self._figures(learner, logits, labels))
        self._stage()

    def fail(self, cause: str) -> None:
        self._save_result({"failed": cause})

    def publish(self) -> dict[str, Any]:
        """Publishes a concluded run, unless that has been done, and leaves the model at its last weights."""
        if self.has_files:
            self._stage()
            if self._is_staged:
                names = {"shareable_export": SHAREABLE} if self._restored_learner().shareable else {}
                paths = {
                    key: self._exports.publish(name) for key, name in (names | {"export": MODEL}).items()
                }
                self._save_result(self.result | paths)
                self._is_staged = False
            self._runs.stored.prune_before(self.store)
        return self.result

    def _stage(self) -> None:
        if self._is_staged or not self.has_files:
            return
        learner, head, privacy = self._restored_learner(), self._runs.head, self.result["privacy"]
        if self._exports.is_published(self.result):
            return
        outputs = [f"probability_{name}" for name in head.outputs]
        outputs[self._runs.terms.label_output] = "probability"
        if learner.shareable:  # The positive rate comes from true labels, so it stays here.
            card = {"privacy": {**privacy, "positive_rate": None, "positive_if_reported": None}}
            shadow = dataclasses.replace(head, arrange=flat_argument)
            self._exports.stage_head(SHAREABLE, shadow, learner.shareable, outputs, card)
        self._exports.stage_head(MODEL, head, learner.half, outputs, {"privacy": privacy})
        self._is_staged = True

    def _figures(self, learner: Learner, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        runs, terms, counts = self._runs, self._runs.terms, self.counts
        statement = learner.privacy_statement(counts["positives"] / counts["rows_matched"])
        privacy = runs.history.amended(statement, self.store, self.examples).to_dict()
        others = [name for place, name in enumerate(runs.head.outputs) if place != terms.label_output]
        figures = _result.figures(logits, labels, others, learner.leaks())
        return {
            **counts,
            "steps": self._schedule.training_steps,
            "own_columns": runs.feature_names,
            "settings": {
                "epochs": self.settings.epochs,
                "batch_size": terms.batch_size,
                "match": terms.match,
                "partners": terms.partners,
                "warm_start": terms.warm_start,
                "revision": self.settings.revision,
            },
            "runs": [{"guard": terms.guard_name, **figures, "privacy": privacy}],
            "privacy": privacy,
        }

    def _restored_learner(self) -> Learner:
        if self._learner is None:
            self._learner = self._runs.learner(self._fitted)
            self._learner.restore(party_state(self.store.checkpoint()[1]))
        return self._learner

    def _open(self) -> Answerer:
        if self._answerer is None:
            runs, learner = self._runs, self._restored_learner()
            if self.tokens:
                learner.count(self._rows_to_count)
            self._answerer = Answerer(
                learner,
                runs.head.cut,
                self.seats,
                Batches(
                    runs.spool, self._schedule, learner.encode, self._tokens_between if self.tokens else None
                ),
                self._record,
                self.store.checkpoint()[1],
                checkpoint_every=self.settings.checkpoint_every,
                after_step=self._after_step,
            )
        return self._answerer

    def _after_step(self, validation_losses: Sequence[float]) -> None:
        if self.next_step % self.settings.checkpoint_every == 0:
            self._runs.history.mark_account()
        epochs, patience = len(validation_losses), self._runs.terms.patience
        if (
            patience
            and 0 < epochs < self.settings.epochs
            and epochs - 1 - np.argmin(validation_losses) >= patience
        ):
            self.settings = dataclasses.replace(self.settings, epochs=epochs)
            self.store.save_document(RUN, dataclasses.asdict(self.settings))
            self._schedule.epochs = epochs

    def _tokens_between(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """By column. Two partners' columns of one name stay apart."""
        return {
            _of_seat(name, self.seats[partner]): column
            for partner, tokens in self.tokens.items()
            for name, column in zip(self.seats[partner].groups, tokens.read(start, stop).T, strict=True)
        }

    def _rows_to_count(self) -> Iterator[Batch]:
        spool, has_users = self._runs.spool, self._runs.terms.users is not None
        for index, numbers in enumerate(self.examples.chunks()):
            users = {USERS: spool.features(numbers).columns[USERS].array.to_numpy()} if has_users else {}
            tokens = self._tokens_between(index * CHUNK_IDS, (index + 1) * CHUNK_IDS)
            if len(kept := np.flatnonzero(self._schedule.is_training(numbers))):
                yield Batch(Use.TRAINING, numbers, users, spool.labels(numbers), tokens).take(
                    Use.TRAINING, kept
                )

    def _save_result(self, result: dict[str, Any]) -> None:
        self.store.save_document(RESULT, result)
        self.result = self.store.document(RESULT)
