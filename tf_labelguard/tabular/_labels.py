"""Turns a column into 0/1 labels. Messages name distinct values and counts, never a row's label."""

import operator
import re
from dataclasses import dataclass, field

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._table import Column, Table, listing, raw_columns, require_complete

_PAIRS = [("0", "1"), ("-1", "1"), ("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t")]  # Positive last.
_MOST_CLASSES = 50
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True, eq=False)
class Labels:
    """A binary label: `values` has 0 or 1 for each row, and `positive` says what counts as 1."""

    values: np.ndarray = field(repr=False)  # float32.
    positive: str


def binary_labels(table: Table, label: str | None, positive: str | None = None) -> Labels:
    """Reads the column `label`. `positive` is a value, a comma list or a comparison like ">=4.5"."""
    if label is None:
        raise InputError(f"Name the label with `label=COL`. The columns are {listing(table.columns)}.")
    table.require([label], "`label`")
    return split_column(label, table.columns[label], positive)


def split_column(
    label: str, column: Column, positive: str | None, setting: str = "`positive`", *, one_class: bool = False
) -> Labels:
    """Messages call `positive` by the name `setting`. With `one_class`, all values may fall on one side."""
    if column.kind == "time":
        raise InputError(f"The label {label!r} holds dates. Name a column with two values.")
    require_complete(f"The label {label!r}", int(column.missing.sum()), len(column.values))
    if column.kind == "categorical":
        texts, codes = list(column.levels), column.values
    else:
        numbers, codes = np.unique(column.values, return_inverse=True)
        texts = [str(int(number) if number.is_integer() else number) for number in numbers]
    if len({_meaning(text) for text in texts}) == 1 and not one_class:
        raise InputError(f"The label {label!r} has only one value. Give rows of both classes.")
    if positive is None:
        positive = _usual_positive(label, texts)
        chosen = np.array([_meaning(text) == _meaning(positive) for text in texts])
    else:
        chosen = _choose(label, texts, positive.strip(), setting)
    if (chosen.all() or not chosen.any()) and not one_class:
        raise InputError(
            f"{setting} {positive!r} matches {'every' if chosen.any() else 'no'} row of {label!r}. "
            f"Choose one that splits its {_describe(texts)}."
        )
    return Labels(chosen.astype(np.float32)[codes], positive.strip())


def _meaning(text: str) -> float | str:
    """Makes 1, +1 and 1.0 equal, and Yes and yes. Long integers keep their digits."""
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text.casefold()


def _describe(texts: list[str]) -> str:
    """Lists a few values only: a long list would be the rows' own data."""
    return f"{len(texts):,} values" + (f" ({listing(texts)})" if len(texts) <= 10 else "")


def _usual_positive(label: str, texts: list[str]) -> str:
    meanings = {_meaning(text): text for text in texts}
    for pair in _PAIRS:
        if meanings.keys() <= set(map(_meaning, pair)):
            return meanings.get(_meaning(pair[1]), pair[1])
    if len(meanings) <= 2:
        raise InputError(
            f"The label {label!r} has {_describe(texts)}. Say which is positive with `positive`."
        )
    raise InputError(
        f"The label {label!r} has {_describe(texts)}, not two. Say which are positive with "
        "`positive=A,B` or `positive='>=NUMBER'`, name another column, or remove a row of totals."
    )


def _choose(label: str, texts: list[str], positive: str, setting: str) -> np.ndarray:
    """Which of the distinct values are positive."""
    meanings = [_meaning(text) for text in texts]
    known = set(meanings)
    wanted = [positive] if _meaning(positive) in known else [part.strip() for part in positive.split(",")]
    absent = [part for part in wanted if _meaning(part) not in known]
    if not absent:
        accepted = {_meaning(part) for part in wanted}
        return np.array([meaning in accepted for meaning in meanings])
    match = re.fullmatch(r"([<>]=?)(.*)", positive)
    if not match or isinstance(bound := _meaning(match[2]), str):
        raise InputError(
            f"{setting}: {absent[0]!r} is not a value of {label!r}. Choose among its {_describe(texts)}, "
            "or give a comparison such as '>=4.5'."
        )
    if any(isinstance(meaning, str) for meaning in meanings):
        raise InputError(
            f"{setting} {positive!r} compares numbers, but {label!r} holds text. "
            f"Choose among its {_describe(texts)}."
        )
    return np.array([_COMPARISONS[match[1]](meaning, bound) for meaning in meanings])


def class_labels(
    table: Table, name: str, positive: str | None, setting: str, positive_setting: str
) -> np.ndarray:
    """Class numbers: 0 and 1 if `positive` is given, else one for each value. Missing is a class too."""
    table.require([name], setting)
    if positive is not None:
        return split_column(name, table.columns[name], positive, positive_setting).values.astype(np.int32)
    values, numbers = np.unique(table.columns[name].values, return_inverse=True)
    if not 2 <= len(values) <= _MOST_CLASSES:
        raise InputError(
            f"{setting}: the column {name!r} has {len(values):,} values, and needs 2 to {_MOST_CLASSES}. "
            f"Name another, or split it in two with {positive_setting}."
        )
    return numbers.astype(np.int32)


def shared_classes(tables: list[Table], label: str | None, positive: str | None) -> list[np.ndarray]:
    """Class numbers that mean the same in each table. Over two classes are numbered in sorted order."""
    if label is not None and positive is None:
        for table in tables:
            table.require([label], "`label`")
        if any(table.columns[label].distinct > 2 for table in tables):
            values = [raw_columns(table, [label], np.arange(table.rows))[label] for table in tables]
            return np.split(np.unique(np.concatenate(values), return_inverse=True)[1], [tables[0].rows])
    return [binary_labels(table, label, positive).values for table in tables]
