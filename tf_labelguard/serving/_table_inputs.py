"""`tabular`'s encoding in stock ops, so that an export takes raw columns and reads them as a file's."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.tabular import Encoder
from tf_labelguard.tabular._encoder import BOUND, LARGEST
from tf_labelguard.tabular._spellings import PADDING, WHOLE_NUMBER, category_text

_SEPARATOR = "\uffff"  # Unicode reserves it for such use.
_MOST_MARKS = 4  # On one letter. More are matched only in the order of NFC and NFD.
_decomposed = functools.partial(unicodedata.normalize, "NFD")
_composed = functools.partial(unicodedata.normalize, "NFC")


class TableInputs(keras.layers.Layer):
    """Maps columns by name to `[ids, numeric]`, as `Encoder.transform` does, or to one dense matrix."""

    def __init__(self, encoder: Encoder, *, dense: bool = False) -> None:
        super().__init__(dtype="float32", autocast=False)
        self._encoder, self._dense = encoder, dense
        self._lookup = CategoryLookup([vocabulary.rows for vocabulary in encoder.vocabularies.values()])
        self.built, self.supports_jit = True, False  # XLA has no text.

    @tf.autograph.experimental.do_not_convert
    def call(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
        rows = tf.shape(next(iter(columns.values())))[0]
        ids = self._ids(columns) if self._encoder.vocabularies else tf.zeros([rows, 0], tf.int32)
        numeric = self._numeric(columns) if self._encoder.scalers else tf.zeros([rows, 0])
        if not self._dense:
            return [ids, numeric]
        parts = self._encoder.vocabularies.values()
        one_hots = [tf.one_hot(ids[:, index] - part.offset, part.size) for index, part in enumerate(parts)]
        return tf.concat([numeric, *one_hots], 1)

    def _ids(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor:
        parts = self._encoder.vocabularies
        found = self._lookup([_as_text(columns[name]) for name in parts])
        unknown = tf.constant([part.offset for part in parts.values()], tf.int64)
        return tf.cast(tf.where(found < 0, unknown, found), tf.int32)

    def _numeric(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor:
        scalers = list(self._encoder.scalers.values())
        centre, spread, mean, deviation = np.array(
            [[s.centre, s.spread, s.mean, s.deviation] for s in scalers]
        ).T
        values = tf.stack([tf.cast(columns[name], tf.float64) for name in self._encoder.scalers], 1)
        known = tf.math.is_finite(values)
        values = tf.clip_by_value(values, -LARGEST, LARGEST)
        scaled = (tf.asinh((values - centre) / spread) - mean) / deviation
        scaled = tf.cast(tf.where(known, tf.clip_by_value(scaled, -BOUND, BOUND), 0), tf.float32)
        order = [i + k * len(scalers) for i, s in enumerate(scalers) for k in range(1 + s.flags_missing)]
        return tf.gather(tf.concat([scaled, tf.cast(~known, tf.float32)], 1), order, axis=1)


def _as_text(column: tf.Tensor) -> tf.Tensor:
    """A number that is a code is looked up by its digits."""
    if column.dtype == tf.string:
        return column
    numbers = tf.cast(column, tf.float64)
    is_whole = (numbers == tf.floor(numbers)) & (tf.abs(numbers) < 2.0**53)
    return tf.where(is_whole, tf.strings.as_string(tf.cast(tf.where(is_whole, numbers, 0), tf.int64)), "")


class CategoryLookup(tf.Module):
    """Gives each text of several columns its number, or -1 if its column has no such level.

    TensorFlow has no Unicode normalisation. So a text that is not found as it is gets cut into letters with
    their marks, and each is decomposed by a table of the spellings of the letters that the levels hold.
    """

    def __init__(self, vocabularies: Sequence[Mapping[str, int]]) -> None:
        super().__init__()
        # One table for all columns: a key is the column's position, a colon and the text.
        self._prefixes = tuple(f"{position}:" for position in range(len(vocabularies)))
        numbers = {"": -1}
        for prefix, vocabulary in zip(self._prefixes, vocabularies, strict=True):
            numbers |= {
                prefix + _decomposed(category_text(level) or level): n for level, n in vocabulary.items()
            }
            numbers |= {prefix + level: n for level, n in vocabulary.items()}
        self._numbers = lookup_table(numbers, -1)
        spellings = _spellings(level for vocabulary in vocabularies for level in vocabulary)
        self._letters = lookup_table(spellings, "") if spellings else None

    def __call__(self, columns: Sequence[tf.Tensor]) -> tf.Tensor:
        """int64, with a row for each record and a column for each of `columns`."""
        texts, prefixes = tf.stack(columns, 1), tf.constant(self._prefixes)
        numbers = self._numbers.lookup(prefixes + texts)
        missed = tf.where(numbers < 0)
        keys = tf.gather(prefixes, missed[:, 1]) + self._cleaned(tf.gather_nd(texts, missed))
        return tf.tensor_scatter_nd_update(numbers, missed, self._numbers.lookup(keys))

    def _cleaned(self, texts: tf.Tensor) -> tf.Tensor:
        texts = tf.strings.regex_replace(texts, f"^[{PADDING}]+|[{PADDING}]+$", "")
        texts = tf.strings.regex_replace(texts, WHOLE_NUMBER, r"\1")
        if self._letters is None:
            return texts
        cut = tf.strings.regex_replace(texts, r"(\PM)", _SEPARATOR + r"\1")
        places, letters, _ = tf.raw_ops.StringSplitV2(input=cut, sep=_SEPARATOR)
        known = self._letters.lookup(letters)
        return tf.strings.unsorted_segment_join(
            tf.where(known == "", letters, known), places[:, 0], tf.size(texts)
        )


def lookup_table(
    values: Mapping[str, int] | Mapping[str, str], default: int | str
) -> tf.lookup.StaticHashTable:
    column = tf.constant(list(values.values()), tf.string if isinstance(default, str) else tf.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list(values), column), default)


def _letters(text: str) -> Iterator[str]:
    """Each character with the marks that follow it."""
    starts = [at for at, character in enumerate(text) if not at or unicodedata.category(character)[0] != "M"]
    return (text[start:end] for start, end in itertools.pairwise([*starts, len(text)]))


@functools.cache
def _duplicate_characters() -> list[str]:
    """Those that NFC replaces, such as the signs for ohm and angstrom."""
    return [character for character in map(chr, range(0x30000)) if _composed(character) != character]


def _spellings(levels: Iterable[str]) -> dict[str, str]:
    """From each other spelling of a letter in `levels` to its decomposed form."""
    letters = {letter for level in levels if not level.isascii() for letter in _letters(level)}
    if not letters:
        return {}
    forms = set(map(_decomposed, letters))
    found = letters | {character for character in _duplicate_characters() if _decomposed(character) in forms}
    for form in forms:
        for marks in itertools.permutations(form[1:]) if len(form) <= 1 + _MOST_MARKS else ():
            for count in range(len(form)):
                start = _composed(form[0] + "".join(marks[:count]))
                found |= {start, start + "".join(marks[count:])}
    return {letter: _decomposed(letter) for letter in sorted(found) if _decomposed(letter) != letter}
