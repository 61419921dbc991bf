"""One optimizer for each of the head, the partner and the shadow, behind the face of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard._base._compat import fresh_copy, inner_optimizers
from tf_labelguard.split._sharing import note_guarded

_Variables = Callable[[], Sequence[keras.Variable]]
# Keras's callbacks would follow these to the head's optimizer, and miss the other two.
_WRAPPED = ("inner_optimizer", "optimizers")


class SplitOptimizer(keras.optimizers.Optimizer):
    """True labels enter the head's state, clipping and loss scale, so the other two have their own.

    Args:
        optimizer: The user's, which becomes the head's. Its settings, and a rate that is set on it later,
            hold for all three.
        partner_variables, shadow_variables: Functions, since a half may be built later.
        apart: False trains everything with `optimizer`, as a model with no guard would.
    """

    built: bool

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        *,
        partner_variables: _Variables = list,
        shadow_variables: _Variables = list,
        apart: bool = True,
    ) -> None:
        super().__init__(learning_rate=0.0, name="split_optimizer")
        self._partner_variables, self._shadow_variables = partner_variables, shadow_variables
        self._apart, self.head = apart, optimizer
        self._copy_head()
        for name in [*filter(self._is_setting, vars(self))]:
            object.__delattr__(self, name)

    def _copy_head(self) -> None:
        self.partner, self.shadow = (fresh_copy(self.head) if self._apart else self.head for _ in range(2))

    def _is_setting(self, name: str) -> bool:
        """Whether `name`, such as "weight_decay" or "beta_1", belongs to the user's optimizer."""
        is_public = not name.startswith("_") and name not in ("name", "built", *_WRAPPED)
        return is_public and "head" in vars(self) and name in vars(self.head)

    def __getattr__(self, name: str) -> Any:
        if not self._is_setting(name):
            raise AttributeError(f"{name!r} is not on a protected model's optimizer. Yours is its .head.")
        return getattr(self.head, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_setting(name):
            super().__setattr__(name, value)
            return
        for optimizer in (self.head, self.partner, self.shadow):
            setattr(optimizer, name, value)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for optimizer in inner_optimizers(self.head):
            optimizer.exclude_from_weight_decay(var_list, var_names)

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
            if not self.built:
                self._copy_head()  # With all that was set since `compile`.
            for optimizer, places in self._shares(variables):
                if not optimizer.built:
                    with keras.name_scope(optimizer.name):
                        optimizer.build([variables[place] for place in places])
        for optimizer in (self, self.partner, self.shadow) if self._apart else (self,):
            note_guarded(optimizer)
        parts = (self.head, self.partner, self.shadow)
        _compat.show_averages(self, [inner for part in parts for inner in inner_optimizers(part)], variables)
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
        if callable(rate) and self._apart and self.built:
            raise ValueError(
                "A schedule cannot be set once training has begun. Compile with a new optimizer."
            )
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
