"""A partner's side of the conversation: which run it joins, its steps, and how it publishes."""

import contextlib
import hashlib
import hmac
import re
import secrets
from typing import Any

import keras

from tf_labelguard._base import _publish
from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching._groups import token_chunks
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.matching._matching import without_dropped
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.rows._schedule import Batches, Schedule, Use
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._folder import CHECKPOINT, ENCODER, EXAMPLES, RUN, Runs, RunStore
from tf_labelguard.parties.runs._halves import is_finite
from tf_labelguard.parties.runs._side import MODEL, Run, one_line_errors, restore
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._caller import Caller
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.split import PassiveParty

_MOST_GREETINGS = 100
_GROUPS_KEY, _PARTY_KEY = "groups.key", "party.key"
_KEY_CURE = "Restore it from a backup. With another key, the active party takes this for another partner."


class PassiveSide:
    """Agrees with the active party on a run. The run's folder here ends in its ID."""

    def __init__(self, terms: Terms, runs: Runs, spool: Spool, caller: Caller) -> None:
        if not spool.feature_names:
            raise InputError("The data has no column but the ID. Give the passive party a feature.")
        self.terms, self.runs, self.spool, self._caller = terms, runs, spool, caller
        self._key, self._groups = self._secret(_PARTY_KEY, may_create=True), sorted(terms.groups)
        self._name = hmac.digest(self._key, b"name", "sha256").hex()[:16]
        if self._groups:  # The key is the same every day, so that each day's counts add up.
            had_groups = any(run.readable(RUN).get("groups") for run in runs.all())
            self._groups_key = self._secret(_GROUPS_KEY, may_create=not had_groups)
            spool.features(spool.ids.read(0, 1)).require(self._groups, "`groups`")  # Refuses a list column.
        described = spool.ids.digest, spool.feature_names, spool.features_digest, terms.spec.signature
        self._data = hashlib.sha256(repr((described, self._groups)).encode()).hexdigest()

    def call(self, method: str, request: Message) -> Message:
        request.partner = self._name
        return self._caller.call(method, request)

    def join(self) -> tuple[Message, RunStore]:
        """The plan of a run that has begun and has this side's tokens, and this side's state of it."""
        declined, digest = "", self.spool.ids.digest if self.terms.match == "exact" else b""
        for _ in range(_MOST_GREETINGS):
            with contextlib.suppress(_protocol.GreetAgain):
                plan = self._hello(declined_run=declined, ids_digest=digest)
                if plan.matching:
                    plan = self._hello(matched_run=plan.run, ids_digest=self._match(plan).digest)
                store = self.runs.latest(plan.run)
                if store is None or store.document(RUN)["data"] != self._data:
                    if self.terms.match != "exact" or plan.next_step or plan.finished:
                        declined = plan.run
                        continue
                    store = self._create(plan)
                if plan.wants_groups and self._groups:
                    examples = self.examples(plan, store)
                    chunks = token_chunks(self.spool, examples, self._groups, self._groups_key)
                    for index, offer in enumerate(chunks):
                        self.call("Group", _protocol.Chunk(run=plan.run, index=index, offer=offer))
                return plan, store
        raise InputError("The active party keeps changing its run. Start both sides again.")

    def examples(self, plan: Message, store: RunStore) -> IdSet:
        if self.terms.match != "intersect":
            return self.spool.ids
        return without_dropped(store.ids(EXAMPLES), plan.dropped, self.runs.folder)

    def _secret(self, name: str, *, may_create: bool) -> bytes:
        store = self.runs.shared_store(_KEY_CURE)
        if may_create and not store.has(name):
            store.write(name, [secrets.token_bytes(32)])
        return store.read(name)

    def _create(self, plan: Message, matches: IdSet | None = None) -> RunStore:
        if unused := self.runs.latest(plan.run):  # No step of it was answered.
            _publish.discard(unused.folder)
        with self.runs.new_run(plan.sequence, plan.run) as draft:
            draft.save_document(RUN, {"data": self._data, "groups": self._groups})
            if matches is not None:
                draft.save_ids(EXAMPLES, matches)
        return RunStore(self.runs.folder / draft.name)

    def _hello(self, **fields: str | bytes) -> Message:
        terms = self.terms
        greeting = _protocol.Greeting(
            protocol=_protocol.VERSION,
            rows=len(self.spool.ids),
            match=terms.match,
            cut=[tensor._asdict() for tensor in terms.spec.cut],
            warm_start=terms.warm_start,
            groups=self._groups,
            **fields,
        )
        plan = self.call("Hello", greeting)
        has_names = all(re.fullmatch("[0-9a-f]{16}", name) for name in (plan.run, plan.parent or plan.run))
        has_batches = plan.epochs and plan.batch_size and plan.checkpoint_every
        has_outputs = len(set(plan.outputs)) == len(terms.spec.cut)
        if not has_names or not (terms.match != "exact" if plan.matching else has_batches and has_outputs):
            raise InputError("The active party sent a plan that this side cannot follow. Use one release.")
        return plan

    def _match(self, plan: Message) -> IdSet:
        """Stores the run before it is confirmed, so the active party has none that this side has lost."""

        def send(**fields: int | bytes) -> Message:
            return self.call("Match", _protocol.Chunk(run=plan.run, **fields))

        ids = self.spool.ids
        if self.terms.match == "partner":
            for index, numbers in enumerate(ids.chunks()):
                send(index=index, offer=numbers.tobytes())
            self._create(plan)
            return ids
        secret = hmac.digest(self._key, plan.run.encode() + ids.digest, "sha256")  # The same after a restart.
        matches = IdSet(self.runs.folder, [Intersection(ids.read(), plan.rows, secret).call_through(send)])
        self._create(plan, matches)
        return matches


