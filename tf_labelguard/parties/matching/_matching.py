"""How the parties find their examples when their IDs differ: by intersection, or by the partner's rows."""

import contextlib
import functools
import hashlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import ID_NUMBER
from tf_labelguard._base._store import Store
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.rows._ids import CHUNK_IDS, IdSet
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Disagreement, Malformed, Message, Refusal

MOST_CHUNK_BYTES = 8 * CHUNK_IDS
_MOST_PARTNER_ROWS = 2 * 10**9
_OFFERS = "matching.json"


class Matched(NamedTuple):
    """A run's examples, and for each partner a bitmap of those of its matches that another partner lacks."""

    examples: IdSet
    dropped: dict[str, bytes]


class Matching(Protocol):
    """The active party's side with one partner."""

    rows: int  # As the partner stated them.

    def exchange(self, request: Message) -> Message: ...

    def matches(self) -> IdSet: ...


class FirstOffers:
    """Keeps each partner to the first list that it offered for a run, also across restarts.

    One that could match again with other lists would learn all our IDs.

    Args:
        purpose: Names the run that is to begin. The offers for any other are forgotten.
    """

    def __init__(self, store: Store, purpose: str) -> None:
        self._store = store
        self._document = store.document(_OFFERS) if store.has(_OFFERS) else {}
        if self._document.get("purpose") != purpose:
            self._document = {"purpose": purpose, "run": secrets.token_hex(8), "offers": {}}
        self.run: str = self._document["run"]

    def require_first(self, name: str, offer: bytes) -> None:
        digest, offers = hashlib.sha256(offer).hexdigest()[:32], self._document["offers"]
        if name not in offers:
            offers[name] = digest
            self._store.save_document(_OFFERS, self._document)
        if offers[name] != digest:
            raise Disagreement(
                "The partner began matching for this run with another list of IDs, and a run has one "
                "matching. If its rows have rightly changed, give the active party a new `run_name`."
            )


class ByIntersection:
    """`place` tells this partner's offers from the others'."""

    def __init__(self, ids: IdSet, rows: int, offers: FirstOffers, place: int, folder: Path) -> None:
        self.rows, self._offers, self._place, self._folder = rows, offers, place, folder
        try:
            self._side = Intersection(ids.read(0, len(ids)), rows, secrets.token_bytes(32))
        except InputError as error:
            raise Disagreement(str(error)) from None
        offers.require_first(f"{place} rows", b"%d" % rows)

    def exchange(self, request: Message) -> Message:
        side, reply = self._side, _protocol.ChunkReply()
        try:
            if request.answer:
                side.accept(request.answer_index, request.answer)
            if request.offer:
                reply.answer = side.answer(request.index, request.offer)
            if request.index < side.chunks:
                reply.offer = side.offer(request.index)
        except InputError as error:
            raise Malformed(str(error)) from None
        if request.offer:
            self._offers.require_first(f"{self._place} chunk {request.index}", request.offer)
        return reply

    def matches(self) -> IdSet:
        try:
            common = self._side.common()
        except InputError as error:
            raise Refusal(str(error)) from None
        return IdSet(self._folder, [common])


class ByPartnersRows:
    """It is not given the conversion log, so nothing that it says can depend on it."""

    def __init__(self, rows: int, folder: Path) -> None:
        if not 0 < rows <= _MOST_PARTNER_ROWS:
            raise Disagreement(f"`match=partner` takes 1 to {_MOST_PARTNER_ROWS:,} IDs. Split the rows.")
        self.rows, self._received, self._chunks = rows, IdSet(folder), 0

    def exchange(self, request: Message) -> Message:
        if request.index >= self._chunks:  # Otherwise it is a repeat.
            size = min(CHUNK_IDS, self.rows - len(self._received))
            if request.index > self._chunks or not size or len(request.offer) != 8 * size:
                raise Malformed(f"Chunk {self._chunks} is due, with {size} IDs.")
            if not self._received.follows(numbers := np.frombuffer(request.offer, ID_NUMBER)):
                raise Malformed("The IDs must ascend, with none repeated.")
            self._received.extend(numbers)
            self._chunks += 1
        return _protocol.ChunkReply()

    def matches(self) -> IdSet:
        if len(self._received) != self.rows:
            raise Refusal(f"Only {len(self._received):,} of {self.rows:,} IDs have arrived.")
        return self._received


def common_to_all(matches: dict[str, IdSet], folder: Path) -> Matched:
    first, *others = matches.values()
    if not others:
        return Matched(first, {})

    def in_all(numbers: np.ndarray) -> np.ndarray:
        return numbers[functools.reduce(np.logical_and, (other.holds(numbers) for other in others))]

    examples = IdSet(folder, map(in_all, first.chunks()))
    return Matched(
        examples,
        {
            partner: b"".join(
                np.packbits(~examples.holds(part), bitorder="little").tobytes() for part in own.chunks()
            )
            for partner, own in matches.items()
        },
    )


def without_dropped(matches: IdSet, dropped: bytes, folder: Path) -> IdSet:
    """The examples, from a partner's own matches and the plan's bitmap."""
    if not dropped:
        return matches
    bits = np.unpackbits(np.frombuffer(dropped, np.uint8), count=len(matches), bitorder="little")
    return IdSet(folder, [matches.read(0, len(matches))[bits == 0]])


def intersect_as_partner(side: Intersection, exchange: Callable[..., Message]) -> np.ndarray:
    """While the active party works on chunk i, this side answers its chunk i - 1 and blinds its own i + 1.

    `exchange` sends a `Chunk` with the fields that it is given.
    """

    def offer(index: int) -> bytes:
        return side.offer(index) if index < side.chunks else b""

    next_offer, answer, peer_offer = offer(0), b"", b""
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(1)
        stack.callback(pool.shutdown, wait=False)  # On Ctrl-C, closing the connection ends the last call.
        for index in range(max(side.chunks, side.peer_chunks + 2)):
            pending = pool.submit(
                exchange, index=index, offer=next_offer, answer_index=max(index - 2, 0), answer=answer
            )
            answer = side.answer(index - 1, peer_offer) if 0 < index <= side.peer_chunks else b""
            next_offer = offer(index + 1)
            reply = pending.result()
            if index < side.chunks:
                side.accept(index, reply.answer)
            peer_offer = reply.offer
    return side.common()
