"""How a record's 128-bit noise seed travels: as two int64 words, or as 32 hexadecimal digits."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard.ops._inputs import require
from tf_labelguard.serving._protocol import OWN_MESSAGE

SEED_INPUT = "noise_seed"
TEXT_SIGNATURE = "text_seeds"
UNSET_SEED = (
    f"A {SEED_INPUT} is unset, so a receiver could subtract the noise. "
    "Give each record its own, from tiprdc.new_seeds or tiprdc.derive_seeds."
)
_BAD_TEXT = f"A {SEED_INPUT} in text must be 32 hexadecimal digits. Use tiprdc.seeds_as_text."
_TEXT = "[0-9a-fA-F]{32}"
_FILLERS = (0, -1, -(2**63))  # What an empty field becomes. The last is NaN cast to int64.


def is_unset(seeds: Any) -> Any:
    """Whether each row of an array or tensor holds one filler twice."""
    first, second = seeds[:, 0], seeds[:, 1]
    return (first == second) & ((first == _FILLERS[0]) | (first == _FILLERS[1]) | (first == _FILLERS[2]))


def seeds_from_text(texts: np.ndarray) -> np.ndarray:
    digits = [text.decode("latin-1") if isinstance(text, bytes) else text for text in texts.tolist()]
    if not all(isinstance(text, str) and re.fullmatch(_TEXT, text) for text in digits):
        raise ValueError(_BAD_TEXT)
    return np.frombuffer(bytes.fromhex("".join(digits)), ">i8").astype(np.int64).reshape(-1, 2)


def parse_seeds(texts: tf.Tensor) -> tf.Tensor:
    """`seeds_from_text` in stock ops."""
    require(tf.reduce_all(tf.strings.regex_full_match(texts, _TEXT)), OWN_MESSAGE + _BAD_TEXT)
    characters = tf.io.decode_raw(tf.strings.lower(tf.reshape(texts, [-1])), tf.uint8, fixed_length=32)
    characters = tf.cast(characters, tf.int64)
    digits = tf.where(characters >= ord("a"), characters - (ord("a") - 10), characters - ord("0"))
    shifts = tf.range(60, -1, -4, dtype=tf.int64)
    return tf.reduce_sum(tf.bitwise.left_shift(tf.reshape(digits, [-1, 2, 16]), shifts), 2)
