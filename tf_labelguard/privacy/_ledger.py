"""A table on disk that only grows, and whose searches and memory do not grow with it.

New entries go to a journal, which is also held in memory. A full journal is merged into sorted files.
"""

import contextlib
import os
import secrets
import struct
import weakref
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_labelguard import _account_core
from tf_labelguard._base._files import sync_folder, write_stream, writing
from tf_labelguard._base._store import Store

JOURNAL_ENTRIES = 2**20
_SHARDS = 16
_ENTRY_BYTES = 16
_HEADER = struct.Struct("<QQ")  # The count and the CRC-32 of the entries that are known to be on disk.


class SortedFile(NamedTuple):
    shard: int
    entries: int
    tag: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.tag:x}.sorted"


class Layout(NamedTuple):
    """The files of a ledger. Those of one shard are listed from the largest to the smallest."""

    journal: str
    files: list[SortedFile]


def new_journal(store: Store) -> str:
    name = f"{secrets.token_hex(8)}.journal"
    write_stream(store.folder / name, [_HEADER.pack(0, 0)], durable=True)
    return name


class Ledger:
    """Maps pseudorandom 63-bit names to values that are not 0. The caller holds the folder's lock."""

    def __init__(self, store: Store, layout: Layout) -> None:
        self._store, self.layout = store, layout
        self._shards: list[list[tuple[int, int, int]]] = [[] for _ in range(_SHARDS)]
        for file in layout.files:
            descriptor = self._open(file.name, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            if os.fstat(descriptor).st_size != file.size:
                raise store.damage(file.name, "damaged: its size has changed")
            self._shards[file.shard].append((descriptor, file.entries, file.tag))
        self._table = np.zeros((1024, 2), np.uint64)
        self._merged = sum(file.entries for file in layout.files)
        self._journalled = self._checksum = 0
        with self._journal() as journal:
            self._synced, checksum = _HEADER.unpack(os.pread(journal, _HEADER.size, 0).ljust(_HEADER.size))
            self._read_up_to(journal, self._synced)
        if self._checksum != checksum:
            raise store.damage(layout.journal, "damaged: its checksum does not match")

    def __len__(self) -> int:
        return self._merged + self._journalled

    @property
    def is_full(self) -> bool:
        return self._journalled >= JOURNAL_ENTRIES

    def catch_up(self) -> None:
        """Reads what other processes have added."""
        with self._journal() as journal:
            self._read_up_to(journal, self._stored_entries(journal))

    def find(self, names: np.ndarray) -> np.ndarray:
        """Each name's value, or 0."""
        with self._naming_damage():
            return _account_core.find(self._table, self._shards, names)

    def add(self, names: np.ndarray, values: np.ndarray) -> None:
        """Once this returns, the entries survive the death of the process."""
        data = np.stack([names, values], axis=1).tobytes()
        with self._journal() as journal:
            offset, left = _HEADER.size + _ENTRY_BYTES * self._journalled, memoryview(data)
            while left:
                done = os.pwrite(journal, left, offset)
                offset, left = offset + done, left[done:]
        self._take(data)

    def sync(self) -> None:
        """Makes the entries survive a power cut too."""
        if self._synced < self._journalled:
            with self._journal() as journal:
                os.fsync(journal)
                os.pwrite(journal, _HEADER.pack(self._journalled, self._checksum), 0)
            self._synced = self._journalled

    def journal_entries(self) -> np.ndarray:
        return self._table[self._table[:, 1] != 0]

    def merged(self) -> Layout:
        """Writes the journal into sorted files, and returns a layout with those and an empty journal."""
        entries, files = self.journal_entries(), []
        entries = entries[np.argsort(entries[:, 0])]
        shards = entries[:, 0] % np.uint64(_SHARDS)
        for shard in range(_SHARDS):
            files += self._merged_shard(shard, entries[shards == shard])
        return Layout(new_journal(self._store), files)

    def remove_other_files(self) -> None:
        """Those that a merge has replaced, or that a killed one left."""
        listed = {self.layout.journal, *(file.name for file in self.layout.files)}
        for path in self._store.folder.iterdir():
            if path.suffix in (".sorted", ".journal") and path.name not in listed:
                path.unlink()

    def _merged_shard(self, shard: int, entries: np.ndarray) -> list[SortedFile]:
        # Each file is several times the next, so there are few. The factor differs between shards, so that
        # their large merges fall on different days.
        factor, count = 8 + shard / 2, len(entries)
        kept = [file for file in self.layout.files if file.shard == shard]
        while kept and kept[-1].entries < factor * count:
            count += kept.pop().entries
        if not count:
            return kept
        file = SortedFile(shard, count, secrets.randbits(63), 0)
        with self._naming_damage(), (self._store.folder / file.name).open("xb") as out:
            _account_core.merge(self._shards[shard][len(kept) :], entries, (out.fileno(), count, file.tag))
            os.fsync(out.fileno())
            size = os.fstat(out.fileno()).st_size
        sync_folder(self._store.folder)
        return [*kept, file._replace(size=size)]

    def _stored_entries(self, journal: int) -> int:
        return (os.fstat(journal).st_size - _HEADER.size) // _ENTRY_BYTES

    def _read_up_to(self, journal: int, count: int) -> None:
        if not self._journalled <= count <= self._stored_entries(journal):
            raise self._store.damage(self.layout.journal, "shorter than it was")
        if count > self._journalled:
            start = _ENTRY_BYTES * self._journalled
            self._take(os.pread(journal, _ENTRY_BYTES * count - start, _HEADER.size + start))

    def _take(self, data: bytes) -> None:
        entries = np.frombuffer(data, np.uint64).reshape(-1, 2)
        count = self._journalled + len(entries)
        if count > 0.7 * len(self._table):
            known, self._table = self.journal_entries(), np.zeros((2 << count.bit_length(), 2), np.uint64)
            _account_core.insert(self._table, known)
        _account_core.insert(self._table, entries)
        self._journalled, self._checksum = count, zlib.crc32(data, self._checksum)

    def _open(self, name: str, mode: int) -> int:
        try:
            return os.open(self._store.folder / name, mode)
        except FileNotFoundError:
            raise self._store.damage(name, "missing") from None

    @contextlib.contextmanager
    def _journal(self) -> Iterator[int]:
        """Opened anew each time, so that a file that was deleted or replaced is noticed."""
        with self._naming_damage():
            descriptor = self._open(self.layout.journal, os.O_RDWR)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            with writing(self._store.folder):
                yield
        except _account_core.DamagedFile:
            raise self._store.damage("*.sorted", "damaged: a checksum does not match") from None
