"""The passive side of a run over the network."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.parties import _protocol, _setup
from tf_labelguard.parties._batches import Batches
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._data import Columns, Files, as_source, spooled
from tf_labelguard.parties._exports import export_partner
from tf_labelguard.parties._halves import TableHalf, in_structure
from tf_labelguard.parties._passive_side import PassiveSide
from tf_labelguard.parties._result import FORMAT
from tf_labelguard.parties._runs import ENCODER, RESULT, open_runs
from tf_labelguard.parties._store import CHECKPOINT, Store
from tf_labelguard.split._passive_party import PassiveParty

_MOST_TEST_PASSES = 100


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

    After any failure, call it again with the same arguments to resume. The example of `serve` runs both
    sides.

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
    """
    _checks.not_keras_2(model=model, optimizer=optimizer)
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
        if plan.protocol == 1 and isinstance(source, Files) and isinstance(blueprint, TableHalf):
            side.migrate_released(plan, source, ids, blueprint)
        return PassiveRun(side, plan, _setup.optimizer_for(model, optimizer)).finish(
            on_step or (lambda *_: None)
        )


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
