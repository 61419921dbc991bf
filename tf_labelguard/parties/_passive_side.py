"""The passive party's side of the conversation: the greeting, matching, and which run it joins."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._caller import Caller, Refused
from tf_labelguard.parties._data import Files
from tf_labelguard.parties._groups import group_key, token_chunks, tokens_of
from tf_labelguard.parties._halves import HalfBuilder, TableHalf
from tf_labelguard.parties._ids import IdSet
from tf_labelguard.parties._matching import load_examples, match_as_passive, save_examples
from tf_labelguard.parties._released import ReleasedRun, ReleasedTable
from tf_labelguard.parties._runs import ENCODER, RUN, Runs, discard, locked
from tf_labelguard.parties._schedule import BatchSchedule, BlockSchedule, TextOrder, TextOrderSchedule
from tf_labelguard.parties._spool import Spool
from tf_labelguard.parties._store import CHECKPOINT, Store

_MOST_GREETINGS = 100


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
        blueprint: HalfBuilder,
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

    def schedule(self, plan: Any, store: Store) -> BatchSchedule:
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

    def migrate_released(self, plan: Any, files: Files, id_column: str, blueprint: TableHalf) -> None:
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
