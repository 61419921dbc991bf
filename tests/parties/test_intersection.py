import hashlib
import secrets

import numpy as np
import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching import _intersection
from tf_labelguard.parties.matching._intersection import Intersection


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_intersection, "CHUNK", 16)


def ids(numbers):
    return np.array(numbers, "<u8") + np.uint64(0x1234567890ABCDEF)


def side(own, peer_count):
    return Intersection(own, peer_count, secrets.token_bytes(32))


def match(first, second):
    """Returns both sides, and all the bytes that crossed."""
    sides, wire = (side(first, len(second)), side(second, len(first))), b""
    for one, other in (sides, sides[::-1]):
        for chunk in [*reversed(range(one.chunks)), *range(one.chunks)[:1]]:  # Out of order, with a retry.
            offer = one.offer(chunk)
            answer = other.answer(chunk, offer)
            one.accept(chunk, answer)
            wire += offer + answer
    return sides, wire


@pytest.mark.parametrize(
    ("first", "second"),
    [(range(50), range(90, 20, -2)), (range(32), range(32)), (range(9), range(9, 40)), ([1], range(3))],
)
def test_both_sides_learn_the_common_ids(first, second):
    sides, _ = match(ids(first), ids(second))
    for one, own, other in zip(sides, (first, second), (second, first), strict=True):
        assert one.common().tolist() == ids([number for number in own if number in other]).tolist()


def recognised(wire, known):
    """The IDs that show on the wire as they are, or as something that anyone can compute from them."""
    hashes = [hashlib.md5, hashlib.sha1, hashlib.sha256, hashlib.sha512, hashlib.blake2b]

    def forms(identifier):
        point = _intersection._point(identifier)
        return [identifier, point, _intersection._tag(point), *(h(identifier).digest()[:8] for h in hashes)]

    return [number for number in known if any(form in wire for form in forms(number.tobytes()))]


def test_no_id_or_plain_hash_crosses_and_two_matchings_cannot_be_linked(monkeypatch):
    first, second = ids(range(40)), ids(range(20, 60))
    wires = [match(first, second)[1] for _ in range(2)]
    assert not recognised(wires[0], [*first, *second])
    assert not any(wires[0][start : start + 16] in wires[1] for start in range(0, len(wires[0]), 16))
    monkeypatch.setattr(_intersection.bindings, "crypto_scalarmult", lambda secret, point: point)
    assert recognised(match(first, second)[1], first) == list(first)


def test_the_places_of_the_common_ids_say_nothing_of_the_others():
    one, other = side(ids(range(64)), 32), side(ids(range(32)), 64)
    mine = b"".join(one.answer(chunk, other.offer(chunk)) for chunk in range(other.chunks))
    theirs = b"".join(other.answer(chunk, one.offer(chunk)) for chunk in range(one.chunks))
    places = [place for place in range(64) if theirs[16 * place :][:16] in mine]
    assert len(places) == 32 and places != list(range(32))


def test_no_more_ids_can_be_tested_than_were_declared():
    one = side(ids(range(5)), 1)
    first, second_guess = one.answer(0, side(ids([1]), 5).offer(0)), side(ids([2]), 5).offer(0)
    assert one.answer(0, second_guess) == first
    with pytest.raises(InputError, match="no chunk 1"):
        one.answer(1, second_guess)


def test_bad_messages_are_refused():
    one = side(ids(range(2)), 1)
    for call, message in [
        (lambda: one.answer(0, b"x" * 64), "64 bytes, not 32"),
        (lambda: one.answer(0, bytes(32)), "no blinded ID"),
        (lambda: one.accept(0, b"x" * 16), "16 bytes, not 32"),
        (lambda: one.accept(-1, b""), "no chunk -1"),
        (one.common, "before all IDs"),
        (lambda: side(ids([1]), 2**40), "IDs a side"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
