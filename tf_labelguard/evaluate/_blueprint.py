"""Gives the comparison and the audits new copies of a split model, whoever wrote it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._halves import Encoding, NamedInputs
from tf_labelguard.evaluate._one_logit import require_one_logit
from tf_labelguard.evaluate._table_model import TableModel
from tf_labelguard.evaluate._task import Split, Task
from tf_labelguard.split import SplitModel, protect


@dataclass(frozen=True)
class Blueprint:
    """How to build and feed a model on one split of the rows.

    Attributes:
        assemble: Takes the keywords of `SplitModel`, and returns a new, uncompiled one with one logit.
        inputs: An array for each of the model's inputs, by name, with a row for each of the table's.
        optimizer: Returns a new optimizer, as `TableModel.optimizer` does.
    """

    assemble: Callable[..., SplitModel]
    inputs: Mapping[str, np.ndarray]
    optimizer: Callable[..., keras.optimizers.Optimizer]

    def features(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[rows] for name, array in self.inputs.items()}


def table_blueprint(model: TableModel, task: Task, split: Split) -> Blueprint:
    """Vocabularies and scales come from the training rows, and from no others."""
    rows = task.table.take(split.train)
    theirs = Encoding.for_partner([rows], task.partner, rows.rows)
    ours = Encoding.for_head(
        lambda: [rows], task.own, rows.rows, positive_rate=split.positive_rate, shadow_columns=task.shadow
    )

    def assemble(**options: Any) -> SplitModel:
        partner, head = theirs.half(model), ours.half(model)
        return SplitModel(partner.model, head.model, shadow_inputs=head.shadow_inputs, **options)

    own = {name: array for name, array in ours.encode(task.table).items() if array.shape[1]}
    return Blueprint(assemble, theirs.encode(task.table) | own, model.optimizer)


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
        self._first = first = self._split(build(), partner_inputs)
        self.partner_inputs, self.own_inputs = list(first.partner_inputs), list(first.own_inputs)
        self.specs = NamedInputs(first.declared_inputs()).specs

    def _split(self, built: Any, partner_inputs: Sequence[str] | None = None) -> SplitModel:
        if isinstance(built, SplitModel):
            built = built.partner, built.head
        try:
            if isinstance(built, tuple) and len(built) == 2:
                return SplitModel(built[0], require_one_logit(built[1]), guard="none")
            if not self._cut:
                raise InputError(
                    "Give `cut`, the layers whose outputs cross, or return (partner, head) from build."
                )
            return protect(
                require_one_logit(built), cut=self._cut, partner_inputs=partner_inputs, guard="none"
            )
        except ValueError as error:
            raise InputError(str(error)) from error

    def blueprint(self, task: Task) -> Blueprint:
        def assemble(**options: Any) -> SplitModel:
            new = self._split(self._build())
            if {*map(id, new.trainable_variables)} & {*map(id, self._first.trainable_variables)}:
                raise InputError(
                    "The function returned the same layers twice, so one guard would inherit another's "
                    "training. Make all layers inside it."
                )
            # Keras numbers inputs that have no name anew in each copy, so all take the first copy's names.
            return SplitModel(
                new.partner,
                new.head,
                partner_inputs=self.partner_inputs,
                own_inputs=self.own_inputs,
                shadow_inputs=task.shadow,
                dtype=new.dtype_policy,
                **options,
            )

        return Blueprint(assemble, task.arrays, self._new_optimizer)

    def _new_optimizer(self, steps_per_epoch: int | None = None) -> keras.optimizers.Optimizer:
        if isinstance(self._optimizer, keras.optimizers.Optimizer):
            return type(self._optimizer).from_config(self._optimizer.get_config())
        made = self._optimizer() if callable(self._optimizer) else keras.optimizers.get(self._optimizer)
        _checks.not_keras_2(optimizer=made)
        return made
