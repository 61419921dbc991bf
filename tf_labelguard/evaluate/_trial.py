"""Measures one guard with one seed: the model's quality, and all that the partner can read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._crafting import crafted_leaks
from tf_labelguard.evaluate._data import columns_of
from tf_labelguard.evaluate._results import Settings, Trial
from tf_labelguard.evaluate._task import Split, Task
from tf_labelguard.evaluate._training import Trained, seeded_guard, train
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.guards import GuardSpec

_MOST_PROBED_COLUMNS = 16


@dataclass(frozen=True)
class Experiment:
    """What all guards share under one seed. `split` has no canaries, and `canary_split` has them, if any."""

    task: Task
    blueprint: Blueprint
    split: Split
    canary_split: Split | None
    settings: Settings
    seed: int
    guard_options: Mapping[str, Any]

    def trial(self, spec: GuardSpec, on_step: Callable[[], None]) -> Trial:
        separate = self.settings.separate_canary_run
        trained, watch = self._train(
            spec, self.split if separate else self.canary_split or self.split, on_step
        )
        model = trained.trainer.model
        statement = model.guard.privacy_statement(positive_rate=self.split.positive_rate)
        own_features_cross = bool(set(statement.inputs) & set(model.own_inputs))
        feature_leaks = watch.feature_leaks(self._own_columns())

        canary_leaks, canary_watch = {}, watch
        if self.canary_split is not None:
            if separate:
                canary_watch = self._train(spec, self.canary_split, on_step)[1]
            canary_leaks = canary_watch.leaks(canaries=True)
            if self.task.own:
                feature_leaks |= canary_watch.label_leak_through_features(self.task.labels)
            if not (model.guard.has_proof or spec.yardstick):  # A proof holds for any embeddings.
                guard = seeded_guard(spec, self.seed, self.guard_options)
                canary_leaks |= crafted_leaks(
                    self.blueprint, guard, self.split, self.settings.batch_size, self.seed
                )
        return Trial(
            seed=self.seed,
            utility=trained.utility,
            leaks=watch.leaks(),
            canary_leaks=canary_leaks,
            leak_by_epoch=watch.by_epoch,
            norm_histograms=watch.norm_histograms(),
            canary_leaks_by_epoch=canary_watch.canaries_by_epoch,
            feature_leaks=feature_leaks,
            own_features_cross=own_features_cross,
            privacy=statement.to_dict(),
            scores=trained.scores,
        )

    def _train(self, spec: GuardSpec, split: Split, on_step: Callable[[], None]) -> tuple[Trained, Watch]:
        watch = Watch(split, self.settings, self.seed)
        options: dict[str, Any] = {"guard_options": self.guard_options, "watch": watch, "on_step": on_step}
        options["groups"] = self.task.group_tokens() if spec.needs_groups else None
        return train(self.blueprint, split, spec, self.settings, self.seed, **options), watch

    def _own_columns(self) -> dict[str, np.ndarray]:
        """Each as two sides, or as numbers. Those that the shadow reads come first."""
        task, values = self.task, {}
        names = dict.fromkeys([*columns_of(task, task.shadow), *columns_of(task, task.own)])
        for name in list(names)[:_MOST_PROBED_COLUMNS]:
            column = task.table.columns[name]
            values[name] = column.values
            if column.kind == "categorical":
                values[name] = _commoner_half(column.values.astype(np.intp) + 1)
        return values


def _commoner_half(codes: np.ndarray) -> np.ndarray:
    """Marks the commonest values, up to about half of the rows, so that a column of IDs has two sides too."""
    counts = np.bincount(codes)
    order = np.argsort(-counts, kind="stable")
    kept = 1 + int(np.argmin(np.abs(np.cumsum(counts[order]) - len(codes) / 2)))
    return np.isin(codes, order[:kept])
