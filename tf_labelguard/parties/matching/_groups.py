"""A partner's group tokens, for pooled labels: keyed hashes of the columns that it names itself.

They are sent once, before the first step, in the order of the examples. A test row's tokens are zeros. Only
the guard gets them, and never the head.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tf_labelguard._base._store import Store
from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._ids import CHUNK_IDS, IdSet, ScratchFile, is_test
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.wire._protocol import GreetAgain, Malformed, Message
from tf_labelguard.pooling import keyed_tokens

MOST_GROUPS = 256
_TOKEN = np.dtype("<i8")
_READ_CHUNKS = 16


def token_chunks(spool: Spool, examples: IdSet, names: Sequence[str], key: bytes) -> Iterator[bytes]:
    size = CHUNK_IDS // len(names)
    for numbers in examples.chunks(_READ_CHUNKS * size):
        rows = spool.features(numbers)
        columns = [keyed_tokens(key, name, np.asarray(rows.columns[name].array)) for name in names]
        tokens = (np.stack(columns, axis=1) * ~is_test(numbers)[:, None]).astype(_TOKEN)
        yield from (tokens[at : at + size].tobytes() for at in range(0, len(tokens), size))


class ReceivedTokens:
    """The active party's copy. Once it is whole it is stored, and the partner cannot change it."""

    def __init__(self, store: Store, seat: Seat, rows: int, *, must_exist: bool) -> None:
        self._store, self._name, self._groups = store, seat.own("groups"), [*map(seat.own, seat.groups)]
        self._row_bytes, self._file = _TOKEN.itemsize * len(seat.groups), ScratchFile(store.folder)
        self._chunk_bytes = CHUNK_IDS // len(seat.groups) * self._row_bytes
        self._all_bytes = rows * self._row_bytes
        for part in store.stream(self._name) if must_exist or store.has(self._name) else ():
            self._file.append(part)

    @property
    def is_whole(self) -> bool:
        return self._file.size == self._all_bytes

    def add(self, request: Message) -> None:
        start, held = request.index * self._chunk_bytes, self._file.size
        if start < held:  # A repeat.
            return
        if start > held:
            raise GreetAgain("Earlier tokens are missing. Send them all again.")
        if self.is_whole or len(request.offer) != min(self._chunk_bytes, self._all_bytes - held):
            raise Malformed("Each example must have one token for each group.")
        self._file.append(request.offer)
        if self.is_whole:
            starts = range(0, self._all_bytes, self._chunk_bytes)
            self._store.write(self._name, (self._file.read(at, at + self._chunk_bytes) for at in starts))

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """The tokens of a span of the examples, by group."""
        tokens = np.frombuffer(self._file.read(start * self._row_bytes, stop * self._row_bytes), _TOKEN)
        return dict(zip(self._groups, tokens.reshape(stop - start, -1).T, strict=True))
