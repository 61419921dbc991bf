"""The max-norm guard."""

from typing import Any

import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._saving import register
from tf_labelguard.guards._noise_guard import NoiseGuard
from tf_labelguard.ops import _max_norm
from tf_labelguard.ops._batch import Guarded
from tf_labelguard.ops._inputs import per_row


@register
class MaxNormAlignment(NoiseGuard):
    """Scales each gradient row by `1 + sigma * N(0, 1)`, so that all have one expected squared length.

    Going forward the layer is the identity. It stops the norm attack and only weakens the others: a row
    keeps its line, and each batch's longest row goes out unchanged.

    Args:
        align: "all" aligns to the longest row and needs no labels (Algorithm 6). "positives" aligns to
            the worst-predicted positive (Algorithm 5), given an unweighted cross-entropy
            wrapped in `with_labels`. Otherwise it aligns to the longest positive row.
        **kwargs: `enabled`, `path`, `seed` and `distance_correlation`, as for `Guard`.

    Example:
        partner, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.MaxNormAlignment(), head])
        model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))  # It needs no labels.
    """

    _remedy = "Max-norm stops only the norm attack. Use SumKLNoise() or LabelDP."

    def __init__(self, *, align: str = "all", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.align = _checks.choice("align", align, _max_norm.ALIGNMENTS)
        self._needs_labels = align == "positives"

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "align": self.align}

    def _known_leaks(self) -> tuple[str, ...]:
        return (_max_norm.KNOWN_LEAK,)

    def _describe(self) -> str:
        return f"max-norm alignment, to {'the longest row' if self.align == 'all' else 'the positives'}"

    def _memory_size(self, width: int | None) -> int:
        return _max_norm.MEMORY_SIZE

    def _perturb(
        self, rows: tf.Tensor, labels: Any, loss: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        if self.align == "all":
            return _max_norm.guard(rows, None, None, key, memory, path)
        if (predictions := loss.probabilities()) is not None:
            predictions = per_row(predictions, rows, "There must be one prediction for each row.")
        return _max_norm.guard(rows, labels, predictions, key, memory, path)
