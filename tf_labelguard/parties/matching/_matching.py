"""How the active party finds a run's examples with its partners."""

import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tf_labelguard._base._ids import ID_NUMBER
from tf_labelguard._base._store import Store
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.rows._ids import CHUNK_IDS, IdSet
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Disagreement, GreetAgain, Malformed, Message, Refusal

MOST_CHUNK_BYTES = 8 * CHUNK_IDS
NOT_MATCHING = "The active party is not matching for this run. Greet it again."
OFFERS_CURE = "Restore it from a backup. If you delete it, the partner may match once more, with other IDs."
_MOST_PARTNER_ROWS = 2 * 10**9
_OFFERS = "matching.json"


class Matching:
    """Matches with each partner for the run that is to begin. `place` tells one partner from another.

    In an intersection a partner is held to the first list that it offered, also across restarts. One that
    could match again with other lists would learn all our IDs.

    Attributes:
        run: The ID of the run that `sequence` and `tag` name. The offers for any other are forgotten.
    """

    def __init__(self, match: str, ids: IdSet, store: Store, sequence: int, tag: str) -> None:
        self._intersects, self._ids, self._store = match == "intersect", ids, store
        self._first = store.document(_OFFERS) if self._intersects and store.has(_OFFERS) else {}
        if self._first.get("purpose") != (purpose := f"{sequence}-{tag}"):
            self._first = {"purpose": purpose, "run": secrets.token_hex(8), "offers": {}}
        self.run: str = self._first["run"]
        self._plan = _protocol.Plan(
            protocol=_protocol.VERSION, run=self.run, sequence=sequence, matching=True
        )
        self._plan.rows = len(ids) if self._intersects else 0
        self._begun: dict[int, Intersection | _PartnersRows] = {}

    def begin(self, place: int, rows: int) -> Message:
        """The plan that tells a partner with so many IDs to call `Match`."""
        if not self._intersects:
            self._begun[place] = _PartnersRows(rows, self._store.folder)
            return self._plan
        if place not in self._begun:
            self._begun[place] = Intersection(self._ids.read(), rows, secrets.token_bytes(32))
        self._require_first(f"{place} rows", b"%d" % rows)
        return self._plan

    def exchange(self, place: int | None, chunk: Message) -> Message:
        reply = self._with(place, chunk.run).exchange(chunk)
        if self._intersects and chunk.offer:
            self._require_first(f"{place} chunk {chunk.index}", chunk.offer)
        return reply

    def end(self, place: int, greeting: Message) -> IdSet:
        """The partner's matches, which its greeting must confirm."""
        begun, folder = self._with(place, greeting.matched_run), self._store.folder
        matches = IdSet(folder, [begun.common()]) if isinstance(begun, Intersection) else begun.ids()
        if matches.digest != greeting.ids_digest:  # It ends the wait, or a partner could test guesses so.
            raise Disagreement("The parties matched different IDs. Start all sides again.")
        return matches

    def close(self) -> None:
        """Once the run has begun, nobody matches for it again."""
        self._begun.clear()

    def _with(self, place: int | None, run: str) -> "Intersection | _PartnersRows":
        if place not in self._begun or run != self.run:
            raise GreetAgain(NOT_MATCHING)
        return self._begun[place]

    def _require_first(self, name: str, offer: bytes) -> None:
        digest, offers = hashlib.sha256(offer).hexdigest()[:32], self._first["offers"]
        if name not in offers:
            offers[name] = digest
            self._store.save_document(_OFFERS, self._first)
        if offers[name] != digest:
            raise Disagreement(
                "The partner began matching for this run with another list of IDs, and a run has one "
                "matching. If its rows have rightly changed, give the active party a new `run_name`."
            )


class _PartnersRows:
    """Receives a partner's IDs. It is not given the conversion log, so no reply can depend on that."""

    def __init__(self, rows: int, folder: Path) -> None:
        if not 0 < rows <= _MOST_PARTNER_ROWS:
            raise Disagreement(f"`match=partner` takes 1 to {_MOST_PARTNER_ROWS:,} IDs. Split the rows.")
        self._rows, self._received, self._chunks = rows, IdSet(folder), 0

    def exchange(self, chunk: Message) -> Message:
        if chunk.index >= self._chunks:  # Otherwise it is a repeat.
            size = min(CHUNK_IDS, self._rows - len(self._received))
            if chunk.index > self._chunks or not size or len(chunk.offer) != 8 * size:
                raise Malformed(f"Chunk {self._chunks} is due, with {size} IDs.")
            numbers = np.frombuffer(chunk.offer, ID_NUMBER)
            with_last = np.concatenate([self._received.read(max(len(self._received) - 1, 0)), numbers])
            if (with_last[1:] <= with_last[:-1]).any():
                raise Malformed("The IDs must ascend, with none repeated.")
            self._received.extend(numbers)
            self._chunks += 1
        return _protocol.ChunkReply()

    def ids(self) -> IdSet:
        if len(self._received) != self._rows:
            raise Refusal(f"Only {len(self._received):,} of {self._rows:,} IDs have arrived.")
        return self._received


def common_to_all(matches: Mapping[str, IdSet], folder: Path) -> IdSet:
    """A run's examples, from each partner's matches."""
    examples, *others = matches.values()
    for other in others:
        if other is not examples:
            examples = IdSet(folder, (numbers[other.holds(numbers)] for numbers in examples.chunks()))
    return examples


def dropped_from(matches: IdSet, examples: IdSet) -> bytes:
    """The plan's bitmap of those of a partner's matches that another partner lacks."""
    bits = (np.packbits(~examples.holds(numbers), bitorder="little") for numbers in matches.chunks())
    return b"".join(part.tobytes() for part in bits)


def without_dropped(matches: IdSet, dropped: bytes, folder: Path) -> IdSet:
    """The examples, from a partner's own matches and that bitmap."""
    if not dropped:
        return matches
    bits = np.unpackbits(np.frombuffer(dropped, np.uint8), count=len(matches), bitorder="little")
    return IdSet(folder, [matches.read()[bits == 0]])
