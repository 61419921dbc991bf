"""Private set intersection by Diffie-Hellman, on libsodium's Curve25519.

Each side hashes its IDs to points, multiplies them by its secret, and offers them in a secret order. The
other side multiplies them by its own secret and answers with a hash of each product. The multiplications
commute, so an ID that both hold has the same hash in both directions, and under the decisional
Diffie-Hellman assumption every other looks random. Each side learns the common IDs and the other's count.

A side that lists IDs which it does not hold learns whether the other holds them, for as many IDs as the
count that it declared.
"""

import contextlib
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from nacl import bindings, exceptions

from tf_labelguard.parties.rows._schedule import shuffled
from tf_labelguard.parties.wire._protocol import ChunkReply, Disagreement, Malformed, Message, Refusal

CHUNK = 4096
MOST_IDS = 10**8
_POINT_BYTES = 32
_TAG_BYTES = 16


class Intersection:
    """One side of one matching. Each call may be repeated, and chunks may come in any order.

    Args:
        numbers: This side's ID numbers, which are distinct.
        peer_count: The number of the other side's IDs.
        secret: 32 bytes. The same secret and numbers give the same offers.
    """

    def __init__(self, numbers: np.ndarray, peer_count: int, secret: bytes) -> None:
        if not 0 < min(len(numbers), peer_count) <= max(len(numbers), peer_count) <= MOST_IDS:
            raise Disagreement(
                f"`match=intersect` takes 1 to {MOST_IDS:,} IDs a side, and the sides have {len(numbers):,} "
                f"and {peer_count:,}. Split the rows."
            )
        self._numbers, self._peer_count, self._secret = numbers, peer_count, secret
        self.chunks, self.peer_chunks = -(-len(numbers) // CHUNK), -(-peer_count // CHUNK)
        # In sorted order, the places of the common IDs would show how many others lie between them.
        self._order = shuffled(len(numbers), secret, "order").astype(np.uint32)
        self._own_tags: dict[int, bytes] = {}
        self._peer_tags: dict[int, bytes] = {}

    def offer(self, chunk: int) -> bytes:
        """This side's blinded IDs, for the other side's `answer`. Past the last chunk there are none."""
        numbers = self._numbers[self._order[chunk * CHUNK : (chunk + 1) * CHUNK]]
        return b"".join(bindings.crypto_scalarmult(self._secret, _point(each.tobytes())) for each in numbers)

    def answer(self, chunk: int, offer: bytes) -> bytes:
        """The reply to the other side's `offer`, for its `accept`. A chunk's first offer stands."""
        _require_whole(chunk, self._peer_count, offer, _POINT_BYTES)
        if chunk not in self._peer_tags:
            points = (offer[start : start + _POINT_BYTES] for start in range(0, len(offer), _POINT_BYTES))
            try:
                products = [bindings.crypto_scalarmult(self._secret, point) for point in points]
            except exceptions.RuntimeError:
                raise Malformed(
                    "The other party offered a point that is no blinded ID. Use one release on both sides."
                ) from None
            self._peer_tags[chunk] = b"".join(map(_tag, products))
        return self._peer_tags[chunk]

    def accept(self, chunk: int, answer: bytes) -> None:
        """Takes the other side's `answer` to this side's offer."""
        _require_whole(chunk, len(self._numbers), answer, _TAG_BYTES)
        self._own_tags[chunk] = answer

    def exchange(self, chunk: Message) -> Message:
        """The active party's end of a call of `Match`."""
        if chunk.answer:
            self.accept(chunk.answer_index, chunk.answer)
        answer = self.answer(chunk.index, chunk.offer) if chunk.offer else b""
        return ChunkReply(answer=answer, offer=self.offer(chunk.index))

    def call_through(self, match: Callable[..., Message]) -> np.ndarray:
        """The partner's end of all calls, which returns `common`. `match` sends a `Chunk` of its keywords.

        While the active party works on chunk i, this side answers its chunk i - 1 and blinds its own i + 1.
        """
        offer, answer, peer_offer = self.offer(0), b"", b""
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(1)
            stack.callback(pool.shutdown, wait=False)  # On Ctrl-C, closing the connection ends the last call.
            for index in range(max(self.chunks, self.peer_chunks + 2)):
                call = pool.submit(
                    match, index=index, offer=offer, answer_index=max(index - 2, 0), answer=answer
                )
                answer = self.answer(index - 1, peer_offer) if 0 < index <= self.peer_chunks else b""
                offer = self.offer(index + 1)
                peer_offer = call.result().offer
                if index < self.chunks:
                    self.accept(index, call.result().answer)
        return self.common()

    def common(self) -> np.ndarray:
        """This side's numbers that the other side holds too, in ascending order."""
        if (len(self._own_tags), len(self._peer_tags)) != (self.chunks, self.peer_chunks):
            raise Refusal("The matching ended before all IDs were exchanged. Start both sides again.")
        own, theirs = _joined(self._own_tags), np.sort(_joined(self._peer_tags))
        nearest = np.searchsorted(theirs, own).clip(max=len(theirs) - 1)
        return self._numbers[np.sort(self._order[theirs[nearest] == own])]


def _point(identifier: bytes) -> bytes:
    """A point of the prime-order group. A bare hash would lie on the curve or its twist, and show which."""
    uniform = hashlib.blake2b(identifier, digest_size=32, person=b"labelguard id 1").digest()
    return bindings.crypto_sign_ed25519_pk_to_curve25519(bindings.crypto_core_ed25519_from_uniform(uniform))


def _tag(product: bytes) -> bytes:
    return hashlib.blake2b(product, digest_size=_TAG_BYTES, person=b"labelguard tag 1").digest()


def _joined(tags: dict[int, bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(tags[chunk] for chunk in sorted(tags)), f"S{_TAG_BYTES}")


def _require_whole(chunk: int, count: int, message: bytes, width: int) -> None:
    """Refuses a message that is not `width` bytes for each ID of this chunk of `count` IDs."""
    if not 0 <= chunk * CHUNK < count:
        raise Malformed(f"There is no chunk {chunk} of {count:,} IDs. Use one release on both sides.")
    if len(message) != (expected := min(CHUNK, count - chunk * CHUNK) * width):
        raise Malformed(
            f"A chunk of IDs has {len(message):,} bytes, not {expected:,}. Use one release on both sides."
        )
