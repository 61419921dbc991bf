"""From the values of group columns to tokens: exactly one 64-bit number for each row and column."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError

MOST_COLUMNS = 256
_WHOLE_NUMBER = re.compile(rb"(0|-?[1-9][0-9]{0,19})(?:\.0+)?")
_LEAST_KEY_BYTES = 16


def token_columns(groups: Any) -> dict[str, np.ndarray]:
    """`groups` is a mapping of named columns, a matrix with a row for each example, or one column."""
    if hasattr(groups, "keys") and getattr(groups, "ndim", 2) == 2:  # A pandas Series has keys too.
        columns = {str(name): groups[name] for name in groups}
    else:
        matrix = _array("groups", groups)
        if matrix.ndim not in (1, 2):
            raise InputError(f"groups has the shape {matrix.shape}. Give [rows], [rows, columns] or a dict.")
        count = 1 if matrix.ndim == 1 else min(matrix.shape[1], MOST_COLUMNS + 1)
        columns = {str(k): matrix if matrix.ndim == 1 else matrix[:, k] for k in range(count)}
    if not 1 <= len(columns) <= MOST_COLUMNS:
        raise InputError(f"groups must have 1 to {MOST_COLUMNS} columns. A matrix has one row an example.")
    tokens = {name: as_tokens(f"The group {name!r}", columns[name]) for name in sorted(columns)}
    if len({len(column) for column in tokens.values()}) > 1:
        raise InputError("The columns of groups differ in length. Give each one value for every row.")
    return tokens


def as_tokens(what: str, values: Any) -> np.ndarray:
    """A whole number is its own token, also as 7.0 or "7". All missing values share one."""
    column = _array(what, values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise _not_single(what)
    if column.dtype.kind in "biumM":
        return column.astype(np.int64, copy=False)
    try:
        return _map_distinct(column, _token)
    except TypeError:
        raise _not_single(what) from None


def keyed_tokens(key: bytes, name: str, values: Any) -> np.ndarray:
    """What a partner sends for its column `name`: equal values give equal tokens, and nothing else shows.

    The key is the partner's own secret. It must stay the same from day to day for counts to add up.
    """
    if len(key) < _LEAST_KEY_BYTES:
        raise ValueError(f"key must have at least {_LEAST_KEY_BYTES} secret bytes, but has {len(key)}.")
    column_key = hashlib.blake2b(name.encode(), key=hashlib.blake2b(key).digest()).digest()
    tokens = as_tokens(f"The group {name!r}", values)
    return _map_distinct(tokens, lambda token: _hash(b"%d" % token, column_key))


def row_hashes(tokens: np.ndarray) -> np.ndarray:
    """One number for each row of a matrix of tokens, to tell whether a row's tokens have changed."""
    mixed = np.zeros(len(tokens), np.uint64)
    for column in tokens.T:
        mixed = (mixed ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed


def find(known: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of `wanted` in the sorted and non-empty `known`, and which of them are there."""
    order, places = np.argsort(wanted), np.empty(len(wanted), np.intp)  # Searches in order stay in the cache.
    places[order] = np.searchsorted(known, wanted[order]).clip(max=len(known) - 1)
    return places, known[places] == wanted


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Sorted. For many integers this is several times faster than `np.unique`."""
    values = np.sort(np.concatenate(arrays))
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def _array(what: str, values: Any) -> np.ndarray:
    try:
        # A list that mixes types would have its long integers rounded, or all made text.
        return np.asarray(values, object if isinstance(values, list | tuple) else None)
    except ValueError:
        raise _not_single(what) from None


def _not_single(what: str) -> InputError:
    return InputError(f"{what} must hold one number or text for each row. Split lists into columns.")


def _map_distinct(column: np.ndarray, function: Callable[[Any], int]) -> np.ndarray:
    values = column.tolist()
    tokens = {value: function(value) for value in set(values)}
    return np.fromiter(map(tokens.__getitem__, values), np.int64, len(values))


def _token(value: Any) -> int:
    if isinstance(value, tuple):
        raise TypeError
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        value = ""
    elif isinstance(value, bool | np.bool_) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    text = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
    if (whole := _WHOLE_NUMBER.fullmatch(text)) and -(2**63) <= (number := int(whole[1])) < 2**64:
        return number - 2**64 * (number >= 2**63)
    return _hash(text)


def _hash(text: bytes, key: bytes = b"") -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, key=key).digest(), "little", signed=True)
