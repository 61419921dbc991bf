"""A partner's side of the conversation: which run it joins, its steps, and how it publishes."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import keras

from tf_labelguard._base import _publish
from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching._groups import token_chunks, tokens_of
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.matching._matching import intersect_as_partner, without_dropped
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.rows._schedule import Batches, Schedule, Use
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._exports import MODEL, Exports
from tf_labelguard.parties.runs._folder import (
    CHECKPOINT,
    ENCODER,
    EXAMPLES,
    RESULT,
    RUN,
    Runs,
    RunStore,
    readable,
)
from tf_labelguard.parties.runs._halves import HalfSpec, is_finite, same_model
from tf_labelguard.parties.runs._learner import one_line_errors
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._caller import Caller, Refused
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.split._passive_party import PassiveParty

_MOST_GREETINGS = 100
_GROUPS_KEY, _PARTY_KEY = "groups.key", "party.key"
_KEY_CURE = "Restore it from a backup. With another key, the active party takes this for another partner."


class PassiveSide:
    """Agrees with the active party on a run. The run's folder here ends in its ID."""

    def __init__(
        self,
        caller: Caller,
        runs: Runs,
        spool: Spool,
        spec: HalfSpec,
        *,
        match: str,
        warm_start: bool,
        groups: Sequence[str],
    ) -> None:
        self._caller, self.runs, self.spool, self.spec = caller, runs, spool, spec
        self._match, self._warm_start, self._groups = match, warm_start, sorted(groups)
        self._key = self._secret(_PARTY_KEY, may_create=True)
        self._name = hmac.digest(self._key, b"name", "sha256").hex()[:16]
        if groups:  # The key is the same every day, so that each day's counts add up.
            had_groups = any(readable(run, RUN).get("groups") for run in runs.all())
            self._groups_key = self._secret(_GROUPS_KEY, may_create=not had_groups)
            tokens_of(spool, spool.ids.read(0, 1), groups, self._groups_key)  # Refuses a list column early.
        described = spool.ids.digest, spool.feature_names, spool.features_digest, spec.signature
        self._data = hashlib.sha256(repr((described, self._groups)).encode()).hexdigest()

    def call(self, method: str, request: Message) -> Message:
        request.partner = self._name
        return self._caller.call(method, request)

    def join(self) -> tuple[Message, RunStore]:
        """The plan of a run that has begun and has this side's tokens, and this side's state of it."""
        declined = ""
        for _ in range(_MOST_GREETINGS):
            try:
                plan = self._hello(declined_run=declined)
                if plan.matching:
                    plan = self._take_part_in_matching(plan)
                store = self._stored(plan)
                if store is None and self._match == "exact" and not (plan.next_step or plan.finished):
                    store = self._create(plan)
                if store is None:
                    declined = plan.run
                    continue
                if plan.wants_groups and self._groups:
                    chunks = token_chunks(
                        self.spool, self.examples(plan, store), self._groups, self._groups_key
                    )
                    for index, offer in enumerate(chunks):
                        self.call("Group", _protocol.Chunk(run=plan.run, index=index, offer=offer))
                return plan, store
            except Refused as refusal:
                if refusal.code != grpc.StatusCode.ABORTED:
                    raise
        raise InputError("The active party keeps changing its run. Start both sides again.")

    def examples(self, plan: Message, store: RunStore) -> IdSet:
        if self._match != "intersect":
            return self.spool.ids
        return without_dropped(store.ids(EXAMPLES), plan.dropped, self.runs.folder)

    def _secret(self, name: str, *, may_create: bool) -> bytes:
        store = self.runs.shared_store(_KEY_CURE)
        if may_create and not store.has(name):
            store.write(name, [secrets.token_bytes(32)])
        return store.read(name)

    def _stored(self, plan: Message) -> RunStore | None:
        """The state of this run, if it is for this data and model."""
        store = self.runs.latest(plan.run)
        return store if store and store.document(RUN)["data"] == self._data else None

    def _create(self, plan: Message, matches: IdSet | None = None) -> RunStore:
        if unused := self.runs.latest(plan.run):  # No step of it was answered.
            _publish.discard(unused.folder)
        with self.runs.new_run(plan.sequence, plan.run) as draft:
            draft.save_document(RUN, {"data": self._data, "groups": self._groups})
            if matches is not None:
                draft.save_ids(EXAMPLES, matches)
        return RunStore(self.runs.folder / draft.name)

    def _hello(self, **fields: Any) -> Message:
        greeting = _protocol.Greeting(
            protocol=_protocol.VERSION,
            rows=len(self.spool.ids),
            match=self._match,
            cut=self.spec.cut.messages(),
            warm_start=self._warm_start,
            groups=self._groups,
            **{"ids_digest": self.spool.ids.digest if self._match == "exact" else b"", **fields},
        )
        plan = self.call("Hello", greeting)
        has_names = all(re.fullmatch("[0-9a-f]{16}", name) for name in (plan.run, plan.parent or plan.run))
        has_batches = plan.epochs and plan.batch_size and plan.checkpoint_every
        has_outputs = len(set(plan.outputs)) == len(self.spec.cut.tensors)
        if not has_names or not (self._match != "exact" if plan.matching else has_batches and has_outputs):
            raise InputError("The active party sent a plan that this side cannot follow. Use one release.")
        return plan

    def _take_part_in_matching(self, plan: Message) -> Message:
        def exchange(**fields: Any) -> Message:
            return self.call("Match", _protocol.Chunk(run=plan.run, **fields))

        # The run is stored before it is confirmed, so the active party never has one that this side has lost.
        matches = self.spool.ids
        if self._match == "partner":
            for index, numbers in enumerate(matches.chunks()):
                exchange(index=index, offer=numbers.tobytes())
            self._create(plan)
        else:  # After a restart the offers must be the same.
            secret = hmac.digest(self._key, plan.run.encode() + matches.digest, "sha256")
            side = Intersection(matches.read(0, len(matches)), plan.rows, secret)
            self._create(plan, matches := IdSet(self.runs.folder, [intersect_as_partner(side, exchange)]))
        return self._hello(matched_run=plan.run, ids_digest=matches.digest)


