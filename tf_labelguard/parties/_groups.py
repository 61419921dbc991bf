"""The partner's group tokens, for pooled labels: keyed hashes of the columns that it names itself.

They are sent once, before the first step, in the order of the examples. A test row's tokens are zeros. Only
the guard gets them, and never the head.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard.parties import _protocol
from tf_labelguard.parties._ids import CHUNK_IDS, IdSet, is_test
from tf_labelguard.parties._runs import GROUPS
from tf_labelguard.parties._spool import Spool
from tf_labelguard.parties._store import Store
from tf_labelguard.pooling import keyed_tokens

MOST_GROUPS = 256
_KEY = "groups.key"
_KEY_CURE = "Restore it from a backup. With another key, the active party would pay for the same rows again."
_TOKEN = np.dtype("<i8")
_READ_CHUNKS = 16


def group_key(state: Path, *, may_create: bool) -> bytes:
    """The passive party's secret. It is the same every day, so that each day's counts add up."""
    store = Store(state, "", _KEY_CURE)
    if may_create and not store.has(_KEY):
        store.write(_KEY, [secrets.token_bytes(32)])
    return store.read(_KEY)


def tokens_of(spool: Spool, numbers: np.ndarray, names: Sequence[str], key: bytes) -> np.ndarray:
    rows = spool.features(numbers)
    columns = [keyed_tokens(key, name, rows.column(name).to_numpy(zero_copy_only=False)) for name in names]
    return (np.stack(columns, axis=1) * ~is_test(numbers)[:, None]).astype(_TOKEN)


def token_chunks(spool: Spool, examples: IdSet, names: Sequence[str], key: bytes) -> Iterator[bytes]:
    rows = CHUNK_IDS // len(names)
    for start in range(0, len(examples), _READ_CHUNKS * rows):
        tokens = tokens_of(spool, examples.read(start, start + _READ_CHUNKS * rows), names, key)
        yield from (tokens[at : at + rows].tobytes() for at in range(0, len(tokens), rows))


class ReceivedTokens:
    """The active party's copy. Once it is whole it is stored, and the partner cannot change it."""

    def __init__(self, store: Store, rows: int, columns: int, *, must_exist: bool) -> None:
        self._store, self._row_bytes = store, _TOKEN.itemsize * columns
        self._chunk_bytes, self._all_bytes = CHUNK_IDS // columns * self._row_bytes, rows * self._row_bytes
        self._file = tempfile.TemporaryFile(dir=store.folder)  # noqa: SIM115  It lives as long as this object.
        if must_exist or store.has(GROUPS):
            self._file.writelines(store.stream(GROUPS))
            self._file.flush()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @property
    def is_whole(self) -> bool:
        return self._file.tell() == self._all_bytes

    def add(self, request: Any) -> None:
        start, held = request.index * self._chunk_bytes, self._file.tell()
        if start < held:  # A repeat.
            return
        if start > held:
            raise _protocol.MatchingLost("Earlier tokens are missing. Send them all again.")
        if self.is_whole or len(request.offer) != min(self._chunk_bytes, self._all_bytes - held):
            raise _protocol.Malformed("Each example must have one token for each group.")
        self._file.write(request.offer)
        self._file.flush()
        if self.is_whole:
            starts = range(0, self._all_bytes, self._chunk_bytes)
            self._store.write(GROUPS, (os.pread(self._file.fileno(), self._chunk_bytes, at) for at in starts))

    def read(self, start: int, stop: int) -> np.ndarray:
        data = os.pread(self._file.fileno(), (stop - start) * self._row_bytes, start * self._row_bytes)
        return np.frombuffer(data, _TOKEN).reshape(-1, self._row_bytes // _TOKEN.itemsize)
