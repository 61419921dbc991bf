"""Example IDs: their numbers, their spellings, and the signs that they name users and not examples."""

import logging
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard.ops._inputs import as_tensor, require

_WHOLE_NUMBER = r"\s*(0|-?[1-9][0-9]{0,19})(?:\.0*)?\s*"
_MOVES_VALUES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Cast")
_ROUNDED = (
    "The IDs arrived as floats, which round large IDs together. Feed them as int64 or as text; in pandas, "
    "a missing ID turns the whole column into floats."
)
SHARED_IDS = (
    "Many rows share an ID, or an ID's label went back to 0, so ids= seems to name users and not examples. "
    "All rows of an ID send the report of its first row. That is private, but the partner learns less. "
    "Give each example an ID of its own; a user with m examples then spends m times epsilon. If the "
    "labels were corrected, or are of another event, give the guard another revision= or task=."
)
_ENOUGH_SIGNS = 20


def id_numbers(ids: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The numbers that key the draws, the numbers that name the examples, and whether they are sound.

    The two differ for text: 7, "7" and "7.0" name one example.
    """
    given = as_tensor("ids", ids)
    ids, sound = tf.reshape(given, [-1]), tf.constant(True)
    if ids.dtype == tf.string:
        hashes = tf.reshape(tf.bitcast(tf.fingerprint(ids), tf.int64), [-1])
        is_number = tf.strings.regex_full_match(ids, _WHOLE_NUMBER)
        return hashes, tf.where(is_number, _parsed(tf.where(is_number, ids, "0")), hashes), sound
    if not ids.dtype.is_integer:
        raise ValueError(
            f"ids must be integers or strings, but are {ids.dtype.name}, which rounds large IDs together. "
            'Feed them as integers, through keras.Input([], dtype="int64").'
        )
    numbers = tf.cast(ids, tf.int64)
    if (source := _float_source(given)) is not None:
        exact_below = {tf.float64: 2**53, tf.float32: 2**24, tf.float16: 2**11}.get(source, 2**8)
        sound = tf.reduce_all((numbers < exact_below) & (numbers > -exact_below))
        require(sound, _ROUNDED)
    return numbers, numbers, sound


def _parsed(texts: tf.Tensor) -> tf.Tensor:
    """In two parts, so that an unsigned 64-bit ID wraps around as its cast does."""
    digits = tf.strings.regex_replace(texts, r"\.0*|[\s-]", "")
    digits = tf.strings.join(["00", digits])
    length = tf.strings.length(digits)
    high = tf.strings.to_number(tf.strings.substr(digits, 0 * length, length - 2), tf.int64)
    value = 100 * high + tf.strings.to_number(tf.strings.substr(digits, -2, 2), tf.int64)
    return tf.where(tf.strings.regex_full_match(texts, r"\s*-.*\s*"), -value, value)


def _float_source(ids: tf.Tensor) -> tf.DType | None:
    """The float type that a traced step cast `ids` from, as Keras does to suit an integer input."""
    while tf.is_symbolic_tensor(ids) and ids.dtype.is_integer and ids.op.type in _MOVES_VALUES:
        ids = ids.op.inputs[0]
    return ids.dtype if ids.dtype.is_floating else None


def signs_of_shared_ids(repeated: Any, entries: Any, first: Any, codes: Any) -> Any:
    """Marks rows that repeat an ID of their batch, or whose label fell to 0 as no conversion does."""
    return repeated | ((entries != first) & (codes == 0))


class SharedIdWatch:
    """Warns once. True labels enter the warning, so it must never end a step."""

    def __init__(self) -> None:
        self._signs = self._rows = 0
        self.warned = False

    def see_batch(self, entries: np.ndarray, first: np.ndarray, codes: np.ndarray) -> None:
        if not self.warned:
            repeated = np.zeros(len(first), bool)
            if not np.diff(np.sort(first)).all():  # This sort is far faster than one that keeps places.
                repeated[:] = True
                repeated[np.unique(first, return_index=True)[1]] = False
            self.see(int(signs_of_shared_ids(repeated, entries, first, codes).sum()), len(first))

    def see(self, signs: int, rows: int) -> None:
        self._signs, self._rows = self._signs + signs, self._rows + rows
        if not self.warned and self._signs >= max(_ENOUGH_SIGNS, self._rows / 2000):
            self.warned = True
            try:
                warnings.warn(SHARED_IDS, RuntimeWarning, stacklevel=2)
            except RuntimeWarning:  # Warnings are errors in this process.
                logging.getLogger("tf_labelguard").warning(SHARED_IDS)
