"""The passive side of a run over the network."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc
import keras

from tf_labelguard._errors import InputError
from tf_labelguard._tls import Tls
from tf_labelguard.parties import _protocol, _setup
from tf_labelguard.parties._batches import Batches
from tf_labelguard.parties._caller import Caller, Refused
from tf_labelguard.parties._data import Columns, Files, as_source, spooled
from tf_labelguard.parties._exports import export_partner
from tf_labelguard.parties._groups import group_key, token_chunks, tokens_of
from tf_labelguard.parties._halves import Blueprint, TableModel, in_structure
from tf_labelguard.parties._ids import IdSet
from tf_labelguard.parties._matching import load_examples, match_as_passive, save_examples
from tf_labelguard.parties._migration import ReleasedRun, ReleasedTable
from tf_labelguard.parties._passive import PassiveParty
from tf_labelguard.parties._result import FORMAT
from tf_labelguard.parties._runs import ENCODER, RESULT, RUN, Runs, discard, locked, open_runs
from tf_labelguard.parties._schedule import BlockSchedule, Schedule, TextOrder, TextOrderSchedule
from tf_labelguard.parties._spool import Spool
from tf_labelguard.parties._store import CHECKPOINT, Store

_MOST_GREETINGS = _MOST_TEST_PASSES = 100


def connect(
    model: Any,
    data: Any,
    *,
    ids: str,
    address: str,
    out: str | os.PathLike[str] = "labelguard-passive",
    tls: Tls | None = None,
    peer: str | None = None,
    plaintext: bool = False,
    match: str = "exact",
    warm_start: bool = False,
    groups: Sequence[str] = (),
    optimizer: Any = None,
    timeout: float = 300.0,
    on_step: Callable[[int, int], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Trains the partner's half against an active party that calls `serve`, and exports it under `out`.

    After any failure, call it again with the same arguments to resume.

    Args:
        model: A `SplitModel`, or only its partner's half. It is trained in place.
        data: As for `serve`, without labels.
        ids: The column that names each example.
        address: The active party's "host:port".
        peer: The name that the active party's certificate must have. By default the host in `address`.
        groups: Under pooled labels, the columns to count by. The active party gets keyed hashes of them.
        out, tls, plaintext, match, warm_start, optimizer, timeout, on_step, on_notice: As for `serve`.

    Returns:
        The result: `run`, `rows`, `rows_matched`, `steps`, and the path of the `export`.

    Example:
        lg.parties.connect(model.partner, "clicks/", ids="id", address="advertiser.example:7000", tls=tls)
    """
    _setup.check_connection(address, tls, peer, plaintext, match, timeout)
    blueprint, source = _setup.partner_blueprint(model), as_source(data)
    with contextlib.ExitStack() as stack:
        runs = stack.enter_context(open_runs(Path(out)))
        columns = Columns(ids, blueprint.inputs, more=(groups := _setup.as_names(groups)))
        spool = stack.enter_context(spooled(source, columns, runs.folder, on_notice or _setup.warn))
        _setup.check_rows(spool)
        if not spool.feature_names:
            raise InputError("The data has no column but the ID. Give the passive party a feature.")
        caller = stack.enter_context(contextlib.closing(Caller(address, tls, timeout, peer)))
        side = PassiveSide(caller, runs, spool, blueprint, match, warm_start, groups)
        plan = side.join()
        if plan.protocol == 1 and isinstance(source, Files) and isinstance(blueprint, TableModel):
            side.convert_released(plan, source, ids, blueprint)
        return PassiveRun(side, plan, _setup.optimizer_for(model, optimizer)).finish(
            on_step or (lambda *_: None)
        )


def _had_groups(run: Store) -> bool:
    try:
        return bool(run.document(RUN).get("groups"))
    except InputError:
        return False