class PassiveRun:
    """Takes a run from this side's latest checkpoint to its published export."""

    def __init__(
        self, side: PassiveSide, plan: Message, store: RunStore, optimizer: keras.optimizers.Optimizer | str
    ) -> None:
        self._side, self._plan, self._store, self._optimizer = side, plan, store, optimizer
        self._spec, self._exports = side.spec, Exports(side.runs.out, store, plan.run, side.spool)

    def finish(self, on_step: Callable[[int, int], None]) -> dict[str, Any]:
        store, plan = self._store, self._plan
        result, is_staged = store.document(RESULT) if store.has(RESULT) else {}, False
        if store.has(CHECKPOINT) or not plan.finished:  # A later run prunes a finished one.
            first = self._open()
            if not plan.finished:
                self._take_steps(first, on_step)
            if is_staged := not self._exports.is_published(result):
                self._stage()
        self._side.call("Finish", _protocol.FinishRequest(run=plan.run))
        if is_staged:
            result = {
                "run": plan.run,
                "rows": len(self._side.spool.ids),
                "rows_matched": len(self._schedule.examples),
                "steps": self._schedule.training_steps,
                "export": self._exports.publish(MODEL),
            }
            store.save_document(RESULT, result)
        elif not result:
            raise store.damage(CHECKPOINT, "missing")
        self._side.call("Finish", _protocol.FinishRequest(run=plan.run, published=True))
        self._side.runs.prune_before(store)
        return result

    def _open(self) -> int:
        """Builds the party at its latest checkpoint, and returns the step that comes next."""
        side, store, plan = self._side, self._store, self._plan
        self._schedule, names = Schedule(plan, side.examples(plan, store)), side.spool.feature_names
        is_new = not plan.next_step and not store.has(CHECKPOINT)
        start = (self._parent() if plan.parent else None) if is_new else store
        fitted = start.document(ENCODER) if start else self._spec.fit(side.spool, self._schedule, names)
        first, state = start.checkpoint() if start else (0, None)
        self._half = self._spec.build(fitted, names)
        self._batches = Batches(side.spool, self._schedule, self._half.feed.encode)
        self._party = PassiveParty(self._half.model, optimizer=self._optimizer)
        if state is not None:
            with same_model():
                self._party.restore(state)
        if is_new:
            store.save_document(ENCODER, fitted)
        return 0 if is_new else first

    def _parent(self) -> RunStore:
        if (parent := self._side.runs.latest(self._plan.parent)) is None:
            raise InputError(
                f"`warm_start`: the active party starts from the run {self._plan.parent}, of which "
                f"{self._side.runs.out} holds nothing. Check `out`, or leave out `warm_start` on all sides."
            )
        return parent.as_parent()

    def _take_steps(self, step: int, on_step: Callable[[int, int], None]) -> None:
        while step < self._schedule.steps:
            if step % self._plan.checkpoint_every == 0:
                self._store.save_checkpoint(step, self._party.state())
            with one_line_errors():
                self._take_step(step)
            step += 1
            on_step(step, self._schedule.steps)
        self._store.save_checkpoint(step, self._party.state())

    def _take_step(self, step: int) -> None:
        batch, request = self._batches[step], _protocol.StepRequest(run=self._plan.run, step=step)
        features = self._spec.argument(self._half, [], batch.inputs)
        cut = self._party.embed(features) if batch.use is Use.TRAINING else self._party.predict(features)
        sent = keras.tree.flatten(cut)
        if (
            step >= self._plan.next_step
        ):  # Otherwise this side is catching up, and asks for the recorded reply.
            self._spec.cut.pack(sent, request.embedding)
        reply = self._side.call("Step", request)
        self._schedule.epochs = min(reply.epochs or self._schedule.epochs, self._schedule.epochs)
        if batch.use is Use.TRAINING:
            try:
                gradients = self._spec.cut.unpack_gradient(reply, sent)
            except _protocol.Refusal as refusal:
                raise InputError(f"The active party's reply was not applied. {refusal}") from None
            self._party.apply(keras.tree.pack_sequence_as(cut, gradients))

    def _stage(self) -> None:
        if not is_finite(self._half.model.weights):
            raise InputError(
                "This half's weights are not finite, so no side publishes the run. Check the features for "
                "extreme values, and give the active party a new `run_name`."
            )
        self._exports.stage_partner(self._spec, self._half, self._plan.outputs)
