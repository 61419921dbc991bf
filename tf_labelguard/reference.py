"""The reference model: Wide & Deep (Cheng et al. 2016), split between two parties.

Keras is imported when a half is built, so that a command refuses bad input before TensorFlow loads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tf_labelguard.evaluate import EncodedColumns, TableModel
from tf_labelguard.tabular import click_log

if TYPE_CHECKING:
    from keras import KerasTensor
    from keras.optimizers import Optimizer

__all__ = ["Recipe", "WideAndDeep", "click_log"]

# Where a head starts that may not know the positive rate, as a shadow may not. From here, rare and common
# labels are both a short way off.
_LABEL_FREE_LOGIT = -4.0
_AVERAGED_EPOCHS, _MOST_AVERAGED_STEPS = 0.5, 50


@dataclass(frozen=True)
class Recipe:
    """How the reference model is built and trained, the same under every guard."""

    width: int = 128
    embedding_size: int = 8
    learning_rate: float = 1e-3
    wide_gain: float = 30.0  # Adam moves each weight at one pace; this lets the wide part keep up.
    wide_shrinkage: float = 2.0  # The precision of a Gaussian prior on each ID's effect on the logit.
    deep_shrinkage: float = 300.0  # The same for ID vectors.
    averaging: bool = True  # Whether `fit` ends with a moving average of the weights.


@dataclass(frozen=True)
class WideAndDeep(TableModel):
    """Wide & Deep on whatever columns a table has. Give it to `evaluate.compare` in place of `build`."""

    recipe: Recipe = field(default_factory=Recipe)

    @property
    def cut_width(self) -> int:
        return self.recipe.width + 1

    def partner(self, columns: EncodedColumns) -> "KerasTensor":
        """Its wide part crosses the cut as one more column, so that the guard covers it too."""
        from keras import ops

        wide, dense = self._wide_and_dense(columns)
        return ops.concatenate([_deep(dense, [128, 128, self.recipe.width]), sum(wide[1:], wide[0])], axis=1)

    def head(
        self, cuts: Sequence["KerasTensor"], own: Sequence[EncodedColumns], positive_rate: float | None
    ) -> "KerasTensor":
        """It starts by predicting `positive_rate`.

        From even odds, Adam would reach a rare rate through the features' weights, overshoot, and keep
        their false slopes.
        """
        from keras import initializers, layers

        parts = [self._wide_and_dense(columns) for columns in own]
        wide = [term for terms, _ in parts for term in terms]
        dense = [tensor for _, tensors in parts for tensor in tensors]
        hidden = _deep([*(cut[:, :-1] for cut in cuts), *dense], [128, 128, 128])
        if positive_rate is None:
            logit = layers.Dense(1)(hidden)
        else:
            rate = min(max(positive_rate, 1e-6), 1 - 1e-6)
            bias = initializers.Constant(math.log(rate / (1 - rate)) - _LABEL_FREE_LOGIT)
            logit = layers.Dense(1, bias_initializer=bias)(hidden) + _LABEL_FREE_LOGIT
        return sum([*(cut[:, -1:] for cut in cuts), *wide], logit)

    def optimizer(self, steps_per_epoch: int | None = None) -> "Optimizer":
        from keras.optimizers import Adam

        if steps_per_epoch is None or not self.recipe.averaging:
            return Adam(self.recipe.learning_rate)
        averaged_steps = min(_AVERAGED_EPOCHS * steps_per_epoch, _MOST_AVERAGED_STEPS)
        return Adam(self.recipe.learning_rate, use_ema=True, ema_momentum=math.exp(-1 / averaged_steps))

    def _wide_and_dense(self, columns: EncodedColumns) -> tuple[list["KerasTensor"], list["KerasTensor"]]:
        """The columns' linear terms, and their inputs to a deep network."""
        from keras import layers, ops, regularizers

        def table(size: int, initializer: str, precision: float) -> "KerasTensor":
            prior = regularizers.L2(precision / 2 / columns.training_rows) if precision else None
            return layers.Embedding(columns.vocabulary_size, size, initializer, prior)(columns.ids)

        recipe, wide, dense = self.recipe, [], []
        if id_columns := columns.ids.shape[1]:
            gain = recipe.wide_gain / id_columns**0.5
            wide.append(ops.sum(table(1, "zeros", recipe.wide_shrinkage * gain**2), axis=1) * gain)
            dense.append(layers.Flatten()(table(recipe.embedding_size, "uniform", recipe.deep_shrinkage)))
        if columns.numbers.shape[1]:
            wide.append(layers.Dense(1, use_bias=False, kernel_initializer="zeros")(columns.numbers))
            dense.append(columns.numbers)
        return wide, dense


def _deep(parts: list["KerasTensor"], widths: list[int]) -> "KerasTensor":
    from keras import layers, ops

    x = ops.concatenate(parts, axis=1)
    for width in widths:
        x = layers.Dense(width, activation="relu")(x)
    return x
