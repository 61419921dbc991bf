"""The active party's run. Each step is answered once, and the answer is on disk before it leaves."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_labelguard.parties.matching._groups import ReceivedTokens
from tf_labelguard.parties.matching._matching import common_to_all, dropped_from
from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.rows._schedule import Batches, Schedule
from tf_labelguard.parties.runs._folder import CHECKPOINT, DROPPED, ENCODER, EXAMPLES, RUN, SENT, RunStore
from tf_labelguard.parties.runs._history import History
from tf_labelguard.parties.runs._learner import Learner
from tf_labelguard.parties.runs._record import Answered, Record
from tf_labelguard.parties.runs._side import MODEL, SHAREABLE, Run, restore
from tf_labelguard.parties.runs._terms import ActiveTerms
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._cut import pack_rows
from tf_labelguard.parties.wire._protocol import Disagreement, Message, Refusal

_DIVERGED = "The head's weights or scores are not finite. Check the features for extreme values."
SPELLING = "Check that the sides spell their IDs alike: case and leading zeros count."


def _plan_of(settings: Mapping[str, Any], terms: ActiveTerms) -> Message:
    return _protocol.Plan(
        **{name: settings[name] for name in ("protocol", "run", "parent", "epochs", "checkpoint_every")},
        order_seed=bytes.fromhex(settings["order_seed"]),
        batch_size=terms.batch_size,
        validates=terms.patience is not None,
    )


def seats_of(run: RunStore) -> dict[str, Seat]:
    return {partner: Seat(*seat) for partner, seat in run.document(RUN)["seats"].items()}


def begin_run(
    history: History,
    run: str,
    seats: Mapping[str, Seat],
    matches: Mapping[str, IdSet],
    parent: RunStore | None,
    **fixed: Any,
) -> "ActiveRun":
    """Stores a new run on the IDs that all partners matched, at its parent's last weights if it has one.

    `fixed` are settings that do not follow from the terms.
    """
    terms, runs, examples = history.terms, history.runs, common_to_all(matches, history.runs.folder)
    if len(examples) < _protocol.LEAST_ROWS:
        raise Disagreement(
            f"Only {len(examples):,} rows matched, and training needs {_protocol.LEAST_ROWS}. {SPELLING}"
        )
    settings = {
        "protocol": _protocol.VERSION,
        "run": run,
        "parent": parent.document(RUN)["run"] if parent else "",
        "order_seed": secrets.token_hex(16) if terms.seed is None else f"{terms.seed:032x}",
        "epochs": terms.epochs,  # Only this changes later, when the run stops early.
        "checkpoint_every": terms.checkpoint_every,
        "rows": len(examples),
        "seats": dict(sorted(seats.items(), key=lambda item: item[1].place)),
        "has_proof": terms.has_proof,
        "revision": history.revision,
        "sum_kl": terms.sum_kl or None,
        "labels_digest": history.spool.labels_digest,
        **fixed,
    }
    if not (schedule := Schedule(_plan_of(settings, terms), examples)).is_even:
        raise Disagreement("The examples' ID numbers are too uneven to be hashes of real IDs.")
    history.require_passes_left(examples)
    if parent:
        learner = Learner(history, fitted := parent.document(ENCODER))
        restore(learner.party, parent.checkpoint()[1])
    else:
        learner = Learner(history, fitted := terms.spec.fit(history.spool, schedule, history.feature_names))
    learner.party.guard.plan_passes(terms.epochs)
    with runs.new_run(runs.next_sequence(), history.tag) as draft:
        draft.save_document(RUN, settings)
        draft.save_document(ENCODER, fitted)
        if terms.match != "exact":
            draft.save_ids(EXAMPLES, examples)
        if not terms.has_proof:
            draft.save_ids(SENT, examples if terms.sum_kl else IdSet(draft.folder))
        if terms.match == "intersect" and terms.partners > 1:
            for partner, seat in seats.items():
                draft.write(seat.own(DROPPED), [dropped_from(matches[partner], examples)])
        Record.create(draft, learner.party.state())
    return ActiveRun(history, RunStore(runs.folder / draft.name), learner)


class ActiveRun(Run):
    """Its files are checked at once. Its model is built and restored only when a step needs it.

    Attributes:
        has_files: False for a run that failed, or that a later one has pruned. It has no `schedule`.
    """

    def __init__(self, history: History, store: RunStore, learner: Learner | None = None) -> None:
        self._settings, self.seats = store.document(RUN), seats_of(store)
        super().__init__(history.terms, history.spool, store, self._settings["run"])
        self._history, self._terms, self._built = history, history.terms, learner
        self.tokens: dict[str, ReceivedTokens] = {}
        self._dropped: dict[str, bytes] = {}
        self._arrived: dict[str, bytes] = {}  # The next step's embeddings, by partner.
        self._tensors: dict[int, np.ndarray] = {}  # The same, by their places in the cut.
        self._has_caught_up = False
        self.has_files = not self.failure and (not self.is_over or store.has(CHECKPOINT))
        if self.has_files:
            self._open_files()

    def _open_files(self) -> None:
        store, match, rows = self.store, self._terms.match, self._settings["rows"]
        self._record, self._fitted = Record(store, len(self.seats)), store.document(ENCODER)
        self._examples = self._spool.ids if match == "exact" else store.ids(EXAMPLES)
        self.schedule = Schedule(_plan_of(self._settings, self._terms), self._examples)
        for partner, seat in self.seats.items():
            if seat.groups:
                self.tokens[partner] = ReceivedTokens(store, seat, rows, must_exist=self.next_step > 0)
            if match == "intersect" and len(self.seats) > 1:
                self._dropped[partner] = store.read(seat.own(DROPPED))

    @property
    def is_open(self) -> bool:
        """Whether this process has begun it, or built its model."""
        return self._built is not None

    @property
    def is_over(self) -> bool:
        return bool(self.result)

    @property
    def failure(self) -> str | None:
        return self.result.get("failed")

    @property
    def labels_differ(self) -> bool:
        return self._settings["labels_digest"] != self._spool.labels_digest

    @property
    def next_step(self) -> int:
        return self._record.next_step if self.has_files else 0

    @functools.cached_property
    def counts(self) -> dict[str, Any]:
        rows, positives = len(self._spool.ids), self._spool.positives(self._examples.chunks())
        return {"run": self.id, "rows": rows, "rows_matched": len(self._examples), "positives": positives}

    def greet(self, partner: str) -> Message:
        """The plan, for a partner who starts or starts again, and so sends its part of the next step anew."""
        self._arrived.pop(partner, None)
        plan = _plan_of(self._settings, self._terms)
        plan.next_step, plan.finished, plan.sequence = self.next_step, self.is_over, self.store.sequence
        plan.wants_groups = partner in self.tokens and not self.tokens[partner].is_whole
        plan.dropped = self._dropped.get(partner, b"")
        plan.outputs.extend(self._spec.cut.served_names[place] for place in self.seats[partner].tensors)
        return plan

    def step(self, partner: str, request: Message) -> bytes | None:
        """The partner's reply, or None until every partner has sent its part."""
        if self.is_over:
            raise Refusal("This run is finished, and no step is answered twice.")
        if partner in self.tokens and not self.tokens[partner].is_whole:
            raise Refusal("Send the groups' tokens first.")
        if not all(tokens.is_whole for tokens in self.tokens.values()):
            return None
        self._catch_up()
        step, seat = self.next_step, list(self.seats).index(partner)
        if request.step < step:
            return self._record.repeat(request, seat)
        if request.step > step or step == self.schedule.steps:
            raise Refusal(f"Step {request.step} is out of turn: {step} of {self.schedule.steps} are done.")
        self._receive(partner, step, request.embedding)
        return self._answer(step)[seat] if len(self._arrived) == len(self.seats) else None

    def get_ready(self) -> None:
        """Does what it can of the next step while the partners work."""
        if self._has_caught_up:
            self._learner.watch()
            if self.next_step < self.schedule.steps:
                self._batches.of_step(self.next_step)

    def conclude(self) -> None:
        """After the last step: stores the figures and stages the exports, or else fails the run."""
        if not self.is_over:
            self._catch_up()
            self._history.mark_account()
            if self._learner.has_diverged():
                self.fail(_DIVERGED)
                return
            self._record.save_checkpoint(self._learner.state())
            self._save_result(self._figures())
        self._stage_heads()

    def fail(self, cause: str) -> None:
        self._save_result({"failed": cause})

    def publish(self) -> dict[str, Any]:
        """Publishes a concluded run, unless that has been done, and leaves the model at its last weights."""
        if self.has_files:
            self._stage_heads()
            if self._staged:
                self._publish_staged(self.result)
            self._history.runs.prune_before(self.store)
        return self.result

    @property
    def _learner(self) -> Learner:
        if self._built is None:
            self._built = Learner(self._history, self._fitted)
            self._built.restore(self.store.checkpoint()[1])
        return self._built

    @functools.cached_property
    def _batches(self) -> Batches:
        def tokens(start: int, stop: int) -> dict[str, np.ndarray]:
            return {name: x for each in self.tokens.values() for name, x in each.read(start, stop).items()}

        return Batches(self._spool, self.schedule, self._learner.encode, tokens)

    def _catch_up(self) -> None:
        """Takes the recorded steps since the checkpoint again, once. The new replies are dropped."""
        if self._has_caught_up:
            return
        if self.tokens:
            self._learner.count(self._batches.training_blocks)
        for step in range(self._record.first, self.next_step):
            for partner, embedding in zip(self.seats, self._record.get(step).embeddings, strict=True):
                self._receive(partner, step, _protocol.Embedding.FromString(embedding))
            self._take(step)
        self._arrived, self._has_caught_up = {}, True

    def _receive(self, partner: str, step: int, embedding: Message) -> None:
        places, rows = self.seats[partner].tensors, len(self._batches.of_step(step).numbers)
        self._tensors |= zip(places, self._spec.cut.part(places).unpack(embedding, rows), strict=True)
        self._arrived[partner] = embedding.SerializeToString()

    def _take(self, step: int) -> dict[int, np.ndarray]:
        cut = [self._tensors[place] for place in range(len(self._spec.cut))]
        return self._learner.take(cut, self._batches.of_step(step), step // self.schedule.steps_per_epoch)

    def _answer(self, step: int) -> list[bytes]:
        """Takes a new step and records it. Returns each partner's reply."""
        is_checkpoint = step % self._settings["checkpoint_every"] == 0
        if is_checkpoint and step > self._record.first:
            self._record.save_checkpoint(self._learner.state())
        gradients = self._take(step)
        if is_checkpoint:
            self._history.mark_account()
        self._stop_if_no_gain(epochs_done=(step + 1) // self.schedule.steps_per_epoch)
        replies, ends_training = [], step + 1 == self.schedule.first_test_step
        for seat in self.seats.values():
            reply = _protocol.Gradient(epochs=self.schedule.epochs if ends_training else 0)
            if own := [gradients[place] for place in seat.tensors if place in gradients]:
                pack_rows(own, reply)
            replies.append(reply.SerializeToString())
        self._record.add(Answered([self._arrived.pop(partner) for partner in self.seats], replies))
        return replies

    def _stop_if_no_gain(self, epochs_done: int) -> None:
        losses, patience = self._learner.losses[:epochs_done], self._terms.patience
        if patience and 0 < len(losses) < self.schedule.epochs and np.argmin(losses) < len(losses) - patience:
            self._settings["epochs"] = self.schedule.epochs = len(losses)
            self.store.save_document(RUN, self._settings)

    def _figures(self) -> dict[str, Any]:
        terms, counts = self._terms, self.counts
        statement = self._learner.privacy_statement(counts["positives"] / counts["rows_matched"])
        privacy = self._history.amended(statement, self.store, self._examples).to_dict()
        tested = map(self._batches.of_step, range(self.schedule.first_test_step, self.schedule.steps))
        figures = self._learner.figures(np.concatenate([batch.labels for batch in tested]))
        given = {name: getattr(terms, name) for name in ("batch_size", "match", "partners", "warm_start")}
        return {
            **counts,
            "steps": self.schedule.training_steps,
            "own_columns": self._history.feature_names,
            "settings": {"epochs": self.schedule.epochs, **given, "revision": self._settings["revision"]},
            "runs": [{"guard": terms.guard_name, **figures, "privacy": privacy}],
            "privacy": privacy,
        }

    def _stage_heads(self) -> None:
        if not self.has_files:
            return
        learner, privacy = self._learner, self.result["privacy"]
        if self._lacks_export:
            outputs = [f"probability_{name}" for name in self._spec.outputs]
            outputs[self._terms.label_output] = "probability"
            if learner.shareable:  # The positive rate comes from true labels, so it stays here.
                shared = {**privacy, "positive_rate": None, "positive_if_reported": None}
                self._stage(SHAREABLE, learner.shareable, outputs, {"privacy": shared})
            self._stage(MODEL, learner.half, outputs, {"privacy": privacy})
