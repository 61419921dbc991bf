"""`tabular`'s `category_text` in stock ops: a request's text finds the level that a file's text would."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_labelguard.tabular._spellings import PADDING, WHOLE_NUMBER, category_text

_SEPARATOR = "\uffff"  # Unicode reserves it for such use.
_MOST_MARKS = 4  # On one letter. More are matched only in the order of NFC and NFD.
_decomposed = functools.partial(unicodedata.normalize, "NFD")
_composed = functools.partial(unicodedata.normalize, "NFC")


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
        self._numbers = _table(list(numbers), tf.constant(list(numbers.values()), tf.int64), -1)
        spellings = _spellings(level for vocabulary in vocabularies for level in vocabulary)
        self._letters = (
            _table(list(spellings), tf.constant(list(spellings.values())), "") if spellings else None
        )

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


def _table(keys: list[str], values: tf.Tensor, default: int | str) -> tf.lookup.StaticHashTable:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.constant(keys), values), default)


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
