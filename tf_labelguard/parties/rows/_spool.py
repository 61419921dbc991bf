"""One party's rows on disk, sorted by ID number, so that memory does not follow their count."""

import contextlib
import hashlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import ID_NUMBER
from tf_labelguard._base._publish import draft
from tf_labelguard.parties.rows._ids import BUCKETS, IdSet, ScratchFile, buckets_of
from tf_labelguard.tabular import Table
from tf_labelguard.tabular._database import connect, limit_memory

_PAGE_ROWS = 2**16


class Chunk(NamedTuple):
    """Some rows as they were read. `labels` holds all that must not identify a run: labels and weights."""

    numbers: np.ndarray
    labels: list[np.ndarray]
    features: dict[str, pa.Array]


class Spool:
    """Pages of rows in a file that has no name. A page has the number, the labels, and then the features.

    With `merge_repeats`, an ID that comes several times keeps its largest label.

    Attributes:
        ids: Every row's number.
        features_digest, labels_digest: They do not depend on the order in which the rows came.
    """

    def __init__(self, chunks: Iterable[Chunk], folder: Path, *, merge_repeats: bool) -> None:
        self._file, self.ids, self._label_count = ScratchFile(folder), IdSet(folder), 1
        self.close = self._file.close
        self.feature_names: list[str] = []
        self._last_numbers: list[int] = []  # Of each page.
        self._offsets, features, labels = [0], hashlib.sha256(), hashlib.sha256()
        with draft(folder) as scratch:
            counts = self._write_unsorted(chunks, unsorted := scratch / "unsorted")
            with contextlib.closing(_sorted_pages(unsorted, counts)) as pages:
                for page in pages if counts.any() else ():
                    self._add(_without_repeats(page, merge_repeats), features, labels)
        self.features_digest, self.labels_digest = features.hexdigest(), labels.hexdigest()

    def _add(self, page: pa.RecordBatch, features: "hashlib._Hash", labels: "hashlib._Hash") -> None:
        numbers = page.column(0).to_numpy()
        self.ids.extend(numbers)
        labels.update(self._labels_of(page).tobytes())
        for column in self._features_of(page).columns:
            _hash_column(features, column)
        self._schema = page.schema
        self._file.append(page.serialize())
        self._offsets.append(self._file.size)
        self._last_numbers.append(int(numbers[-1]))

    def _write_unsorted(self, chunks: Iterable[Chunk], path: Path) -> np.ndarray:
        """Returns the rows in each bucket. Columns are named by position, as a feature may have any name."""
        counts, first = np.zeros(BUCKETS, np.int64), None
        with path.open("wb") as file, contextlib.ExitStack() as stack:
            for chunk in chunks:
                if not len(chunk.numbers):
                    continue
                arrays = [*map(pa.array, (chunk.numbers, *chunk.labels)), *chunk.features.values()]
                batch = pa.RecordBatch.from_arrays(arrays, [f"c{place}" for place in range(len(arrays))])
                if first is None:
                    first, writer = batch.schema, stack.enter_context(pa.ipc.new_stream(file, batch.schema))
                    self.feature_names, self._label_count = list(chunk.features), len(chunk.labels)
                if batch.schema != first or list(chunk.features) != self.feature_names:
                    raise InputError(
                        "The batches of `data` differ in their columns or types. Make them alike."
                    )
                writer.write_batch(batch)
                counts += np.bincount(buckets_of(chunk.numbers), minlength=BUCKETS)
        return counts

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        """A row for each ID. One that is absent has zeros."""
        labels = np.zeros((len(numbers), self._label_count), np.float32)
        for page, places, positions in self._find(numbers):
            labels[positions] = self._labels_of(page)[places]
        return labels

    def features(self, numbers: np.ndarray) -> Table:
        """`numbers` ascend, and every one must be present."""
        if not self.feature_names:
            return Table(len(numbers), {})
        parts = [self._features_of(page).take(places) for page, places, _ in self._find(numbers)]
        return Table.from_arrow(pa.Table.from_batches(parts))

    def positives(self, among: Iterable[np.ndarray] | None = None) -> int:
        """The sum of the first label over these IDs, which come in parts, or over all."""
        return sum(int(self.labels(part)[:, 0].sum(dtype=int)) for part in among or self.ids.chunks())

    def _labels_of(self, page: pa.RecordBatch) -> np.ndarray:
        return np.stack([column.to_numpy() for column in page.columns[1 : 1 + self._label_count]], axis=1)

    def _features_of(self, page: pa.RecordBatch) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(page.columns[1 + self._label_count :], self.feature_names)

    def _find(self, numbers: np.ndarray) -> Iterator[tuple[pa.RecordBatch, np.ndarray, np.ndarray]]:
        """Each page that holds some of these ascending IDs, their places in it, and those in `numbers`."""
        ends = np.searchsorted(numbers, np.array(self._last_numbers, ID_NUMBER), "right")
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if start < end:
                data = self._file.read(self._offsets[index], self._offsets[index + 1])
                page = pa.ipc.read_record_batch(data, self._schema)
                held = page.column(0).to_numpy()
                places = np.searchsorted(held, numbers[start:end])
                is_found = held[places] == numbers[start:end]
                yield page, places[is_found], start + np.flatnonzero(is_found)


