"""Gives the comparison and the audits new copies of a split model, whoever wrote it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.evaluate._table_model import TableModel
from tf_labelguard.evaluate._task import Split, Task
from tf_labelguard.split import SplitModel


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