class PassiveRun(Run):
    """Takes a run from this side's latest checkpoint to its published export."""

    def __init__(self, side: PassiveSide, plan: Message, store: RunStore) -> None:
        super().__init__(side.terms, side.spool, store, plan.run)
        self._side, self._plan = side, plan

    def finish(self) -> dict[str, Any]:
        if self._plan.finished:
            self._side.terms.notify("Nothing is trained: this run had finished already.")
        if self.store.has(CHECKPOINT) or not self._plan.finished:  # A later run prunes a finished one.
            self._train()
        elif not self.is_published:
            raise self.store.damage(CHECKPOINT, "missing")
        self._side.call("Finish", _protocol.FinishRequest(run=self.id))
        if self._staged:
            rows = {"rows": len(self._spool.ids), "rows_matched": len(self._schedule.examples)}
            self._publish_staged({"run": self.id, **rows, "steps": self._schedule.training_steps})
        self._side.call("Finish", _protocol.FinishRequest(run=self.id, published=True))
        self._side.runs.prune_before(self.store)
        return self.result

    def _train(self) -> None:
        """Takes the steps that are left, and stages the export."""
        step, on_step = self._open(), self._side.terms.on_step
        if not self._plan.finished:
            while step < self._schedule.steps:
                if step % self._plan.checkpoint_every == 0:
                    self.store.save_checkpoint(step, self._party.state())
                self._take_step(step)
                step += 1
                if on_step:
                    on_step(step, self._schedule.steps)
            self.store.save_checkpoint(step, self._party.state())
        if not is_finite(self._half.model.weights):
            raise InputError(
                "This half's weights are not finite, so no side publishes the run. Check the features for "
                "extreme values, and give the active party a new `run_name`."
            )
        if self._lacks_export:
            self._stage(MODEL, self._half, self._plan.outputs)

    def _open(self) -> int:
        """Builds the party at its latest checkpoint, and returns the step that comes next."""
        store, plan, names = self.store, self._plan, self._spool.feature_names
        self._schedule = Schedule(plan, self._side.examples(plan, store))
        is_new = not plan.next_step and not store.has(CHECKPOINT)
        start = self._parent() if is_new else store
        fitted = start.document(ENCODER) if start else self._spec.fit(self._spool, self._schedule, names)
        first, state = start.checkpoint() if start else (0, None)
        self._half = self._spec.build(fitted, names)
        self._batches = Batches(self._spool, self._schedule, self._half.feed.encode)
        self._party = PassiveParty(self._half.model, optimizer=self._side.terms.optimizer)
        if state is not None:
            restore(self._party, state)
        if is_new:
            store.save_document(ENCODER, fitted)
        return 0 if is_new else first

    def _parent(self) -> RunStore | None:
        if not self._plan.parent:
            return None
        if (parent := self._side.runs.latest(self._plan.parent)) is None:
            raise InputError(
                f"`warm_start`: the active party starts from the run {self._plan.parent}, of which "
                f"{self._out} holds nothing. Check `out`, or leave out `warm_start` on all sides."
            )
        return parent.as_parent()

    @one_line_errors()
    def _take_step(self, step: int) -> None:
        batch, request = self._batches.of_step(step), _protocol.StepRequest(run=self.id, step=step)
        features = self._spec.argument(self._half, [], batch.inputs)
        cut = self._party.embed(features) if batch.use is Use.TRAINING else self._party.predict(features)
        sent = keras.tree.flatten(cut)
        if step >= self._plan.next_step:  # Otherwise this side catches up, and asks for the recorded reply.
            self._spec.cut.pack(sent, request.embedding)
        reply = self._side.call("Step", request)
        self._schedule.epochs = min(reply.epochs or self._schedule.epochs, self._schedule.epochs)
        if batch.use is Use.TRAINING:
            self._party.apply(keras.tree.pack_sequence_as(cut, self._spec.cut.unpack_gradient(reply, sent)))
