"""Reads a party's rows, from files or from the user's own reader, into a spool."""

import contextlib
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import id_numbers
from tf_labelguard.parties.rows._spool import Chunk, Spool
from tf_labelguard.tabular import InputSpec
from tf_labelguard.tabular._read import open_table
from tf_labelguard.tabular._table import listing, require_names

USERS = "/users"  # The spool's column of the users' numbers. No Keras input can have this name.
_ROUNDED_ID = r"^-?[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_Chunks = Generator[Chunk, None, None]


@dataclass(frozen=True)
class Files:
    """A file, folder or glob, with the options of `tabular.read_table`. Give it as a party's `data`."""

    path: str | os.PathLike[str]
    columns: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Columns:
    """What to read.

    Attributes:
        inputs: The features that the model names, or None for every column that has no other use.
        label: The label that the result is about. `other_labels` are those of a head's further outputs.
        is_conversion_log: Its rows may repeat an ID, and may all be positive. With no `label`, they are.
        more: Columns to keep beside the features, by the setting that names them.
        categorical: Columns that the first day read as text.
    """

    ids: str
    inputs: Mapping[str, InputSpec] | None
    is_labelled: bool = False
    label: str | None = None
    positive: str | None = None
    other_labels: Sequence[str] = ()
    weight: str | None = None
    users: str | None = None
    is_conversion_log: bool = False
    more: Mapping[str, Sequence[str]] = field(default_factory=dict)
    categorical: Sequence[str] = ()

    def features(self, available: Sequence[str], dropped: Sequence[str], has_labels: bool) -> list[str]:
        """Checks the settings against the data's columns, and returns those that are kept as features.

        With `has_labels`, the labels come beside the columns.
        """
        if self.is_labelled and not (self.label or has_labels or self.is_conversion_log):
            raise InputError(f"Name the label with `label`. The columns are {listing(available)}.")
        single = {"ids": self.ids, "label": self.label, "weight": self.weight, "users": self.users}
        named = {setting: [name] for setting, name in single.items() if name is not None}
        named["model"] = [*(self.inputs or ()), *self.other_labels]
        for setting, names in {**named, **self.more}.items():
            require_names(names, available, f"`{setting}`", dropped)
        private = [self.label, *self.other_labels, self.weight]
        more = [name for names in self.more.values() for name in names]
        others = [name for name in available if name not in (self.ids, self.users, *private)]
        features = list(dict.fromkeys([*(others if self.inputs is None else self.inputs), *more]))
        if both := [name for name in (self.ids, self.users, *features) if name and name in private]:
            raise InputError(
                f"The label or weight {both[0]!r} cannot also be the ID or a feature. Name another column."
            )
        return [] if self.is_conversion_log else features


def as_files(data: Any) -> Files | None:
    """None if `data` is the user's own reader."""
    if isinstance(data, str | os.PathLike):
        return Files(data)
    return data if isinstance(data, Files) else None


def read_rows(data: Any, columns: Columns, folder: Path) -> Spool:
    chunks = _file_chunks(files, columns) if (files := as_files(data)) else _own_chunks(data, columns)
    with contextlib.closing(chunks):
        return Spool(chunks, folder, merge_repeats=columns.is_conversion_log)


def _file_chunks(files: Files, columns: Columns) -> _Chunks:
    as_text = [*files.categorical, *columns.categorical, columns.ids, *filter(None, [columns.users])]
    with open_table(
        files.path, columns=files.columns, drop=files.drop, categorical=as_text, inputs=columns.inputs
    ) as source:
        features = columns.features(list(source.kinds), files.drop, has_labels=False)
        if columns.inputs is None and (lists := [name for name in features if source.kinds[name] == "list"]):
            raise InputError(
                f"Only your own `model` can take the list columns {listing(lists)}. Give one, or `drop` them."
            )
        labellers = [source.labeller(name, one_class=True) for name in columns.other_labels]
        if columns.label is not None:
            labellers.insert(0, source.labeller(columns.label, columns.positive, one_class=True))
        named = [columns.ids, columns.label, columns.users, columns.weight, *columns.other_labels]
        for batch in source.batches([*filter(None, named), *features]):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield _chunk(columns, arrays, features, [labeller(batch) for labeller in labellers])