def _sorted_pages(unsorted: Path, counts: np.ndarray) -> Generator[pa.RecordBatch, None, None]:
    """A page is a range of whole buckets, so the repeats of an ID are in one page, largest label first."""
    page_of_bucket = (np.cumsum(counts) - counts) // _PAGE_ROWS
    sizes = np.bincount(page_of_bucket, counts).astype(int)
    try:
        with pa.OSFile(str(unsorted)) as file, connect(unsorted.parent, on_disk=True, threads=1) as database:
            limit_memory(database, len((stream := pa.ipc.open_stream(file)).schema))
            batches = database.from_arrow(stream).order("c0, c1 DESC").to_arrow_reader(_PAGE_ROWS)
            waiting = batches.schema.empty_table()
            for size in sizes[sizes > 0]:
                while len(waiting) < size:
                    waiting = pa.concat_tables([waiting, pa.Table.from_batches([next(batches)])])
                yield waiting.slice(0, size).combine_chunks().to_batches()[0]
                waiting = waiting.slice(size)
    except (duckdb.Error, OSError):  # DuckDB's messages may quote rows.
        raise InputError(
            f"Cannot sort the rows in {unsorted.parent.parent}. Free about three times their uncompressed "
            "size there, then run the same command to resume."
        ) from None


def _without_repeats(page: pa.RecordBatch, merge: bool) -> pa.RecordBatch:
    numbers = page.column(0).to_numpy()
    is_first = np.concatenate([[True], numbers[1:] != numbers[:-1]])
    if is_first.all():
        return page
    if not merge:
        raise InputError(
            "`ids`: the column has repeated values. Give each row its own. If it names users, give it to "
            "`users`."
        )
    return page.filter(pa.array(is_first))


def _hash_column(digest: "hashlib._Hash", column: pa.Array) -> None:
    """By value: Arrow's own buffers hold padding and unused slots, which may differ between versions."""
    digest.update(column.is_null().to_numpy(zero_copy_only=False).tobytes())
    column = column.drop_null()
    if pa.types.is_nested(column.type):
        digest.update(pc.list_value_length(column).to_numpy().tobytes())
        _hash_column(digest, column.flatten())
    elif pa.types.is_primitive(column.type):
        digest.update(column.to_numpy(zero_copy_only=False).tobytes())
    elif len(column):
        texts = column.cast(pa.binary())
        digest.update(pc.binary_length(texts).to_numpy().tobytes())
        digest.update(pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), b"")[0].as_py())
