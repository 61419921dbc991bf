"""One optimizer for each of the head, the partner and the shadow, behind the face of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base._optimizers import fresh_copy

_Variables = Callable[[], Sequence[keras.Variable]]


class SplitOptimizer(keras.optimizers.Optimizer):
    """True labels enter the head's state, clipping and loss scale, so the other two have their own.

    Args:
        optimizer: The user's, which becomes the head's. A rate that is set on it holds for all three.
        partner_variables, shadow_variables: Functions, since a half may be built later.
        apart: False trains everything with `optimizer`, as a model with no guard would.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        *,
        partner_variables: _Variables = list,
        shadow_variables: _Variables = list,
        apart: bool = True,
    ) -> None:
        super().__init__(learning_rate=0.0, name="split_optimizer")
        self.head = optimizer
        self.partner, self.shadow = (fresh_copy(optimizer) if apart else optimizer for _ in range(2))
        self._partner_variables, self._shadow_variables = partner_variables, shadow_variables

    def _shares(self, variables: Sequence[keras.Variable]) -> list[tuple[Any, list[int]]]:
        """Each optimizer that has work, with the places of its variables."""
        owners = {id(variable): self.partner for variable in self._partner_variables()}
        owners |= {id(variable): self.shadow for variable in self._shadow_variables()}
        shares: dict[int, tuple[Any, list[int]]] = {}
        for place, variable in enumerate(variables):
            owner = owners.get(id(variable), self.head)
            shares.setdefault(id(owner), (owner, []))[1].append(place)
        return list(shares.values())

    def build(self, variables: Sequence[keras.Variable]) -> None:
        with tf.init_scope():
            for optimizer, places in self._shares(variables):
                if not optimizer.built:
                    with keras.name_scope(optimizer.name):
                        optimizer.build([variables[place] for place in places])
        self.built = True

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not self.built:
            self.build(trainable_variables)
        for optimizer, places in self._shares(trainable_variables):
            optimizer.apply(
                [grads[place] for place in places], [trainable_variables[place] for place in places]
            )

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        for optimizer, places in self._shares(var_list):
            optimizer.finalize_variable_values([var_list[place] for place in places])

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.head.scale_loss(loss)

    @property
    def variables(self) -> list[keras.Variable]:
        parts = {id(part): part for part in (self.head, self.partner, self.shadow)}
        return [variable for part in parts.values() for variable in part.variables]

    @property
    def learning_rate(self) -> Any:
        return self.head.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if callable(rate) and self.partner is not self.head:
            raise ValueError("A schedule cannot be set after compile. Give it to the optimizer, and compile.")
        self.head.learning_rate = rate

    @property
    def iterations(self) -> Any:
        return (self.partner if self.partner.built else self.head).iterations

    def save_own_variables(self, store: Any) -> None:
        """Keras saves each of the three by itself."""

    def load_own_variables(self, store: Any) -> None:
        """Keras loads each of the three by itself."""

    def get_config(self) -> dict[str, Any]:
        return dict(self.head.get_config())
