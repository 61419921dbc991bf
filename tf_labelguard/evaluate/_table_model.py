"""The interface of a model that suits any table, such as the reference model."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class EncodedColumns:
    """Some of a party's columns, as Keras inputs. Either input may have a width of 0.

    Attributes:
        ids: int32 rows of one embedding table, one for each column of categories or codes.
        numbers: Standardised float32 amounts.
        vocabulary_size: The rows that the embedding table needs.
        training_rows: How many rows the model will learn from.
    """

    ids: "keras.KerasTensor"
    numbers: "keras.KerasTensor"
    vocabulary_size: int
    training_rows: int


class TableModel(abc.ABC):
    """Builds each half of a model from whatever columns its party has.

    `compare`, `serve` and `connect` take one in place of a Keras model, and encode the columns for it.

    Example:
        class Linear(lg.evaluate.TableModel):
            cut_width = 1

            def partner(self, columns):
                return keras.ops.sum(keras.layers.Embedding(columns.vocabulary_size, 1)(columns.ids), axis=1)

            def head(self, cuts, own, positive_rate):
                return keras.layers.Dense(1)(cuts[0])
    """

    @property
    @abc.abstractmethod
    def cut_width(self) -> int:
        """How many floats the partner sends for each row, whatever its columns."""

    @abc.abstractmethod
    def partner(self, columns: EncodedColumns) -> "keras.KerasTensor":
        """The cut, from new layers."""

    @abc.abstractmethod
    def head(
        self, cuts: Sequence["keras.KerasTensor"], own: Sequence[EncodedColumns], positive_rate: float | None
    ) -> "keras.KerasTensor":
        """One logit for each row, from new layers.

        Args:
            cuts: One for each partner.
            own: Our own columns, with those that a shadow may read apart from the rest.
            positive_rate: That of the training rows, if it is known. It comes from true labels, so it may
                enter only the constant initialiser of a bias, which a shadow does not copy.
        """

    def optimizer(self, steps_per_epoch: int | None = None) -> "keras.optimizers.Optimizer":
        """A new optimizer. `steps_per_epoch` is given where `fit` will run it."""
        import keras

        return keras.optimizers.Adam()
