"""What names the rows of a batch, and the signs that IDs do not name examples. No label enters either."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import id_numbers

SAMPLED_INPUTS = 4
_BITS_AN_INPUT = 4
_SIGNATURE_SHIFT = SAMPLED_INPUTS * _BITS_AN_INPUT
_LARGEST_ROW_NUMBER = 1_000_000
_ENOUGH_SIGNS, _ENOUGH_ROWS = 30, 200
_EMPTY_ID = id_numbers([""])[0]


class Rows(NamedTuple):
    """The names of some rows.

    Attributes:
        ids, users: In the one form of an ID.
        given_ids: The IDs as the user gave them, unless only their hashes are known.
        samples: A few bits of each row's features, or 0.
    """

    ids: np.ndarray
    users: np.ndarray | None
    given_ids: np.ndarray | None
    samples: np.ndarray

    @classmethod
    def named(cls, names: Mapping[str, Any], count: int) -> "Rows":
        """`names` has "ids" or their hashes as "id_numbers", and may have "users" likewise and "samples"."""

        def numbers(role: str, hashed_role: str) -> np.ndarray | None:
            if names.get(hashed_role) is not None:
                found = np.ascontiguousarray(names[hashed_role]).reshape(-1).view(np.uint64)
            elif names.get(role) is not None:
                found = id_numbers(names[role])
            else:
                return None
            if len(found) != count:
                raise InputError(
                    f"There are {len(found):,} {role} for {count:,} rows. Give one for each row."
                )
            if (found == _EMPTY_ID).any():
                raise InputError(f"Some {role} are empty. Give every row one.")
            return found

        if (ids := numbers("ids", "id_numbers")) is None:
            raise InputError(NEEDS_IDS)
        given = None if names.get("ids") is None else np.asarray(names["ids"]).reshape(-1)
        samples = names.get("samples", np.zeros(count, np.int64))
        return cls(ids, numbers("users", "user_numbers"), given, samples)

    def take(self, places: np.ndarray) -> "Rows":
        return Rows._make(None if part is None else part[places] for part in self)

    def first_of_each_id(self) -> tuple[np.ndarray, np.ndarray]:
        """The place of each ID's first row, in row order; and for each row, which of those is its own."""
        if np.diff(np.sort(self.ids)).all():  # This sort is far faster than one that keeps places.
            return np.arange(len(self.ids)), np.arange(len(self.ids))
        _, firsts, owners = np.unique(self.ids, return_index=True, return_inverse=True)
        ordered = np.sort(firsts)
        return ordered, np.searchsorted(ordered, firsts[owners])


NEEDS_IDS = (
    "A guard with a proof needs ids=, which names each example, and key_file=, which keeps its noise and its "
    'account from run to run. For example: ids="example_id", key_file="labels.key".'
)


def sample_weights_and_base(signature: int, inputs: int) -> tuple[list[int], int]:
    """A sample is the base plus each input's hash modulo 16 times its weight. Only equal bases compare."""
    return [1 << _BITS_AN_INPUT * k for k in range(inputs)], (1 + signature % 255) << _SIGNATURE_SHIFT


class IdCheck:
    """Refuses IDs that come with other features than they first had, once chance cannot explain that."""

    def __init__(self) -> None:
        self._rows = self._shared = self._compared = 0
        # For each sampled input: how often it differed from its ID's first, and from another ID's.
        self._changed, self._by_chance = np.zeros((2, SAMPLED_INPUTS), np.int64)

    def see_repeats(self, samples: np.ndarray, first_in_batch: np.ndarray) -> None:
        self._rows += len(samples)
        self._shared += int(np.count_nonzero(samples != first_in_batch))
        if self._shared >= max(_ENOUGH_SIGNS, self._rows / 50):
            raise InputError(
                "Many rows with different features share an ID, so ids= names users and not examples. Give "
                "each example an ID of its own, and name the user with users=."
            )

    def see_earlier(self, rows: Rows, earlier_samples: np.ndarray) -> None:
        if rows.given_ids is None or rows.given_ids.dtype.kind not in "iu" or not earlier_samples.any():
            return
        comparable = (earlier_samples != 0) & ((rows.samples ^ earlier_samples) >> _SIGNATURE_SHIFT == 0)
        comparable &= (rows.given_ids >= 0) & (rows.given_ids < _LARGEST_ROW_NUMBER)
        now, earlier = rows.samples[comparable], earlier_samples[comparable]
        if (now == earlier).all():
            return
        shifts = np.arange(SAMPLED_INPUTS) * _BITS_AN_INPUT
        for counts, other in ((self._changed, earlier), (self._by_chance, np.roll(earlier, len(now) // 2))):
            counts += np.count_nonzero((now ^ other)[:, None] >> shifts & 15, axis=0)
        self._compared += len(now)
        if self._compared < _ENOUGH_ROWS:
            return
        varies = self._by_chance >= _ENOUGH_SIGNS
        are_unrelated = varies.any() and (self._changed > 0.7 * self._by_chance)[varies].all()
        self._compared = self._changed[:] = self._by_chance[:] = 0
        if are_unrelated:
            raise InputError(
                "These IDs came with other features before, so ids= seems to hold row numbers of another "
                "data set, or users, and these rows would get other rows' labels. Give each example an ID "
                "that no other has, and name users with users=. If they are the same examples, and only "
                "their features were encoded anew, give the same IDs as text."
            )
