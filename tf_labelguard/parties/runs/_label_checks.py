"""What the label holder is told of its own rows. These read true labels, so the partner must see nothing."""

import pyarrow as pa

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.runs._history import History
from tf_labelguard.tabular import Column, Table, find_giveaways

_NEARLY_ALL = 0.8
_FEW = 0.1
_SAMPLE_ROWS = 200_000


def check_own_rows(history: History) -> None:
    spool = history.spool
    # The one refusal that labels decide, since going on would show them all. Its limit lies up to a tenth
    # lower, by a hash of our IDs, so a partner who lacks some of those cannot tell which label would tip it.
    limit = _NEARLY_ALL - 0.1 * int.from_bytes(spool.ids.digest[:4], "little") / 2**32
    if history.terms.match == "intersect" and (rate := spool.positives() / len(spool.ids)) >= limit:
        raise InputError(
            f"{rate:.0%} of these rows are positive, so being among them is the label, and an intersection "
            "would show that to the partner. Use `match=partner` on both sides."
        )
    numbers = spool.ids.read(0, _SAMPLE_ROWS)
    labels, rows = spool.labels(numbers)[:, 0], spool.features(numbers)
    columns = {name: _readable(rows.columns[name]) for name in history.feature_names if name in rows.columns}
    for giveaway in find_giveaways(Table(rows.rows, columns), labels, columns):
        history.terms.notify(str(giveaway))


def note_poor_match(history: History, positives: int, examples: int) -> None:
    """For a log of conversions, once it is known how many of the partner's rows it makes positive."""
    if positives <= _FEW * (logged := history.spool.positives()):
        history.terms.notify(
            f"Only {positives:,} of the log's {logged:,} conversions are among the partner's rows. If the "
            "sides spell their IDs differently, stop now, and check with `dry_run`: under a guard with a "
            "proof each row's first label stands, until you raise `revision` and spend the budget again.",
        )
    elif positives >= _NEARLY_ALL * examples:
        history.terms.notify(
            f"{positives / examples:.0%} of the partner's rows count as positive. Without `label`, every row "
            "of the log is a conversion. If the log has a label column, stop now and name it.",
        )


def _readable(column: Column) -> Column:
    """The user's reader may give bytes that are no text."""
    if not pa.types.is_binary(column.array.type):
        return column
    return Column.from_arrow(column.array.dictionary_encode().indices.cast(pa.string()))
