"""How the parties find their examples when their IDs differ: by intersection, or by the partner's rows."""

import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._ids import CHUNK_IDS, NUMBER, IdSet
from tf_labelguard.parties._intersection import Intersection
from tf_labelguard.parties._runs import EXAMPLES
from tf_labelguard.parties._store import Store

MOST_MESSAGE_BYTES = 8 * CHUNK_IDS
_MOST_IDS = {"intersect": 10**8, "partner": 2 * 10**9}
Exchange = Callable[[Any], Any]


def save_examples(store: Store, examples: IdSet) -> None:
    store.write(EXAMPLES, (numbers.tobytes() for numbers in examples.chunks()))


def load_examples(store: Store, folder: Path) -> IdSet:
    for _ in store.stream(EXAMPLES):  # Checks the whole file before any of it is used.
        pass
    return IdSet(folder, (np.frombuffer(part, NUMBER) for part in store.stream(EXAMPLES)))


def _check_count(match: str, rows: int) -> None:
    if not 0 < rows <= _MOST_IDS[match]:
        raise _protocol.Disagreement(
            f"`match={match}` takes 1 to {_MOST_IDS[match]:,} IDs a side, and one has {rows:,}. Split the "
            "rows."
        )


class _IntersectionSide:
    """This side's half of an intersection, on ID numbers."""

    def __init__(self, ids: IdSet, peer_rows: int) -> None:
        for rows in (len(ids), peer_rows):
            _check_count("intersect", rows)
        self._numbers = ids.read(0, len(ids))
        self.blinded = Intersection(len(ids), self._read, peer_rows)

    def _read(self, positions: np.ndarray) -> list[bytes]:
        return [number.tobytes() for number in self._numbers[positions]]

    def common(self, folder: Path) -> IdSet:
        return IdSet(folder, [self._numbers[self.blinded.common()]])


class Matching(Protocol):
    """The active party's side. `run` names the run that it will begin."""

    run: str
    stated_rows: int

    def exchange(self, request: Any) -> Any: ...

    def examples(self) -> IdSet: ...


def begin_matching(match: str, ids: IdSet, partner_rows: int, folder: Path) -> Matching:
    if match == "intersect":
        return _ByIntersection(ids, partner_rows, folder)
    return _ByPartnersRows(partner_rows, folder)


class _ByIntersection:
    def __init__(self, ids: IdSet, partner_rows: int, folder: Path) -> None:
        self.run, self.stated_rows = secrets.token_hex(8), len(ids)
        self._side, self._folder = _IntersectionSide(ids, partner_rows), folder

    def exchange(self, request: Any) -> Any:
        blinded, reply = self._side.blinded, _protocol.MatchReply()
        try:
            if request.answer:
                blinded.accept(request.answer_index, request.answer)
            if request.offer:
                reply.answer = blinded.answer(request.index, request.offer)
            if request.index < blinded.chunks:
                reply.offer = blinded.offer(request.index)
        except ValueError as error:
            raise _protocol.Malformed(str(error)) from None
        return reply

    def examples(self) -> IdSet:
        try:
            return self._side.common(self._folder)
        except InputError as error:
            raise _protocol.Refusal(str(error)) from None


class _ByPartnersRows:
    """It is not given the conversion log, so nothing that it says can depend on it."""

    def __init__(self, partner_rows: int, folder: Path) -> None:
        _check_count("partner", partner_rows)
        self.run, self.stated_rows = secrets.token_hex(8), 0
        self._rows, self._received, self._chunks = partner_rows, IdSet(folder), 0

    def exchange(self, request: Any) -> Any:
        if request.index >= self._chunks:  # Otherwise it is a repeat.
            size = min(CHUNK_IDS, self._rows - len(self._received))
            if request.index > self._chunks or not size or len(request.offer) != 8 * size:
                raise _protocol.Malformed(f"Chunk {self._chunks} is due, with {size} IDs.")
            if not self._received.follows(numbers := np.frombuffer(request.offer, NUMBER)):
                raise _protocol.Malformed("The IDs must ascend, with none repeated.")
            self._received.extend(numbers)
            self._chunks += 1
        return _protocol.MatchReply()

    def examples(self) -> IdSet:
        if len(self._received) != self._rows:
            raise _protocol.Refusal(f"Only {len(self._received):,} of {self._rows:,} IDs have arrived.")
        return self._received


def match_as_passive(match: str, ids: IdSet, plan: Any, exchange: Exchange, folder: Path) -> IdSet:
    def request(**fields: Any) -> Any:
        return _protocol.MatchRequest(protocol=_protocol.VERSION, run=plan.run, **fields)

    if match == "partner":
        for index, numbers in enumerate(ids.chunks()):
            exchange(request(index=index, offer=numbers.tobytes()))
        return ids
    try:
        side = _IntersectionSide(ids, plan.rows)
    except _protocol.Disagreement as error:
        raise InputError(str(error)) from None
    _intersect(side.blinded, request, exchange)
    return side.common(folder)


def _intersect(blinded: Intersection, request: Callable[..., Any], exchange: Exchange) -> None:
    """While the active party works on chunk i, this side answers its chunk i - 1 and blinds its own i + 1."""

    def offer(index: int) -> bytes:
        return blinded.offer(index) if index < blinded.chunks else b""

    next_offer, answer, peer_offer = offer(0), b"", b""
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(1)
        stack.callback(pool.shutdown, wait=False)  # On Ctrl-C, closing the connection ends the last call.
        for index in range(max(blinded.chunks, blinded.peer_chunks + 2)):
            sent = request(index=index, offer=next_offer, answer_index=max(index - 2, 0), answer=answer)
            pending = pool.submit(exchange, sent)
            answer = blinded.answer(index - 1, peer_offer) if 0 < index <= blinded.peer_chunks else b""
            next_offer = offer(index + 1)
            reply = pending.result()
            if index < blinded.chunks:
                blinded.accept(index, reply.answer)
            peer_offer = reply.offer
