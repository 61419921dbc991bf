"""Each example's first report, so that a label which changes later cannot show.

An entry is an int64: the top bits of the ID's secret pseudonym, and below them its report. It holds no true
label. On disk a header is followed by the entries, in the order in which they came.
"""

import contextlib
import fcntl
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from tf_labelguard import _core
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import write_bytes

MOST_LOAD = 0.7
_MAGIC, _FORMAT = b"LGREPORT", 1
# After the format come the CRC-32 and the count of the entries that are known to be on disk.
_HEADER = struct.Struct("<8sIIQ")
_CHUNK = 2**20


class Mirror(Protocol):
    """A copy of the table inside a compiled step, which cannot call the host."""

    def take_new(self) -> np.ndarray: ...

    def add(self, entries: np.ndarray) -> None: ...


class ReportLedger:
    """Threads and processes may share one. Without a path it is in memory only."""

    def __init__(self, path: Path | None, report_bits: int) -> None:
        self.report_bits, self._path = report_bits, path
        self.mirrors: list[Mirror] = []
        self._thread_lock = threading.RLock()
        self.count = self._written = self._synced = self._checksum = 0
        self._forget()
        self._file: int | None = None
        if path is not None:
            try:
                self._file = os.open(path, os.O_RDWR)
            except FileNotFoundError:
                raise self._damaged() from None
            weakref.finalize(self, os.close, self._file).atexit = False  # Compiled steps write at exit.
        self.exchange()

    @staticmethod
    def create(path: Path) -> None:
        write_bytes(path, _HEADER.pack(_MAGIC, _FORMAT, 0, 0), durable=True)

    def first_reports(self, entries: np.ndarray) -> np.ndarray:
        """For each row, the first entry that its ID ever had. New ones are written before this returns."""
        entries = np.array(entries, np.int64)
        with self._up_to_date():
            self._record(entries)
        return entries

    def exchange(self) -> None:
        """Records what compiled steps have reported, and tells them what others have."""
        with self._up_to_date():
            pass

    def sync(self) -> None:
        """Makes the entries survive a power cut. They survive the death of the process without this."""
        with self._up_to_date():
            if self._file is not None and self._synced < self._written:
                os.fsync(self._file)
                os.pwrite(self._file, _HEADER.pack(_MAGIC, _FORMAT, self._checksum, self._written), 0)
                self._synced = self._written

    def table_of(self, slots: int) -> np.ndarray:
        """A copy of the table with this many slots, a power of two."""
        table = np.zeros(slots, np.int64)
        for start in range(0, len(self._table), _CHUNK):
            part = self._table[start : start + _CHUNK]
            _core.keep_first_reports(table, part[part != 0], self.report_bits)
        return table

    @contextlib.contextmanager
    def _up_to_date(self) -> Iterator[None]:
        with self._thread_lock:
            if self._file is not None:
                fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                self._read_new()
                for mirror in self.mirrors:
                    if len(entries := mirror.take_new()):
                        self._record(entries, source=mirror)
                yield
            except BaseException:
                if self._file is not None:
                    self._forget()  # The table may hold what the file does not, so it is read again.
                raise
            finally:
                if self._file is not None:
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    def _forget(self) -> None:
        self._table = np.zeros(1024, np.int64)
        self.count = self._written = self._synced = self._checksum = 0
        self._verified = False

    def _make_room(self, more: int) -> None:
        if (slots := slots_for(self.count + more)) <= len(self._table):
            return
        if self._file is None:  # No file could make up for a move that was interrupted.
            self._table = self.table_of(slots)
            return
        # The old table is freed as the new one fills, so that the two are never in memory together.
        old, self._table = self._table, np.zeros(slots, np.int64)
        for start in reversed(range(0, len(old), _CHUNK)):
            _core.keep_first_reports(self._table, old[start:][old[start:] != 0], self.report_bits)
            old.resize(start, refcheck=False)

    def _insert(self, entries: np.ndarray, source: Mirror | None = None) -> np.ndarray:
        """Returns the new entries, and replaces the others in `entries` by their first."""
        self._make_room(len(entries))
        new = entries[_core.keep_first_reports(self._table, entries, self.report_bits)]
        self.count += len(new)
        for mirror in self.mirrors:
            if mirror is not source and len(new):
                mirror.add(new)
        return new

    def _record(self, entries: np.ndarray, source: Mirror | None = None) -> None:
        new = self._insert(entries, source)
        if self._file is None or not len(new):
            return
        data, offset = memoryview(new.astype("<i8").tobytes()), _HEADER.size + 8 * self._written
        checksum = zlib.crc32(data, self._checksum)
        try:
            while data:
                done = os.pwrite(self._file, data, offset)
                data, offset = data[done:], offset + done
        except OSError as error:
            raise InputError(
                f"Cannot write {self._path}: {error.strerror}. No gradient was sent. Free some space or "
                "mend the disk, and go on with the same key."
            ) from None
        self._written, self._checksum = self._written + len(new), checksum

    def _read_new(self) -> None:
        if self._file is None:
            return
        stored = (os.fstat(self._file).st_size - _HEADER.size) // 8
        if stored < self._written:
            raise self._damaged()
        if not self._verified:
            magic, version, checksum, count = _HEADER.unpack(os.pread(self._file, _HEADER.size, 0))
            if magic == _MAGIC and version > _FORMAT:
                raise InputError(f"{self._path} is from a newer tf_labelguard. Upgrade the package.")
            if (magic, version) != (_MAGIC, _FORMAT) or count > stored:
                raise self._damaged()
            self._make_room(stored)
            self._read_up_to(self._file, count)
            if self._checksum != checksum:
                raise self._damaged()
            self._verified, self._synced = True, count
        self._read_up_to(self._file, stored)

    def _read_up_to(self, file: int, count: int) -> None:
        while self._written < count:
            data = os.pread(file, 8 * min(count - self._written, _CHUNK), _HEADER.size + 8 * self._written)
            self._insert(np.frombuffer(data, "<i8").astype(np.int64))
            self._written, self._checksum = self._written + len(data) // 8, zlib.crc32(data, self._checksum)

    def _damaged(self) -> InputError:
        return InputError(
            f"{self._path} is missing or damaged, so a changed label could show. Restore its folder from a "
            "backup, which spends nothing; or raise revision=, which spends epsilon again."
        )


def slots_for(count: int) -> int:
    return 1 << int(count / MOST_LOAD).bit_length()
