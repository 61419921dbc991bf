"""Reads a party's rows, from files or from the user's own reader, into a spool."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties._ids import id_texts
from tf_labelguard.parties._spool import Chunk, Spool, open_spool
from tf_labelguard.tabular import InputSpec, Table, read_table
from tf_labelguard.tabular._inputs import arrow_inputs
from tf_labelguard.tabular._read import open_table
from tf_labelguard.tabular._table import listing

_ROUNDED_ID = r"^-?[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"


@dataclass(frozen=True)
class Files:
    """A file, folder or glob, with the options of `tabular.read_table`."""

    path: str | os.PathLike[str]
    columns: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()

    def options(self, id_column: str) -> dict[str, Any]:
        """IDs are compared as text."""
        return {"columns": self.columns, "drop": self.drop, "categorical": [*self.categorical, id_column]}

    def read_whole(self, id_column: str) -> Table:
        return read_table(self.path, **self.options(id_column))


@dataclass(frozen=True)
class Columns:
    """What to read.

    Attributes:
        inputs: The features that the model names, or None for every other column.
        is_conversion_log: Its rows may repeat an ID, and may all be positive. With no `label`, they are.
        more: Columns to keep beside the features.
    """

    ids: str
    inputs: Mapping[str, InputSpec] | None
    label: str | None = None
    positive: str | None = None
    is_labelled: bool = False
    is_conversion_log: bool = False
    more: Sequence[str] = ()

    def features(self, available: Sequence[str]) -> list[str]:
        if self.label is not None and self.label in (self.ids, *(self.inputs or ()), *self.more):
            raise InputError(
                f"The label {self.label!r} cannot also be the ID or a feature. Name another column."
            )
        if self.is_conversion_log:
            return []
        others = [name for name in available if name not in (self.ids, self.label)]
        return list(dict.fromkeys([*(others if self.inputs is None else self.inputs), *self.more]))


def as_source(data: Any) -> Any:
    return Files(data) if isinstance(data, str | os.PathLike) else data


@contextlib.contextmanager
def spooled(source: Any, columns: Columns, folder: Path, notify: Callable[[str], None]) -> Iterator[Spool]:
    chunks = (
        _file_chunks(source, columns, notify) if isinstance(source, Files) else _own_chunks(source, columns)
    )
    checked = _checked(chunks, columns, notify)
    with (
        contextlib.closing(chunks),
        open_spool(checked, folder, merge_repeats=columns.is_conversion_log) as spool,
    ):
        yield spool


def _checked(chunks: Iterator[Chunk], columns: Columns, notify: Callable[[str], None]) -> Iterator[Chunk]:
    """Finds a value that the model cannot take before training starts, and not hours into it."""
    with_gaps: set[str] = set()
    for chunk in chunks:
        # Repeats are merged in a log, so IDs that were rounded together would pass unseen.
        if columns.is_conversion_log and pc.any(pc.match_substring_regex(chunk.ids, _ROUNDED_ID)).as_py():
            raise InputError(
                f"`ids`: the column {columns.ids!r} holds IDs that were rounded, as floats or by a "
                "spreadsheet. Save them as integers or text."
            )
        if columns.inputs:
            fed = arrow_inputs(pa.RecordBatch.from_pydict(chunk.features), columns.inputs)
            with_gaps |= {name for name, x in fed.items() if x.dtype.kind == "f" and np.isnan(x).any()}
        yield chunk
    if with_gaps:
        notify(
            f"Values are missing in {listing(sorted(with_gaps))}, and reach the model as NaN. Unless it "
            "replaces them, it will learn NaN and the run is lost: stop now and fill them in."
        )


def _file_chunks(files: Files, columns: Columns, notify: Callable[[str], None]) -> Any:
    with open_table(files.path, **files.options(columns.ids), inputs=columns.inputs) as source:
        source.require([columns.ids], "--id")
        plain = [name for name, kind in source.kinds.items() if kind != "list"]
        features, label = columns.features(plain), columns.label
        source.require(columns.inputs or (), "--model")
        source.require(columns.more, "--groups, --looks or --shadow-inputs")
        if columns.inputs is None and (lists := [name for name in source.kinds if name not in plain]):
            notify(f"Left out the list columns {listing(lists)}: only your own `model` can take them.")
        if label is None and columns.is_labelled:
            _require_no_label(columns, list(source.kinds))
        if label is not None:
            labeller = source.labeller(label, columns.positive, one_class=True)
        for batch in source.batches(list(dict.fromkeys([columns.ids, *features, *filter(None, [label])]))):
            labels = _unstated_labels(batch.num_rows, columns) if label is None else labeller(batch)
            ids = id_texts(batch.column(columns.ids), columns.ids)
            yield Chunk(ids, labels, {name: batch.column(name) for name in features})


def _require_no_label(columns: Columns, names: Sequence[str]) -> None:
    if not columns.is_conversion_log:
        raise InputError(f"Name the label with `label`. The columns are {listing(names)}.")


def _unstated_labels(rows: int, columns: Columns) -> np.ndarray:
    return np.full(rows, columns.is_conversion_log, np.float32)


def _own_chunks(data: Any, columns: Columns) -> Any:
    if columns.positive is not None:
        raise InputError("`positive` is for files. Give labels of 0 and 1 in `data`.")
    for element in [data] if _split_element(data) else data:
        if not (parts := _split_element(element)):
            raise InputError(
                "`data` must be a path, or batches: each a dict of arrays by column, or (that dict, labels)."
            )
        batch, labels = parts
        names = list(batch.keys())
        features = columns.features(names)
        wanted = [columns.ids, *features, *filter(None, [columns.label])]
        if absent := [name for name in wanted if name not in names]:
            raise InputError(f"`data` has no column {absent[0]!r}. Its columns are {listing(names)}.")
        ids = id_texts(_arrow(_without_unit_axis(batch[columns.ids])), columns.ids)
        if columns.label is not None:
            labels = batch[columns.label]
        elif labels is None and columns.is_labelled:
            _require_no_label(columns, names)
        stated = columns.is_labelled and labels is not None
        labels = _binary(labels) if stated else _unstated_labels(len(ids), columns)
        arrays = {name: _arrow(batch[name]) for name in features}
        if any(len(values) != len(ids) for values in (labels, *arrays.values())):
            raise InputError(
                "The columns of a batch in `data` differ in their rows. Give each one value a row."
            )
        yield Chunk(ids, labels, arrays)


def _split_element(element: Any) -> tuple[Any, Any] | None:
    if hasattr(element, "keys"):
        return element, None
    is_pair = isinstance(element, tuple) and len(element) == 2
    if is_pair and hasattr(element[0], "keys") and not hasattr(element[1], "keys"):
        return element[0], element[1]
    return None


def _without_unit_axis(values: Any) -> Any:
    array = np.asarray(values)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _binary(labels: Any) -> np.ndarray:
    values = _without_unit_axis(labels)
    if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise InputError("The labels in `data` must be 0 or 1, one for each row.")
    return np.asarray(values, np.float32)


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
    column = pa.array(
        array, pa.string() if array.dtype == object and not len(array) else None, from_pandas=True
    )
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
