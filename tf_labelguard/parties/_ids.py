"""Example IDs as 64-bit numbers. The numbers order the rows, pick the test rows and key the label draws."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError

BUCKETS = 256
NUMBER = np.dtype("<u8")
CHUNK_IDS = 2**15


def id_texts(column: pa.Array, name: str) -> pa.Array:
    """The IDs as bytes. Whole numbers of any type read as their digits."""
    if pa.types.is_floating(column.type):
        try:
            column = column.cast(pa.int64()) if _holds_exactly(column) else None
        except pa.ArrowInvalid:
            column = None
    if column is None or pa.types.is_nested(column.type):
        raise InputError(f"`ids`: the column {name!r} must hold one integer or text a row, with no rounding.")
    texts = column if pa.types.is_binary(column.type) else column.cast(pa.string()).cast(pa.binary())
    if texts.null_count or pc.any(pc.equal(pc.binary_length(texts), 0)).as_py():
        raise InputError(f"`ids`: the column {name!r} has missing values. Give each row its own.")
    return texts


def _holds_exactly(column: pa.Array) -> bool:
    values = column.drop_null().to_numpy()
    return bool((np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1)).all())


def id_numbers(texts: pa.Array) -> np.ndarray:
    """`1.0` is the ID `1`: a data frame writes a column of integers that way once it has held a null."""
    return hash_texts(pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0+$", r"\1").to_pylist())


def hash_texts(texts: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts]), NUMBER)


def buckets_of(numbers: np.ndarray) -> np.ndarray:
    return (numbers >> np.uint64(56)).astype(np.uint8)


def is_test(numbers: np.ndarray) -> np.ndarray:
    """A fifth of all IDs, the same every day, so that a warm start is not tested on rows it has learnt."""
    return numbers % np.uint64(5) == 0


class IdSet:
    """ID numbers in ascending order, in a file that has no name.

    Attributes:
        counts, test_counts: For each bucket.
    """

    def __init__(self, folder: Path, chunks: Iterable[np.ndarray] = ()) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  It lives as long as this object.
        self._hash, self._last = hashlib.sha256(), -1
        self.counts, self.test_counts = np.zeros(BUCKETS, np.int64), np.zeros(BUCKETS, np.int64)
        for numbers in chunks:
            self.extend(numbers)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def follows(self, numbers: np.ndarray) -> bool:
        """Whether `numbers` go on in strictly ascending order."""
        return not len(numbers) or (int(numbers[0]) > self._last and bool((numbers[1:] > numbers[:-1]).all()))

    def extend(self, numbers: np.ndarray) -> None:
        data = numbers.astype(NUMBER, copy=False).tobytes()
        self._file.write(data)
        self._file.flush()
        self._hash.update(data)
        self._last = int(numbers[-1]) if len(numbers) else self._last
        buckets = buckets_of(numbers)
        self.counts += np.bincount(buckets, minlength=BUCKETS)
        self.test_counts += np.bincount(buckets[is_test(numbers)], minlength=BUCKETS)

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._file.fileno(), 8 * (stop - start), 8 * start), NUMBER)

    def chunks(self) -> Iterator[np.ndarray]:
        return (self.read(start, start + CHUNK_IDS) for start in range(0, len(self), CHUNK_IDS))
