"""Each record's secret noise seed."""

import hmac
import numbers
import os
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

_LEAST_KEY_BYTES = 16
_PURPOSE = b"tf_labelguard noise seed 1\0"


def new_seeds(rows: int) -> np.ndarray:
    """A secret 128-bit seed for each record, as int64 (rows, 2). Store it with the record, and reuse it."""
    return np.frombuffer(os.urandom(16 * rows), np.int64).reshape(rows, 2).copy()


def derive_seeds(key: bytes | str, record_ids: Iterable[Any]) -> np.ndarray:
    """Seeds as `new_seeds` gives them, with only one key to store: HMAC-SHA256 of each ID.

    Args:
        key: A secret of at least 16 bytes, such as `secrets.token_bytes(32)`. Keep it for good.
        record_ids: Whole numbers, text or bytes. 7, 7.0, "7" and b"7" are the same ID.

    Example:
        import secrets

        key = secrets.token_bytes(32)
        seeds = lg.tiprdc.derive_seeds(key, ["ann", "bob"])
        assert (lg.tiprdc.derive_seeds(key, ["bob"]) == seeds[1]).all()
    """
    secret = key.encode() if isinstance(key, str) else key
    if not isinstance(secret, bytes | bytearray) or len(secret) < _LEAST_KEY_BYTES or len(set(secret)) == 1:
        raise ValueError(
            f"key must be a random secret of at least {_LEAST_KEY_BYTES} bytes, not one byte repeated. Use "
            "secrets.token_bytes(32)."
        )
    if isinstance(record_ids, str | bytes) or not isinstance(record_ids, Iterable):
        raise ValueError("record_ids must hold one ID for each record. Put a single ID in a list.")
    ids = np.asarray(record_ids) if hasattr(record_ids, "shape") else record_ids
    if isinstance(ids, np.ndarray) and ids.shape[1:] == (1,):
        ids = ids[:, 0]
    digests = [hmac.digest(secret, _PURPOSE + _id_bytes(each), "sha256")[:16] for each in ids]
    return np.frombuffer(b"".join(digests), ">i8").astype(np.int64).reshape(-1, 2)


def seeds_as_text(seeds: Any) -> np.ndarray:
    """Each int64 seed as 32 hexadecimal digits, which give the same noise and survive any JSON parser."""
    words = np.asarray(seeds)
    if words.dtype != np.int64 or words.shape[1:] != (2,):
        raise ValueError("seeds must be int64 of shape (rows, 2), as new_seeds and derive_seeds give them.")
    return np.array([row.tobytes().hex() for row in words.astype(">i8")], object)


def _id_bytes(record_id: Any) -> bytes:
    if isinstance(record_id, float | np.floating) and float(record_id).is_integer():
        if np.spacing(np.abs(record_id)) > 1:
            raise ValueError("A record ID is a float too large to be exact. Give IDs as integers or text.")
        record_id = int(record_id)
    if isinstance(record_id, numbers.Integral):
        record_id = str(int(record_id))
    if isinstance(record_id, str):
        record_id = unicodedata.normalize("NFC", record_id).encode()
    if not isinstance(record_id, bytes) or not record_id:
        raise ValueError("A record ID is missing, or is not a whole number or text. Give each record one.")
    return record_id
