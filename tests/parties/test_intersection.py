import hashlib

import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties import _intersection
from tf_labelguard.parties._intersection import Intersection


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_intersection, "CHUNK", 16)


def ids(numbers):
    return [f"click-{number:06}".encode() for number in numbers]


def side(own, peer_count):
    return Intersection(len(own), lambda positions: [own[position] for position in positions], peer_count)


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
    [(range(50), range(90, 20, -2)), (range(32), range(32)), (range(9), range(9, 40)), ([], range(3))],
)
def test_both_sides_learn_the_common_ids(first, second):
    sides, _ = match(ids(first), ids(second))
    for one, own, other in zip(sides, (first, second), (second, first), strict=True):
        assert one.common().tolist() == [position for position, number in enumerate(own) if number in other]


def recognised(wire, known):
    """The IDs that show on the wire as they are, or as something that anyone can compute from them."""
    hashes = [hashlib.md5, hashlib.sha1, hashlib.sha256, hashlib.sha512, hashlib.blake2b]

    def forms(identifier):
        point = _intersection._point(identifier)
        return [identifier, point, _intersection._tag(point), *(h(identifier).digest()[:8] for h in hashes)]

    return [identifier for identifier in known if any(form in wire for form in forms(identifier))]


def test_no_id_or_plain_hash_crosses_and_two_matchings_cannot_be_linked(monkeypatch):
    first, second = ids(range(40)), ids(range(20, 60))
    wires = [match(first, second)[1] for _ in range(2)]
    assert not recognised(wires[0], first + second)
    assert not any(wires[0][start : start + 16] in wires[1] for start in range(0, len(wires[0]), 16))
    monkeypatch.setattr(_intersection.bindings, "crypto_scalarmult", lambda secret, point: point)
    assert recognised(match(first, second)[1], first) == first


def test_the_places_of_the_common_ids_say_nothing_of_the_others():
    one, other = side(ids(range(64)), 32), side(ids(range(32)), 64)
    mine = b"".join(one.answer(chunk, other.offer(chunk)) for chunk in range(other.chunks))
    theirs = b"".join(other.answer(chunk, one.offer(chunk)) for chunk in range(one.chunks))
    places = [place for place in range(64) if theirs[16 * place :][:16] in mine]
    assert len(places) == 32 and places != list(range(32))


def test_no_more_ids_can_be_tested_than_were_declared():
    one = side(ids(range(5)), 1)
    one.answer(0, side(ids([1]), 5).offer(0))
    second_guess = side(ids([2]), 5).offer(0)
    for chunk, offer, message in ((0, second_guess, "two ways"), (1, second_guess, "no chunk 1")):
        with pytest.raises(InputError, match=message):
            one.answer(chunk, offer)


def test_bad_messages_are_refused():
    one = side(ids(range(2)), 1)
    for call, message in [
        (lambda: one.answer(0, b"x" * 64), "64 bytes, not 32"),
        (lambda: one.answer(0, bytes(32)), "no blinded ID"),
        (lambda: one.accept(0, b"x" * 16), "16 bytes, not 32"),
        (lambda: one.offer(-1), "no chunk -1"),
        (one.common, "before all IDs"),
        (lambda: side([], 2**40), "at most"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
