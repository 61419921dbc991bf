"""BERT's tokenizer in stock ops, so that neither training nor a server needs a library for text."""

import functools
import sys
import unicodedata
from collections.abc import Sequence

import tensorflow as tf

from tf_labelguard.serving._table_inputs import lookup_table

_CHARACTERS_A_TOKEN = 32  # What lies further into a text than this allows for is not read.
_LONGEST_WORD = 100  # In characters. A longer one is unknown.
_BLANKS, _UNPRINTED = r"[\t\n\r\pZ]", r"[\pC\x{FFFD}]"
# Punctuation, and the blocks of Chinese characters. Each is a word of its own.
_STANDS_ALONE = r"([\pP!-/:-@\[-`{-~\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2FA1F}])"


@functools.cache
def _plain_letters() -> dict[str, str]:
    """From each character that has a capital or an accent to its form without."""
    characters = (chr(code) for code in range(sys.maxunicode + 1))
    plain = {
        character: unicodedata.normalize("NFD", character.lower())
        for character in characters
        if unicodedata.category(character)[0] != "C"
    }
    return {character: form for character, form in plain.items() if form != character}


class WordPieces(tf.Module):
    """Maps texts to rows of token numbers, from [CLS] to [SEP]. Shorter rows end in -1."""

    def __init__(self, vocabulary: Sequence[str], *, lower_case: bool, most_tokens: int) -> None:
        super().__init__()
        numbers = {piece: number for number, piece in enumerate(vocabulary)}
        self._numbers, self._most_tokens = lookup_table(numbers, -1), most_tokens
        self._first, self._last, self._unknown = numbers["[CLS]"], numbers["[SEP]"], numbers["[UNK]"]
        self._longest_piece = max(len(piece.encode()) for piece in vocabulary)
        self._plain_letters = lookup_table(_plain_letters(), "") if lower_case else None

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        words = self._words(texts)[:, : self._most_tokens]
        pieces = tf.RaggedTensor.from_tensor(self._pieces(words.flat_values), padding=-1)
        tokens = words.with_flat_values(pieces).merge_dims(1, 2)[:, : self._most_tokens - 2]
        ends = tf.ones([tf.size(texts), 1], tf.int64)
        return tf.concat([self._first * ends, tokens, self._last * ends], 1).to_tensor(-1)

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        texts = tf.strings.substr(texts, 0, _CHARACTERS_A_TOKEN * self._most_tokens, unit="UTF8_CHAR")
        texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")  # Replaces bytes that are no text.
        texts = tf.strings.regex_replace(tf.strings.regex_replace(texts, _BLANKS, " "), _UNPRINTED, "")
        if self._plain_letters is not None:
            characters = tf.strings.unicode_split(texts, "UTF-8")
            plain = self._plain_letters.lookup(characters.flat_values)
            plain = tf.where(plain == "", characters.flat_values, plain)
            texts = tf.strings.unsorted_segment_join(plain, characters.value_rowids(), tf.size(texts))
            texts = tf.strings.regex_replace(texts, r"\p{Mn}", "")
        return tf.strings.split(tf.strings.regex_replace(texts, _STANDS_ALONE, r" \1 "))

    def _pieces(self, words: tf.Tensor) -> tf.Tensor:
        """A row for each word. In each round, every word loses the longest piece that begins it."""
        lengths, count = tf.range(1, self._longest_piece + 1), tf.size(words)

        def cut(rest: tf.Tensor, pieces: tf.Tensor, failed: tf.Tensor) -> tuple[tf.Tensor, ...]:
            prefix = tf.where(tf.shape(pieces)[1] > 1, "##", "")
            left = tf.where(rest != "")
            texts = tf.gather_nd(rest, left)
            starts = tf.strings.substr(texts[:, None], 0 * lengths, lengths)
            numbers = self._numbers.lookup(prefix + starts)
            longest = tf.reduce_max(tf.where(numbers >= 0, lengths, 1), 1)
            found = tf.gather(numbers, longest - 1, batch_dims=1)
            texts = tf.strings.substr(texts, tf.minimum(longest, tf.strings.length(texts)), -1 + 0 * longest)
            column = tf.scatter_nd(left, found + 1, [tf.cast(count, tf.int64)]) - 1
            return (
                tf.tensor_scatter_nd_update(rest, left, tf.where(found < 0, "", texts)),
                tf.concat([pieces, column[:, None]], 1),
                failed | ((rest != "") & (column < 0)),
            )

        too_long = tf.strings.length(words, unit="UTF8_CHAR") > _LONGEST_WORD
        no_piece = tf.fill([count, 1], tf.constant(-1, tf.int64))
        _, pieces, failed = tf.while_loop(
            lambda rest, *_: tf.reduce_any(rest != ""),
            cut,
            (tf.where(too_long, "", words), no_piece, too_long),
            (tf.TensorShape([None]), tf.TensorShape([None, None]), tf.TensorShape([None])),
        )
        pieces = tf.roll(pieces, -1, 1)  # The empty first column gave even no words a shape.
        unknown = tf.where(tf.range(tf.shape(pieces)[1]) == 0, tf.constant(self._unknown, tf.int64), -1)
        return tf.where(failed[:, None], unknown, pieces)