class PassiveSide:
    """Agrees with the active party on a run. The run's folder here ends in its ID."""

    def __init__(
        self,
        caller: Caller,
        runs: Runs,
        spool: Spool,
        blueprint: Blueprint,
        match: str,
        warm_start: bool,
        groups: Sequence[str],
    ) -> None:
        self.caller, self.runs, self.spool, self.blueprint = caller, runs, spool, blueprint
        self.match, self._warm_start, self._groups = match, warm_start, sorted(groups)
        if groups:
            self._group_key = group_key(runs.folder, may_create=not any(map(_had_groups, runs.all())))
            tokens_of(spool, spool.ids.read(0, 1), groups, self._group_key)  # Refuses a list column early.
        described = spool.ids.digest, spool.feature_names, spool.features_digest, blueprint.signature
        self._data = hashlib.sha256(repr((described, self._groups)).encode()).hexdigest()

    def join(self) -> Any:
        """The plan of a run that has begun."""
        declined = ""
        for _ in range(_MOST_GREETINGS):
            try:
                plan = self._hello(declined_run=declined)
                if plan.matching:
                    return self._match(plan)
            except Refused as refusal:
                if refusal.reason.startswith(_protocol.speaks_only(1)):
                    return self._hello_in_protocol_1()
                if refusal.code != grpc.StatusCode.ABORTED:
                    raise
                continue
            if self.stored(plan) or (self.match == "exact" and not plan.next_step):
                return plan
            declined = plan.run
        raise InputError("The active party keeps changing its run. Start both sides again.")

    def stored(self, plan: Any) -> Store | None:
        """The state of this run, if it is for this data and model."""
        store = self.runs.latest(plan.run)
        return store if store and store.document(RUN)["data"] == self._data else None

    def create(self, plan: Any, fill: Callable[[Store], None] = lambda _: None) -> Store:
        if unused := self.runs.latest(plan.run):  # It is for other data, and no step of it was answered.
            discard(unused.folder)
        with self.runs.draft(plan.sequence, plan.run) as draft:
            draft.save_document(RUN, {"data": self._data, "groups": self._groups})
            fill(draft)
        return Store(self.runs.folder / draft.name)

    def schedule(self, plan: Any, store: Store) -> Schedule:
        if plan.protocol == 1:
            return TextOrderSchedule(plan, TextOrder(self.spool))
        return BlockSchedule(plan, self._examples(store))

    def send_groups(self, plan: Any, store: Store) -> None:
        for _ in range(_MOST_GREETINGS):  # An active party that restarts needs them all again.
            try:
                chunks = token_chunks(self.spool, self._examples(store), self._groups, self._group_key)
                for index, offer in enumerate(chunks):
                    request = _protocol.MatchRequest(
                        protocol=plan.protocol, run=plan.run, index=index, offer=offer
                    )
                    self.caller.call("Group", request, _protocol.MatchReply)
                return
            except Refused as refusal:
                if refusal.code != grpc.StatusCode.ABORTED:
                    raise

    def _examples(self, store: Store) -> IdSet:
        return load_examples(store, self.runs.folder) if self.match == "intersect" else self.spool.ids

    def convert_released(self, plan: Any, files: Files, id_column: str, blueprint: TableModel) -> None:
        if self.stored(plan) or not any(self.runs.folder.glob(f"{plan.run}-*/{CHECKPOINT}")):
            return
        table = ReleasedTable(files.read_whole(id_column), id_column, self.spool.feature_names)
        released = ReleasedRun(self.runs.folder / f"{plan.run}-{table.fingerprint()}")
        if not (released.folder / CHECKPOINT).exists():
            return
        schedule = TextOrderSchedule(plan, TextOrder(self.spool))

        def fill(draft: Store) -> None:
            encoders = {blueprint.group: table.encoder(schedule)}
            draft.save_document(ENCODER, blueprint.document(encoders, schedule.training_rows, None))
            draft.save_checkpoint(*released.checkpoint())

        with locked(released.folder):
            self.create(plan, fill)
            discard(released.folder)

    def _hello(self, **fields: Any) -> Any:
        ids = self.spool.ids
        request = _protocol.HelloRequest(
            protocol=_protocol.VERSION,
            rows=len(ids),
            match=self.match,
            cut=self.blueprint.cut.messages(),
            warm_start=self._warm_start,
            groups=self._groups,
            **{"ids_digest": ids.digest if self.match == "exact" else b"", **fields},
        )
        return self._checked(self.caller.call("Hello", request, _protocol.Plan), _protocol.VERSION)

    def _hello_in_protocol_1(self) -> Any:
        width = self.blueprint.cut.matrix_width
        if self.match != "exact" or self._warm_start or self._groups or not width:
            raise InputError(
                "The active party speaks protocol 1, which has no matching, groups or warm start, and a cut "
                "of one matrix. Upgrade its tf_labelguard."
            )
        rows = TextOrder(self.spool)
        request = _protocol.HelloRequest(protocol=1, rows=len(rows.texts), ids_digest=rows.digest)
        plan = self._checked(self.caller.call("Hello", request, _protocol.Plan), 1)
        if plan.width != width:
            raise InputError(
                f"The active party takes a cut of {plan.width} columns, not {width}. Give it that."
            )
        return plan

    def _checked(self, plan: Any, protocol: int) -> Any:
        names = [plan.run, *([plan.parent] if self._warm_start and not plan.matching else [])]
        has_batches = plan.epochs and plan.batch_size and plan.checkpoint_every
        is_usable = self.match != "exact" if plan.matching else has_batches
        if (
            plan.protocol != protocol
            or not is_usable
            or not all(re.fullmatch("[0-9a-f]{16}", x) for x in names)
        ):
            raise InputError(
                "The active party sent a plan that this side cannot follow. Use one release on both."
            )
        plan.parent = plan.parent if self._warm_start else ""
        plan.wants_groups &= bool(self._groups)
        return plan

    def _match(self, plan: Any) -> Any:
        def exchange(request: Any) -> Any:
            return self.caller.call("Match", request, _protocol.MatchReply)

        examples: IdSet = match_as_passive(self.match, self.spool.ids, plan, exchange, self.runs.folder)
        # Stored first, so that the active party never has a run whose examples this side has lost.
        self.create(plan, lambda draft: save_examples(draft, examples) if self.match == "intersect" else None)
        return self._hello(matched_run=plan.run, ids_digest=examples.digest)


