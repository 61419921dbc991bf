"""The reference model on a table, as `evaluate.compare` takes it."""

from dataclasses import dataclass, field
from typing import Any

import keras

from tf_labelguard.evaluate import Blueprint, Split, Task
from tf_labelguard.reference._wide_and_deep import Recipe, Side, build_head, build_partner, head_features
from tf_labelguard.split import SplitModel
from tf_labelguard.tabular import Encoder


@dataclass(frozen=True)
class WideAndDeep:
    """Wide & Deep on whatever columns a table has. Give it to `evaluate.compare` in place of `build`."""

    recipe: Recipe = field(default_factory=Recipe)

    def blueprint(self, task: Task, split: Split) -> Blueprint:
        def side(columns: list[str]) -> Side:
            encoder = Encoder.fit(task.table, columns, split.train)
            return Side(encoder.view(task.table), encoder.vocabulary_size, len(split.train))

        hidden = [column for column in task.own if column not in task.shadow]
        partner, own, shadow = side(task.partner), side(hidden), side(task.shadow)

        def assemble(**options: Any) -> SplitModel:
            partner_half = build_partner(partner, self.recipe)
            head = build_head(own, self.recipe, positive_rate=split.positive_rate, shadow_side=shadow)
            shadow_inputs = [tensor.name for tensor in head.inputs if tensor.name.startswith("shadow_")]
            return SplitModel(partner_half, head, shadow_inputs=shadow_inputs, **options)

        own_arrays = head_features([*_arrays(own), *_arrays(shadow)]) or []
        return Blueprint(
            assemble=assemble,
            inputs=[*_arrays(partner), *own_arrays],
            optimizer=lambda: keras.optimizers.Adam(self.recipe.learning_rate),
            averaging=self.recipe.averaging,
        )


def _arrays(side: Side) -> list[Any]:
    return [side.features.ids, side.features.numeric]