def _own_chunks(data: Any, columns: Columns) -> _Chunks:
    if columns.positive is not None:
        raise InputError("`positive` is for files. Give labels of 0 and 1 in `data`.")
    for element in [data] if _split_element(data) else data:
        if not (parts := _split_element(element)):
            raise InputError(
                "`data` must be a path, or batches: each a dict of arrays by column, or (that dict, labels)."
            )
        batch, label = parts
        features = columns.features(list(batch.keys()), (), has_labels=label is not None)
        if columns.label is not None:
            label = batch[columns.label]
        given = [label] if columns.is_labelled and label is not None else []
        labels = [_binary(each) for each in (*given, *(batch[name] for name in columns.other_labels))]
        single = filter(None, [columns.ids, columns.users, columns.weight])
        arrays = {name: _arrow(batch[name]) for name in (*features, *single)}
        if len({len(values) for values in (*labels, *arrays.values())}) > 1:
            raise InputError(
                "The columns of a batch in `data` differ in their rows. Give each one value a row."
            )
        yield _chunk(columns, arrays, features, labels)


def _chunk(
    columns: Columns, arrays: Mapping[str, pa.Array], features: Sequence[str], labels: list[np.ndarray]
) -> Chunk:
    numbers = _numbers_of(arrays[columns.ids], f"`ids`: the column {columns.ids!r}")
    labels = labels or [np.full(len(numbers), columns.is_conversion_log, np.float32)]
    kept = {name: arrays[name] for name in features}
    if columns.weight is not None:
        labels.append(_weights(arrays[columns.weight], columns.weight))
    if columns.users is not None:
        kept[USERS] = pa.array(_numbers_of(arrays[columns.users], f"`users`: the column {columns.users!r}"))
    return Chunk(numbers, labels, kept)


def _one_a_row(column: pa.Array) -> pa.Array:
    """A column of the shape (rows, 1) as plain values."""
    if not pa.types.is_list(column.type):
        return column
    return column.flatten() if np.all(np.asarray(pc.list_value_length(column)) == 1) else column


def _numbers_of(column: pa.Array, what: str) -> np.ndarray:
    """Each ID's number. Whole numbers of any type read as their digits."""
    column = _one_a_row(column)
    if pa.types.is_floating(column.type):
        values = column.drop_null().to_numpy()
        largest_exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if ((values == np.trunc(values)) & (np.abs(values) <= largest_exact)).all():
            column = column.cast(pa.int64())
    if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
        raise InputError(f"{what} must hold one integer or text a row, with no rounding.")
    if pa.types.is_integer(column.type) and not column.null_count:
        return id_numbers(column.to_numpy())
    texts = column if pa.types.is_binary(column.type) else column.cast(pa.string()).cast(pa.binary())
    if texts.null_count or pc.any(pc.match_substring_regex(texts, r"^\s*$")).as_py():
        raise InputError(f"{what} has missing values. Give each row one.")
    if pc.any(pc.match_substring_regex(texts, _ROUNDED_ID)).as_py():
        raise InputError(
            f"{what} holds IDs that were rounded, as floats or by a spreadsheet. Save them as integers or "
            "text."
        )
    return id_numbers(texts.to_numpy(zero_copy_only=False))


def _binary(labels: ArrayLike) -> np.ndarray:
    values = np.asarray(labels)
    is_one_a_row = values.shape[1:] in ((), (1,))
    if not is_one_a_row or values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise InputError("The labels in `data` must be 0 or 1, one for each row.")
    return np.asarray(values, np.float32).ravel()


def _weights(column: pa.Array, name: str) -> np.ndarray:
    values = _one_a_row(column).to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values < np.finfo(np.float32).max)).all():
        raise InputError(f"`weight`: the column {name!r} must hold a number of at least 0 in every row.")
    return values.astype(np.float32)


def _split_element(element: Any) -> tuple[Any, Any] | None:
    """A batch's columns, and its labels if they come apart. None if `element` is no batch."""
    if hasattr(element, "keys"):
        return element, None
    is_pair = isinstance(element, tuple) and len(element) == 2
    if is_pair and hasattr(element[0], "keys") and not hasattr(element[1], "keys"):
        return element[0], element[1]
    return None


def _arrow(values: Any) -> pa.Array:
    """Axes after the first become lists, so that batches padded to different lengths have one type."""
    if isinstance(values, tf.SparseTensor):
        values = tf.RaggedTensor.from_sparse(values)
    if isinstance(values, tf.RaggedTensor):
        return pa.ListArray.from_arrays(values.row_splits.numpy().astype(np.int32), _arrow(values.values))
    array = np.asarray(values)
    if array.ndim == 0:
        raise InputError("`data` gives single rows. Batch it first, as with dataset.batch(4096).")
    if array.ndim > 1:
        offsets = np.arange(len(array) + 1, dtype=np.int32) * array.shape[1]
        return pa.ListArray.from_arrays(offsets, _arrow(array.reshape(-1, *array.shape[2:])))
    if array.dtype == np.float16:  # DuckDB has no such type.
        array = array.astype(np.float32)
    is_empty_text = array.dtype == object and not len(array)
    column = pa.array(array, pa.string() if is_empty_text else None, from_pandas=True)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
