"""What the label holder checks of its own rows. The partner sees none of it."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties._ids import IdSet
from tf_labelguard.parties._setup import check_rows
from tf_labelguard.parties._spool import Spool
from tf_labelguard.tabular import find_giveaways
from tf_labelguard.tabular._arrow import table_of

_NEARLY_ALL = 0.8
_MOST = 0.5
_FEW = 0.1
_SAMPLE_ROWS = 200_000


def check_labels(spool: Spool, match: str, notify: Callable[[str], None]) -> None:
    if match == "partner":  # Any log will do, or not listening would tell the partner of it.
        return
    rows, test_rows = len(spool.ids), int(spool.ids.test_counts.sum())
    if match == "intersect" and spool.positives > _MOST * rows:
        message = (
            f"{spool.positives / rows:.0%} of these rows are positive, so being among them is the label, and "
            "an intersection would show that to the partner. Use `match=partner` on both sides."
        )
        if spool.positives >= _NEARLY_ALL * rows:
            raise InputError(message)
        notify(message)
    check_rows(spool)
    if spool.positives in (0, rows):
        raise InputError(
            "The label has only one value. Give rows of both classes, and check `positive`. For a log of "
            "conversions, use `match=partner` on both sides."
        )
    if spool.test_positives in (0, test_rows):
        raise InputError("The test rows do not hold both classes, so no AUC can be measured. Use more rows.")


def positives_among(examples: IdSet, spool: Spool) -> int:
    return sum(int(np.sum(spool.labels(part), dtype=int)) for part in examples.chunks())


def warn_of_matched_rows(examples: IdSet, spool: Spool, match: str, notify: Callable[[str], None]) -> None:
    """The partner is waiting, and would see a refusal. So this never raises."""
    if match == "exact":
        return
    positives = positives_among(examples, spool)
    if match == "partner" and positives <= _FEW * spool.positives:
        message = (
            f"Only {positives:,} of the log's {spool.positives:,} conversions are among the partner's rows. "
            "If the sides spell their IDs differently, stop now: under a guard with a proof each row's first "
            "label stands, until you raise `revision` and spend the budget again."
        )
    elif match == "partner" and positives >= _NEARLY_ALL * len(examples):
        message = (
            f"{positives / len(examples):.0%} of the partner's rows count as positive. Without `label`, "
            "every row of the log is a conversion. If the log has a label column, stop now and name it."
        )
    elif match == "intersect" and positives > _MOST * len(examples):
        message = (
            f"{positives / len(examples):.0%} of the common rows are positive, so the match itself has told "
            "the partner of their labels, and the stated bound does not cover that. Use `match=partner`."
        )
    else:
        return
    try:
        notify(message)
    except Warning:  # Warnings are errors in this process.
        logging.getLogger("tf_labelguard").warning(message)


def warn_of_giveaways(spool: Spool, names: Sequence[str], notify: Callable[[str], None]) -> None:
    if not names:
        return
    numbers = spool.ids.read(0, _SAMPLE_ROWS)
    rows = spool.features(numbers)
    plain = {
        name: _plain(rows.column(name)) for name in names if not pa.types.is_nested(rows.column(name).type)
    }
    for giveaway in find_giveaways(table_of(pa.RecordBatch.from_pydict(plain)), spool.labels(numbers), plain):
        notify(str(giveaway))


def _plain(column: pa.Array) -> pa.Array:
    """Text or numbers, whatever the user's reader gave."""
    if pa.types.is_binary(column.type):
        codes = column.dictionary_encode().indices
        return codes.cast(pa.string())
    if pa.types.is_temporal(column.type):
        return pa.array(column.to_numpy(zero_copy_only=False).astype(np.int64))
    return column
