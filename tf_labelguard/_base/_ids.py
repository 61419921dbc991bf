"""The one form of an ID, on every route: a 64-bit hash of its text."""

from typing import Any, NamedTuple

import numpy as np

from tf_labelguard import _account_core
from tf_labelguard._base._errors import InputError

ID_NUMBER = np.dtype("<u8")


class HashedIds(NamedTuple):
    """IDs that have been through `id_numbers` already, as a party's have."""

    numbers: np.ndarray


def id_numbers(ids: Any) -> np.ndarray:
    """The 8-byte BLAKE2b digest of each ID's text, read as a little-endian number.

    `7`, `"7 "` and `"7.0"` are one ID. A data frame that has held a null writes the last.
    """
    values = np.asarray(ids, object if isinstance(ids, list | tuple) else None).reshape(-1)
    if values.dtype.kind in "iu":
        wide = np.uint64 if values.dtype.kind == "u" else np.int64
        return _account_core.hash_numbers(np.ascontiguousarray(values, wide))
    texts = values.tolist()
    if not {*map(type, texts)} <= {str, bytes}:
        texts = [*map(_text, texts)]
    return _account_core.hash_texts(texts)


def _text(value: Any) -> str | bytes:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return str(value)
    raise InputError(
        f"IDs must be integers or text, but one is a {type(value).__name__}. Floats round long IDs together; "
        "in pandas, one missing ID turns the whole column into floats."
    )
