"""Makes a run of today's format from one that release 0.1.0 began on the active side."""

import dataclasses
import hashlib

import numpy as np

from tf_labelguard.parties._active_runs import ActiveRuns, RunSettings, key_digest
from tf_labelguard.parties._data import Files
from tf_labelguard.parties._halves import TableHalf
from tf_labelguard.parties._released import (
    ReleasedRun,
    ReleasedTable,
    released_active_runs,
    released_labels_differ,
)
from tf_labelguard.parties._runs import ENCODER, KEY, RUN, discard, locked
from tf_labelguard.parties._schedule import TextOrderSchedule


def migrate_active(runs: ActiveRuns, blueprint: TableHalf, files: Files, id_column: str) -> None:
    """Does nothing unless the release would have resumed a run with this command."""
    terms, rows = runs.terms, len(runs.spool.ids)
    candidates = [run for run in released_active_runs(runs.folder) if run.rows in (None, rows)]
    asks_for_more = terms.warm_start or terms.run_name or terms.looks or blueprint.shadow_columns
    if not candidates or asks_for_more or terms.match != "exact":
        return
    table = ReleasedTable(files.read_whole(id_column), id_column, runs.feature_names)
    name = table.fingerprint(
        (terms.guard.name, terms.guard.strength, terms.epochs, terms.batch_size, terms.seed)
    )
    for released in candidates:
        if released.folder.name == name:
            with locked(released.folder):
                _migrate(runs, blueprint, table, released)
        elif not released.is_finished and runs.runs.latest(runs.tag) is None:
            runs.notify(
                f"The unfinished run in {released.folder} had other data or settings, so it is not resumed."
            )


def _migrate(runs: ActiveRuns, blueprint: TableHalf, table: ReleasedTable, released: ReleasedRun) -> None:
    plan, terms = released.document(RUN), runs.terms
    if (latest := runs.runs.latest(runs.tag)) is not None:
        if latest.document(RUN)["run"] == plan["run"]:  # A kill came between the two steps below.
            discard(released.folder)
        return
    labels = runs.spool.labels(runs.text_order.numbers).astype(np.uint8)
    if hashlib.sha256(labels.tobytes()).hexdigest() != released.document("labels.json")["digest"]:
        raise released_labels_differ(released.folder)
    has_key = terms.has_proof and terms.seed is None
    settings = RunSettings(
        run=plan["run"],
        protocol=1,
        order_seed=plan["order_seed"],
        checkpoint_every=plan["checkpoint_every"],
        rows=len(labels),
        has_proof=has_key,
        labels_digest=runs.spool.labels_digest,
        key=key_digest(released.folder / KEY) if has_key else "",
        is_released=True,
        epsilon_apart=terms.guard.strength if has_key else 0.0,
    )
    schedule = TextOrderSchedule(runs.plan(settings), runs.text_order)
    with runs.runs.draft(runs.next_sequence(), runs.tag) as draft:
        draft.save_document(RUN, dataclasses.asdict(settings))
        encoders = {blueprint.group: table.encoder(schedule)}
        draft.save_document(ENCODER, blueprint.document(encoders, schedule.training_rows, None))
        released.copy_active(draft, runs.cut.matrix_width, has_key)
    discard(released.folder)
