"""Reads CSV, TSV or Parquet, as one file or in parts: whole, as a sample, or batch by batch."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._columns import ColumnJudge, Reading
from tf_labelguard.tabular._database import Database, column_names, connect, load, plain_errors
from tf_labelguard.tabular._inputs import InputSpec
from tf_labelguard.tabular._labels import split_column
from tf_labelguard.tabular._layout import Layout
from tf_labelguard.tabular._parts import stage_parts
from tf_labelguard.tabular._table import Column, Table, listing, require_complete, require_names

_LARGE_BYTES = 2**27
_BATCH_ROWS = 2**16
_NARROW = 50  # DuckDB takes time for every column of a relation in every query, used or not.
_Inputs = Mapping[str, InputSpec]


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    drop: Collection[str] = (),
    categorical: Collection[str] = (),
    inputs: Mapping[str, InputSpec] | None = None,
    max_rows: int | None = None,
    seed: int = 0,
) -> Table:
    """Reads a local table into memory, or raises `InputError`.

    Args:
        path: A file, or a folder or glob of parts, whose `key=value` folders become columns. CSV or TSV,
            plain or gzipped, or Parquet. The contents decide, not the name.
        columns: The names of the columns, for text without a header.
        drop: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        inputs: The inputs of a model that `model_inputs` will feed, so that text is kept as it is written.
        max_rows: Of a table with more rows, read a uniform sample of this many, in file order.
        seed: Chooses that sample. No value in the table does.
    """
    if max_rows is not None:
        _checks.count("max_rows", max_rows)
    with open_table(path, columns, drop, categorical, inputs, small_memory=False) as source:
        if not source.rows:
            raise InputError(f"{path} has a header but no rows. Give a file with data.")
        return source.sample(max_rows or source.rows, seed)


@contextlib.contextmanager
def open_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    drop: Collection[str] = (),
    categorical: Collection[str] = (),
    inputs: _Inputs | None = None,
    small_memory: bool = True,
) -> Iterator["TableSource"]:
    """Checks a table and decides its columns' kinds, without holding its rows. It may have none.

    The arguments are those of `read_table`. Without `small_memory`, up to 1 GB is used for speed.
    """
    path, notes = Path(path), list[str]()
    with tempfile.TemporaryDirectory(prefix="labelguard-") as folder:
        parts = stage_parts(path, Path(folder), notes)
        on_disk = small_memory or sum(part.copy.stat().st_size for part in parts) > _LARGE_BYTES
        with connect(Path(folder), on_disk=on_disk, threads=1 if small_memory else 2) as database:
            with plain_errors(path):
                written, layout = load(database, parts, columns, notes, small_memory)
                source = TableSource(path, database, list(dict.fromkeys(notes)), tuple(drop))
                source._decide(written, layout, categorical, inputs or {})
            yield source


class TableSource:
    """An open table. Made by `open_table`, and usable until that ends. Ask only for columns in `kinds`."""

    def __init__(self, path: Path, database: Database, notes: list[str], dropped: tuple[str, ...]) -> None:
        self._path, self._database, self._dropped = path, database, dropped
        self._readings: dict[str, Reading] = {}
        self._relations: dict[str, str] = {}
        self.notes = notes
        self.rows: int = database.execute("SELECT count(*) FROM raw").fetchall()[0][0]

    @property
    def kinds(self) -> dict[str, str]:
        """Each column's kind: numeric, time, categorical or list."""
        return {name: reading.kind for name, reading in self._readings.items()}

    def _decide(
        self, written: list[str], layout: Layout | None, categorical: Collection[str], inputs: _Inputs
    ) -> None:
        names = column_names(written)
        require_names(self._dropped, names, "`drop`")
        require_names(categorical, names, "`categorical`")
        types = self._database.sql("FROM raw").types
        for index, name in enumerate(names):
            if name in self._dropped:
                continue
            relation = self._narrow(index, len(names))
            judge = ColumnJudge(self._database, relation, f"c{index}", str(types[index]), name)
            reading = judge.decide(layout, inputs.get(name), categorical=name in categorical)
            if not written[index] and (reason := judge.why_unwanted(reading)):
                self.notes.append(f"Left out column {index + 1}: it has no name and {reason}.")
                continue
            self._readings[name], self._relations[name] = reading, relation
            self.notes += judge.notes
        if lists := [name for name, kind in self.kinds.items() if kind == "list" and name not in inputs]:
            self.notes.append(f"Only a model of your own reads the lists in {listing(lists)}.")

    def _narrow(self, index: int, width: int) -> str:
        """A relation that holds the column `index`. A wide table is copied into narrow ones."""
        if width <= 4 * _NARROW:
            return "raw"
        first = index - index % _NARROW
        name = f"raw_{first}"
        if name not in self._relations.values():
            fields = ", ".join(f"c{each}" for each in range(first, min(first + _NARROW, width)))
            self._database.execute(f"CREATE OR REPLACE TABLE {name} AS SELECT {fields} FROM raw")
        return name

    def sample(self, rows: int, seed: int = 0) -> Table:
        """A uniform sample of so many rows, in file order, or all if there are no more."""
        notes, sampled_from, drawn = list(self.notes), None, ""
        if rows < self.rows:
            is_drawn = np.zeros(self.rows, bool)
            is_drawn[np.random.default_rng(seed).choice(self.rows, rows, replace=False)] = True
            self._database.register("drawn", pa.table({"is_drawn": is_drawn}))
            sampled_from, drawn = self.rows, " POSITIONAL JOIN drawn WHERE is_drawn"
            notes.append(f"Took a uniform sample of {rows:,} of the {self.rows:,} rows.")
        columns, lists = {}, {}
        for name, reading in self._readings.items():
            with plain_errors(self._path):
                values = self._database.sql(reading.query(self._relations[name] + drawn)).to_arrow_table()[0]
            if reading.kind == "categorical":  # One array of plain text holds only 2 GB.
                values = values.cast(pa.large_string())
            if reading.kind == "list":
                lists[name] = values.combine_chunks()
            else:
                columns[name] = Column(reading.kind, values.combine_chunks()).compact()
        return Table(min(rows, self.rows), columns, notes, self._dropped, lists, sampled_from)

    def batches(self, names: Sequence[str], rows: int = _BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """One pass in file order. Categories are text, numbers and times float64, and null is missing."""
        names = list(dict.fromkeys(names))
        with plain_errors(self._path), self._database.cursor() as cursor:
            selected = []
            for index, name in enumerate(names):
                kind, cell, value = self._readings[name]
                finite = f"CASE WHEN isfinite({value}) THEN {value} END"
                body = finite if kind in ("numeric", "time") else value
                cursor.execute(f"CREATE TEMP MACRO read_{index}(v) AS {body}")
                selected.append(f"read_{index}({cell})")
            for batch in cursor.sql(f"SELECT {', '.join(selected)} FROM raw").to_arrow_reader(rows):
                yield pa.RecordBatch.from_arrays(batch.columns, names)

    def labeller(
        self, label: str, positive: str | None = None, *, one_class: bool = False
    ) -> Callable[[pa.RecordBatch], np.ndarray]:
        """Checks the column `label` as `binary_labels` does, and returns what gives a batch's labels.

        With `one_class`, as for a log of conversions, the rows may all be of one class.
        """
        if (kind := self._readings[label].kind) == "list":
            raise InputError(f"The label {label!r} holds lists. Name a column with two values.")
        distinct, missing = list[pa.Array](), 0
        for batch in self.batches([label]):
            missing += batch.column(0).null_count
            distinct = [pc.unique(pa.chunked_array([*distinct, batch.column(0)]))]
        require_complete(f"The label {label!r}", missing, self.rows)
        if not distinct:
            return lambda batch: np.zeros(batch.num_rows, np.float32)
        chosen = split_column(label, Column(kind, distinct[0]), positive, one_class=one_class).values
        positives = distinct[0].filter(chosen == 1)
        return lambda batch: np.asarray(pc.is_in(batch.column(label), positives), np.float32)
