"""The one form of an ID, on every route: a 64-bit hash of its text."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

ID_NUMBER = np.dtype("<u8")
_WHOLE_NUMBER_WITH_POINT = re.compile(rb"(-?[0-9]+)\.0+")


class HashedIds(NamedTuple):
    """IDs that have been through `id_numbers` already, as a party's have."""

    numbers: np.ndarray


def id_text(value: int | str | bytes) -> bytes:
    """`7`, `"7 "` and `"7.0"` are one ID. A data frame that has held a null writes the last."""
    text = (value if isinstance(value, bytes) else str(value).encode()).strip()
    whole = _WHOLE_NUMBER_WITH_POINT.fullmatch(text) if text.endswith(b"0") else None
    return whole[1] if whole else text


def id_numbers(ids: Iterable[int | str | bytes]) -> np.ndarray:
    """The 8-byte BLAKE2b digest of each ID's text, read as a little-endian number."""
    digests = [hashlib.blake2b(id_text(each), digest_size=8).digest() for each in ids]
    return np.frombuffer(b"".join(digests), ID_NUMBER)
