"""The user's own model as a subject of the comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._one_logit import require_one_logit
from tf_labelguard.evaluate._task import Split, Task
from tf_labelguard.split import SplitModel, protect
from tf_labelguard.tabular import InputSpec


class UsersModel:
    """Builds the model once at the start, so that a wrong cut is refused before any data is read.

    Attributes:
        specs: Each input's type and shape, in the model's own order.
        partner_inputs, own_inputs: Their names, by party.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        cut: str | Sequence[str] | None,
        *,
        partner_inputs: Sequence[str] | None = None,
        optimizer: Any = "adam",
    ) -> None:
        _checks.not_keras_2(build=build, optimizer=optimizer)
        if isinstance(build, keras.Layer) or not callable(build):
            raise InputError(
                "build must be a function that returns a new model, since each guard trains its own."
            )
        self._build, self._cut, self._optimizer = build, cut, optimizer
        self._first = first = self._split(build(), guard="none", partner_inputs=partner_inputs)
        self.partner_inputs, self.own_inputs = list(first.partner_inputs), list(first.own_inputs)
        inputs = first.declared_inputs().items()
        self.specs = {name: InputSpec(tensor.dtype, tuple(tensor.shape[1:])) for name, tensor in inputs}

    def _split(
        self, built: Any, *, partner_inputs: Sequence[str] | None = None, **options: Any
    ) -> SplitModel:
        if isinstance(built, SplitModel):
            built = built.partner, built.head
        try:
            if isinstance(built, tuple) and len(built) == 2:
                return SplitModel(built[0], require_one_logit(built[1]), **options)
            if not self._cut:
                raise InputError(
                    "Give cut=, the layers whose outputs cross, or return (partner, head) from build."
                )
            return protect(require_one_logit(built), cut=self._cut, partner_inputs=partner_inputs, **options)
        except ValueError as error:
            raise InputError(str(error)) from error

    def blueprint(self, task: Task, split: Split) -> Blueprint:
        def assemble(**options: Any) -> SplitModel:
            model = self._split(self._build(), shadow_inputs=task.shadow, **options)
            if {*map(id, model.trainable_variables)} & {*map(id, self._first.trainable_variables)}:
                raise InputError(
                    "The function returned the same layers twice, so one guard would inherit another's "
                    "training. Make all layers inside it."
                )
            return model

        inputs = [task.arrays[name] for name in (*self.partner_inputs, *self.own_inputs)]
        return Blueprint(assemble, inputs, self._new_optimizer)

    def _new_optimizer(self) -> Any:
        if isinstance(self._optimizer, keras.optimizers.Optimizer):
            return type(self._optimizer).from_config(self._optimizer.get_config())
        made = self._optimizer() if callable(self._optimizer) else keras.optimizers.get(self._optimizer)
        _checks.not_keras_2(optimizer=made)
        return made
