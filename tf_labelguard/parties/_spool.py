"""One party's rows on disk, sorted by ID number, so that memory does not follow their count.

The sort has two passes. The first deals the rows into buckets by their number's top byte, and the second
sorts a few buckets at a time into a page. The files have no name, so no kill leaves labels behind.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import write_error
from tf_labelguard.parties._ids import BUCKETS, NUMBER, IdSet, buckets_of, id_numbers, is_test

_PAGE_ROWS = 2**16
_NUMBER, _TEXT, _LABEL, _FIRST_FEATURE = range(4)  # By position, since a feature may have any name.


@dataclass(frozen=True)
class Chunk:
    """Some rows as they were read."""

    ids: pa.Array  # Bytes.
    labels: np.ndarray
    features: dict[str, pa.Array]


@contextlib.contextmanager
def open_spool(chunks: Iterable[Chunk], folder: Path, *, merge_repeats: bool = False) -> Iterator["Spool"]:
    with contextlib.ExitStack() as stack:
        try:
            pages = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            with tempfile.TemporaryFile(dir=folder) as buckets:
                spool = Spool(_sorted_pages(chunks, buckets), pages, IdSet(folder), merge_repeats)
        except OSError as error:
            raise write_error(folder, error) from error
        yield spool


class Spool:
    """With `merge_repeats`, an ID that comes several times keeps its largest label.

    Attributes:
        ids: Every row's number.
        features_digest, labels_digest: They do not depend on the order in which the rows came.
    """

    def __init__(
        self, pages: Iterable[pa.RecordBatch], file: IO[bytes], ids: IdSet, merge_repeats: bool
    ) -> None:
        self.ids, self.positives, self.test_positives = ids, 0, 0
        self.feature_names: list[str] = []
        self._last_numbers: list[int] = []
        features, labels, writer = hashlib.sha256(), hashlib.sha256(), None
        for page in pages:
            page = _without_repeats(page, merge_repeats)
            numbers, values = page.column(_NUMBER).to_numpy(), page.column(_LABEL).to_numpy()
            ids.extend(numbers)
            self._last_numbers.append(int(numbers[-1]))
            self.positives += int(values.sum(dtype=int))
            self.test_positives += int(values[is_test(numbers)].sum(dtype=int))
            self.feature_names = page.schema.names[_FIRST_FEATURE:]
            labels.update(values.tobytes())
            for column in page.columns[_FIRST_FEATURE:]:
                _hash_column(features, column)
            writer = writer or pa.ipc.new_file(file, page.schema)
            writer.write_batch(page)
        if writer:
            writer.close()
            self._pages = pa.ipc.open_file(file)
        self.features_digest, self.labels_digest = features.hexdigest(), labels.hexdigest()

    def texts(self) -> list[bytes]:
        """Every ID, in the order of the numbers. Unlike the rest, this takes memory for each row."""
        pages = map(self._pages.get_batch, range(len(self._last_numbers)))
        return [text for page in pages for text in page.column(_TEXT).to_pylist()]

    def first_rows(self, count: int) -> pa.RecordBatch:
        """Features of the rows with the lowest numbers, which are a random sample."""
        return (
            self.features(self.ids.read(0, count)) if self.feature_names else pa.RecordBatch.from_pydict({})
        )

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        """An ID that is absent has the label 0."""
        labels = np.zeros(len(numbers), np.float32)
        for page, places, positions in self._find(numbers):
            labels[positions] = page.column(_LABEL).to_numpy()[places]
        return labels

    def features(self, numbers: np.ndarray) -> pa.RecordBatch:
        """Every ID must be present."""
        parts, order = [], []
        for page, places, positions in self._find(numbers):
            parts.append(page.select(range(_FIRST_FEATURE, page.num_columns)).take(places))
            order.append(positions)
        return _joined(parts).take(np.argsort(np.concatenate(order), kind="stable"))

    def _find(self, numbers: np.ndarray) -> Iterator[tuple[pa.RecordBatch, np.ndarray, np.ndarray]]:
        """Each page that holds some of the IDs, their places in it, and their positions in `numbers`."""
        order = np.argsort(numbers, kind="stable")
        wanted = numbers[order]
        ends = np.searchsorted(wanted, np.array(self._last_numbers, NUMBER), "right")
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if start < end:
                page = self._pages.get_batch(index)
                held = page.column(_NUMBER).to_numpy()
                places = np.searchsorted(held, wanted[start:end])
                is_found = held[places] == wanted[start:end]
                yield page, places[is_found], order[start:end][is_found]


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    columns = [pa.concat_arrays(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=batches[0].schema)


def _large_batches(chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
    waiting: list[pa.RecordBatch] = []
    rows, schema = 0, None
    for chunk in chunks:
        columns = [pa.array(id_numbers(chunk.ids)), chunk.ids, pa.array(chunk.labels, pa.float32())]
        names = ["number", "id", "label", *chunk.features]
        batch = pa.RecordBatch.from_arrays([*columns, *chunk.features.values()], names=names)
        if not batch.num_rows:
            continue
        if batch.schema != (schema := schema or batch.schema):
            raise InputError("The batches of `data` differ in their columns or types. Make them alike.")
        waiting.append(batch)
        if (rows := rows + batch.num_rows) >= 2 * _PAGE_ROWS:
            yield _joined(waiting)
            waiting, rows = [], 0
    if waiting:
        yield _joined(waiting)


def _sorted_pages(chunks: Iterable[Chunk], file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    counts, writer = np.zeros(BUCKETS, np.int64), None
    for batch in _large_batches(chunks):
        buckets = buckets_of(batch.column(_NUMBER).to_numpy())
        batch, sizes = batch.take(np.argsort(buckets, kind="stable")), np.bincount(buckets, minlength=BUCKETS)
        writer = writer or pa.ipc.new_file(file, batch.schema)
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            writer.write_batch(batch.slice(start, size))
        counts += sizes
    if writer is None:
        return
    writer.close()
    reader = pa.ipc.open_file(file)
    page_of_bucket = (np.cumsum(counts) - counts) // _PAGE_ROWS
    for index in np.unique(page_of_bucket[counts > 0]):
        places = [
            place
            for bucket in np.flatnonzero((page_of_bucket == index) & (counts > 0))
            for place in range(bucket, reader.num_record_batches, BUCKETS)
        ]
        page = _joined([reader.get_batch(place) for place in places])
        yield page.take(np.lexsort([-page.column(_LABEL).to_numpy(), page.column(_NUMBER).to_numpy()]))


def _without_repeats(page: pa.RecordBatch, merge: bool) -> pa.RecordBatch:
    numbers = page.column(_NUMBER).to_numpy()
    is_first = np.concatenate([[True], numbers[1:] != numbers[:-1]])
    if is_first.all():
        return page
    if not merge:
        raise InputError("`ids`: the column has repeated values. Give each row its own.")
    return page.filter(pa.array(is_first))


def _hash_column(digest: Any, column: pa.Array) -> None:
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
