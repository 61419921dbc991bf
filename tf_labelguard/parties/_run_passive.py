"""The passive side of `labelguard party`."""

import contextlib
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from tf_labelguard import serving
from tf_labelguard._errors import InputError
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._passive import PassiveParty
from tf_labelguard.parties._rows import Rows
from tf_labelguard.parties._schedule import Schedule
from tf_labelguard.parties._store import Store
from tf_labelguard.reference import Recipe, build_partner

Progress = Callable[[int, int], None]


def greet(caller: Caller, rows: Rows) -> Any:
    hello = _protocol.HelloRequest(protocol=_protocol.VERSION, rows=len(rows.order), ids_digest=rows.digest)
    plan = caller.call("Hello", hello, _protocol.Plan)
    usable = (
        re.fullmatch(r"[0-9a-f]{16}", plan.run) and plan.epochs and plan.batch_size and plan.checkpoint_every
    )
    if plan.protocol != _protocol.VERSION or not usable or plan.width != Recipe.width + 1:
        raise InputError(
            "The active party sent a plan that this side cannot follow. Use one release on both."
        )
    return plan


def make_party(rows: Rows, schedule: Schedule, seed: int | None) -> PassiveParty:
    keras.utils.set_random_seed(secrets.randbits(31) if seed is None else seed)
    model = build_partner(rows.encode(schedule.train), Recipe())
    return PassiveParty(model, optimizer=keras.optimizers.Adam(Recipe.learning_rate))


def train_step(caller: Caller, plan: Any, party: PassiveParty, features: Any, step: int) -> None:
    embedding = party.embed(features)
    request = _protocol.Step(protocol=_protocol.VERSION, run=plan.run, step=step)
    if step >= plan.next_step:  # Otherwise this side is catching up, and asks for the recorded reply.
        request.embedding.CopyFrom(_protocol.pack(embedding))
    reply = caller.call("Train", request, _protocol.Matrix)
    try:
        party.apply(_protocol.unpack("gradient", reply, (len(embedding), plan.width)))
    except _protocol.Refusal as refusal:
        raise InputError(f"The active party's reply was not applied. {refusal}") from None


def run_passive(caller: Caller, rows: Rows, out: Path, seed: int | None, on_step: Progress) -> dict[str, Any]:
    plan = greet(caller, rows)
    schedule = Schedule(plan, len(rows.order))
    party = make_party(rows, schedule, seed)
    with contextlib.closing(Store(out / "state" / f"{plan.run}-{rows.fingerprint()}")) as store:
        first, state = store.checkpoint()
        if state is not None:
            party.restore(state)
        elif plan.next_step:
            raise InputError(
                f"The active party has answered {plan.next_step} steps, and {out} has no state of that run "
                "for this file. Use the earlier file and --out, or give the active party another --out."
            )
        for step in range(first, schedule.steps):
            if step % plan.checkpoint_every == 0:
                store.save_checkpoint(step, party.state())
            train_step(caller, plan, party, rows.inputs(schedule.rows(step)), step)
            on_step(step + 1, schedule.steps)
        store.save_checkpoint(schedule.steps, party.state())
        model, examples = rows.servable(party.model)
        export = serving.export(model, out / "model", examples)
        _send_test_rows(caller, plan, party, rows, schedule)
    return {"format": 1, "rows": len(rows.order), "steps": schedule.steps, "export": str(export)}


def _send_test_rows(caller: Caller, plan: Any, party: PassiveParty, rows: Rows, schedule: Schedule) -> None:
    for _ in range(100):  # An active party that restarts needs them all again.
        for index, batch in enumerate(schedule.test_batches):
            embedding = _protocol.pack(party.predict(rows.inputs(batch)))
            request = _protocol.Step(
                protocol=_protocol.VERSION, run=plan.run, step=index, embedding=embedding
            )
            if caller.call("Evaluate", request, _protocol.Receipt).finished:
                return
    raise InputError("The active party never confirmed the test rows. Run the same command to resume.")
