"""Sets of ID numbers. The numbers order the rows, pick those that are held out, and key the label draws."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tf_labelguard._base._files import writing
from tf_labelguard._base._ids import ID_NUMBER

BUCKETS = 256
CHUNK_IDS = 2**15


def buckets_of(numbers: np.ndarray) -> np.ndarray:
    return (numbers >> np.uint64(56)).astype(int)


def is_test(numbers: np.ndarray) -> np.ndarray:
    """A fifth of all IDs, the same every day, so that a warm start is not tested on rows it has learnt."""
    return numbers % np.uint64(5) == 0


def is_validation(numbers: np.ndarray) -> np.ndarray:
    """A tenth of all IDs, held out only by a run that may stop early."""
    return numbers % np.uint64(10) == 1


class ScratchFile:
    """Bytes in a file that has no name, and that goes with this object."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.size = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def append(self, data: bytes | memoryview) -> None:
        with writing(self._folder), open(self._file.fileno(), "ab", closefd=False) as file:
            self.size += file.write(data)

    def read(self, start: int, stop: int) -> bytes:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(start)
            return file.read(stop - start)


class IdSet:
    """ID numbers in ascending order, on disk."""

    def __init__(self, folder: Path, chunks: Iterable[np.ndarray] = ()) -> None:
        self._file, self._hash, self._counts = ScratchFile(folder), hashlib.sha256(), np.zeros(BUCKETS, int)
        for numbers in chunks:
            self.extend(numbers)

    def __len__(self) -> int:
        return self._file.size // ID_NUMBER.itemsize

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def extend(self, numbers: np.ndarray) -> None:
        data = numbers.astype(ID_NUMBER, copy=False).tobytes()
        self._file.append(data)
        self._hash.update(data)
        self._counts += np.bincount(buckets_of(numbers), minlength=BUCKETS)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = len(self) if stop is None else stop
        return np.frombuffer(self._file.read(8 * start, 8 * stop), ID_NUMBER)

    def chunks(self, size: int = CHUNK_IDS) -> Iterator[np.ndarray]:
        return (self.read(start, start + size) for start in range(0, len(self), size))

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        """Which of these numbers are here. They ascend, so only the buckets that they span are read."""
        first, last = buckets_of(numbers[[0, -1]])
        return np.isin(numbers, self.read(self._counts[:first].sum(), self._counts[: last + 1].sum()))