class PassiveRun:
    def __init__(self, side: PassiveSide, plan: Any, optimizer: Any) -> None:
        self._side, self._plan, self._cut, self._optimizer = side, plan, side.blueprint.cut, optimizer
        store = side.stored(plan)
        if store is None and plan.next_step:
            raise InputError(
                f"The active party has answered {plan.next_step} steps, and {side.runs.folder.parent} has no "
                "state of that run for this data. Use the earlier data and `out`, or give the active party "
                "a new `run_name`."
            )
        self._store = store or side.create(plan)

    def finish(self, on_step: Callable[[int, int], None]) -> dict[str, Any]:
        store, plan = self._store, self._plan
        if plan.wants_groups:
            self._side.send_groups(plan, store)
        result = store.document(RESULT) if store.has(RESULT) else None
        if result is None or not plan.finished or store.has(CHECKPOINT):  # A later run prunes a finished one.
            self._train(self.open(), on_step)
            result = self._publish(result)
        if plan.finished:
            self._side.caller.call("Evaluate", self._request(0), _protocol.Receipt)
        else:
            self._send_test_rows()
        self._side.runs.prune_before(store)
        return {"format": FORMAT, **result}

    def open(self) -> int:
        """Builds the party at its latest checkpoint, and returns the step that comes next."""
        side, store, plan = self._side, self._store, self._plan
        schedule, names = side.schedule(plan, store), side.spool.feature_names
        is_new = not plan.next_step and not store.has(CHECKPOINT)
        start = (self._parent() if plan.parent else None) if is_new else store
        fitted = start.document(ENCODER) if start else side.blueprint.fit(side.spool, schedule, names)
        first, state = start.checkpoint() if start else (0, None)
        self._half = side.blueprint.build(fitted, side.spool, names)
        self._batches = Batches(side.spool, schedule, self._half.encode)
        self.party = PassiveParty(self._half.model, optimizer=self._optimizer)
        if state is not None:
            with _setup.same_model():
                self.party.restore(state)
        if is_new:
            store.save_document(ENCODER, fitted)
        return 0 if is_new else first

    def train_step(self, step: int) -> None:
        cut = self.party.embed(self._features(self._batches.train(step).inputs))
        sent, request = keras.tree.flatten(cut), self._request(step)
        if (
            step >= self._plan.next_step
        ):  # Otherwise this side is catching up, and asks for the recorded reply.
            self._cut.pack(sent, request.embedding)
        reply = self._side.caller.call("Train", request, _protocol.Matrix)
        try:
            gradients = self._cut.unpack_gradient(reply, sent)
        except _protocol.Refusal as refusal:
            raise InputError(f"The active party's reply was not applied. {refusal}") from None
        self.party.apply(keras.tree.pack_sequence_as(cut, gradients))

    def _parent(self) -> Store:
        runs = self._side.runs
        if (parent := runs.latest(self._plan.parent)) is None:
            raise InputError(
                f"`warm_start`: the active party starts from the run {self._plan.parent}, of which "
                f"{runs.folder.parent} holds nothing. Check `out`, or leave out `warm_start` on both sides."
            )
        cure = "Restore it from a backup, or leave out `warm_start` on both sides, which spends no epsilon."
        return Store(parent.folder, cure=cure)

    def _train(self, first: int, on_step: Callable[[int, int], None]) -> None:
        steps = self._batches.schedule.steps
        for step in range(first, steps):
            if step % self._plan.checkpoint_every == 0:
                self._store.save_checkpoint(step, self.party.state())
            self.train_step(step)
            on_step(step + 1, steps)
        if first < steps:
            self._store.save_checkpoint(steps, self.party.state())

    def _publish(self, result: dict[str, Any] | None) -> dict[str, Any]:
        side, schedule = self._side, self._batches.schedule
        folder = side.runs.folder.parent / "model"
        if result is None or not (folder / Path(result["export"]).name).exists():
            result = {
                "run": self._plan.run,
                "rows": len(side.spool.ids),
                "rows_matched": schedule.rows,
                "steps": schedule.steps,
                "export": str(export_partner(self._half, self._cut, side.spool, folder, self._plan.run)),
            }
            self._store.save_document(RESULT, result)
        return result

    def _send_test_rows(self) -> None:
        for _ in range(_MOST_TEST_PASSES):  # An active party that restarts needs them all again.
            for index in range(self._batches.schedule.test_batches):
                cut = self.party.predict(self._features(self._batches.test(index).inputs))
                request = self._request(index)
                self._cut.pack(keras.tree.flatten(cut), request.embedding)
                if self._side.caller.call("Evaluate", request, _protocol.Receipt).finished:
                    return
        raise InputError("The active party never confirmed the test rows. Run the same command to resume.")

    def _features(self, inputs: dict[str, Any]) -> Any:
        return in_structure(self._half.model, self._half.names, inputs)

    def _request(self, step: int) -> Any:
        return _protocol.Step(protocol=self._plan.protocol, run=self._plan.run, step=step)
