"""Measures one guard with one seed: the model's quality, and all that the partner can read."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.attacks import ATTACKS, Leak, crafted_leak
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._results import Settings, Trial
from tf_labelguard.evaluate._task import Split, Task
from tf_labelguard.evaluate._training import Trained, train, trial_guard
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.guards import GuardSpec
from tf_labelguard.split import ActiveParty, SplitModel

_MOST_PROBED_COLUMNS = 16
_CHECKING_ATTACKS = ("norm", "informed")
# The attack on the noise level has one target a batch, so it would need thousands of steps for a bound.
_CRAFTED_ATTACKS = ("constant_vectors", "large_vector")
_TARGET_SHARE, _LEAST_TARGET_RATE = 0.02, 0.05  # As `crafted_leak` has them, at the least.
_WANTED_POSITIVE_TARGETS = 200
_LEAST_CRAFTED_STEPS, _MOST_CRAFTED_STEPS = 30, 200
_HONEST_BATCHES = 16


@dataclass(frozen=True)
class Experiment:
    """What all guards share under one seed. `split` has no canaries, and `canary_split` has them, if any."""

    task: Task
    blueprint: Blueprint
    split: Split
    canary_split: Split | None
    groups: np.ndarray | None
    settings: Settings
    seed: int
    guard_options: Mapping[str, Any]

    def trial(self, spec: GuardSpec, on_progress: Callable[[GuardSpec, float], None] | None) -> Trial:
        settings, separate = self.settings, self.settings.separate_canary_run
        twice = separate and bool(_is_judged_by_attacks(spec) or settings.all_attacks or self.task.shadow)
        passes = len(settings.seeds) * settings.epochs * (2 if twice else 1)
        share = 1 / (passes * math.ceil(len(self.split.train) / settings.batch_size))

        def on_step() -> None:
            if on_progress:
                on_progress(spec, share)

        trained, watch = self._train(
            spec, self.split if separate else self.canary_split or self.split, on_step
        )
        feature_leaks = watch.feature_leaks(self._own_columns())
        canary_leaks, canary_watch = {}, watch
        if self.canary_split is not None and (twice or not separate):
            if twice:
                canary_watch = self._train(spec, self.canary_split, on_step)[1]
            canary_leaks = canary_watch.leaks(canaries=True)
            if self.task.own:
                feature_leaks |= canary_watch.label_leak_through_features(self.task.labels)
            limit = settings.max_leak or 1.0
            is_over = any(leak.exceeds(limit) for leak in canary_leaks.values())
            if _is_judged_by_attacks(spec) and (settings.all_attacks or not is_over):
                canary_leaks |= self._crafted_leaks(spec)
        return Trial(
            seed=self.seed,
            utility=trained.utility,
            leaks=watch.leaks(),
            canary_leaks=canary_leaks,
            leak_by_epoch=watch.by_epoch,
            canary_leaks_by_epoch=canary_watch.canaries_by_epoch,
            feature_leaks=feature_leaks,
            own_features_cross=bool(set(trained.statement.inputs) & set(trained.model.own_inputs)),
            privacy=trained.statement.to_dict(),
            scores=trained.scores,
        )

    def _train(self, spec: GuardSpec, split: Split, on_step: Callable[[], None]) -> tuple[Trained, Watch]:
        decides = _is_judged_by_attacks(spec) and split is self.canary_split
        # With no canaries, the summary shows each guard's worst attack on true labels.
        needs_all = decides or self.settings.all_attacks or self.canary_split is None
        attacks = ATTACKS if needs_all else _CHECKING_ATTACKS
        watch = Watch(split, self.settings, self.seed, attacks)
        trained = train(
            self.blueprint,
            split,
            spec,
            self.settings,
            self.seed,
            guard_options=self.guard_options,
            groups=self.groups,
            watch=watch,
            on_step=on_step,
        )
        return trained, watch

    def _own_columns(self) -> dict[str, np.ndarray]:
        """Each as two sides, or as numbers. Those that the shadow reads come first."""
        task, values = self.task, {}
        names = dict.fromkeys([*task.columns_of(task.shadow), *task.columns_of(task.own)])
        for name in list(names)[:_MOST_PROBED_COLUMNS]:
            column = task.table.columns[name]
            values[name] = column.values
            if column.kind == "categorical":
                values[name] = _commoner_half(column.values.astype(np.intp) + 1)
        return values

    def _crafted_leaks(self, spec: GuardSpec) -> dict[str, Leak]:
        """Plays a partner who crafts its embeddings. Each attack meets a new head, where it gains most."""
        split, leaks = self.split, {}
        size = min(self.settings.batch_size, len(split.train))
        count = min(len(split.train) // size, _HONEST_BATCHES)
        chosen = np.random.default_rng([self.seed, 4]).choice(split.train, (count, size), replace=False)
        rate = max(min(split.positive_rate, 1 - split.positive_rate), _LEAST_TARGET_RATE)
        steps = math.ceil(_WANTED_POSITIVE_TARGETS / (size * _TARGET_SHARE * rate))
        steps = min(max(steps, _LEAST_CRAFTED_STEPS), _MOST_CRAFTED_STEPS)
        with trial_guard(spec, self.seed, self.guard_options) as guard:
            keras.utils.set_random_seed(self.seed)
            model = self.blueprint.assemble(guard=guard)
            party, weights = (
                ActiveParty(model, optimizer=self.blueprint.optimizer()),
                model.head.get_weights(),
            )
            batches = [self._honest_batch(model, rows) for rows in chosen]

            def send(
                embeddings: np.ndarray, labels: np.ndarray, cut: Any, own: list[np.ndarray]
            ) -> np.ndarray:
                return _joined(party.train_step(_replaced(cut, embeddings), labels[:, None], features=own))

            for attack in _CRAFTED_ATTACKS:
                stream = itertools.islice(itertools.cycle(batches), steps)
                leaks[attack] = crafted_leak(attack, send, stream, seed=self.seed)
                model.head.set_weights(weights)
        return {attack: leak for attack, leak in leaks.items() if leak is not None}

    def _honest_batch(self, model: SplitModel, rows: np.ndarray) -> tuple[Any, ...]:
        features = self.blueprint.features(rows)
        theirs = [tf.constant(features[name]) for name in model.partner_inputs]
        cut = model.partner(keras.tree.pack_sequence_as(model.partner.input, theirs))
        cut = tf.nest.map_structure(
            lambda x: np.asarray(tf.cast(x, tf.float32) if x.dtype.is_floating else x), cut
        )
        return _joined(cut), self.split.labels[rows], cut, [features[name] for name in model.own_inputs]


def _is_judged_by_attacks(spec: GuardSpec) -> bool:
    """A proof holds against any attack, and a yardstick is never recommended."""
    return not (spec.has_proof or spec.yardstick)


def _commoner_half(codes: np.ndarray) -> np.ndarray:
    """Marks the commonest values, up to about half of the rows, so that a column of IDs has two sides too."""
    counts = np.bincount(codes)
    order = np.argsort(-counts, kind="stable")
    kept = 1 + int(np.argmin(np.abs(np.cumsum(counts[order]) - len(codes) / 2)))
    return np.isin(codes, order[:kept])


def _joined(cut: Any) -> np.ndarray:
    """The float tensors of a cut or of its gradient, as one matrix."""
    floats = [x for x in tf.nest.flatten(cut) if x is not None and x.dtype.kind == "f"]
    return np.hstack([x.reshape(len(x), -1) for x in floats])


def _replaced(cut: Any, embeddings: np.ndarray) -> Any:
    """The cut with its float tensors taken from the joined `embeddings`. Masks stay."""
    tensors, start = [], 0
    for tensor in tf.nest.flatten(cut):
        if tensor.dtype.kind == "f":
            width = tensor[0].size
            tensor = embeddings[:, start : start + width].reshape(tensor.shape)
            start += width
        tensors.append(tensor)
    return tf.nest.pack_sequence_as(cut, tensors)
