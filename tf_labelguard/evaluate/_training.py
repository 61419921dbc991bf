"""Trains one model under one guard with `fit`, as a user would, and measures its quality and its leak."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import ATTACKS
from tf_labelguard.attacks._auc import auc
from tf_labelguard.attacks._linalg import one_blas_thread
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._plan import Settings, Split, Task
from tf_labelguard.evaluate._results import Scores, Trial, Utility
from tf_labelguard.evaluate._watch import AttackThread, Watch, crafted_leaks
from tf_labelguard.guards import GuardSpec
from tf_labelguard.guards._guard import Guard
from tf_labelguard.privacy._opening import throwaway_key
from tf_labelguard.split import SplitModel

EXAMPLE_ID, _GROUPS = "labelguard_example_id", "labelguard_groups"
_PREDICTED_ROWS = 16_384
_CHECKING_ATTACKS = ("norm", "informed")

_Batch = tuple[dict[str, np.ndarray], np.ndarray]


@contextlib.contextmanager
def trial_guard(spec: GuardSpec, seed: int, options: Mapping[str, Any] | None = None) -> Iterator[Guard]:
    """A guard whose gradients go to nobody, so its noise may repeat. It gets the `options` it takes."""
    with throwaway_key(seed) as key_file:
        noise = {"key_file": key_file} if spec.has_proof else {"seed": seed}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "seed=")
                guard = guards.make(spec, {**noise, **(options or {})})
            yield guard
        except InputError:
            raise
        except ValueError as error:  # A guard or its step refuses a setting, a model or a value.
            raise InputError(f"Under {spec.text}: {error}") from error


@dataclass(frozen=True)
class Experiment:
    """What all guards share under one seed, which gives each the same first weights and the same batches."""

    task: Task
    blueprint: Blueprint
    settings: Settings
    seed: int
    groups: np.ndarray | None = None  # Each row's tokens, for a guard that pools labels.
    guard_options: Mapping[str, Any] | None = None
    on_progress: Callable[[GuardSpec, float], None] | None = None

    def trials(self, specs: Sequence[GuardSpec], split: Split) -> dict[GuardSpec, Trial]:
        """Each guard's quality, and all that the partner can read. `split` has no canaries yet."""
        thread = AttackThread()
        # These settings are the process's, so one thread could undo what the other has set.
        with warnings.catch_warnings(), one_blas_thread():
            warnings.filterwarnings("ignore", "seed=")
            try:
                # Those that meet every attack train first, so that the others train meanwhile.
                in_order = sorted(specs, key=_is_judged_by_attacks, reverse=True)
                watched = {spec: self._watched(spec, split, thread) for spec in in_order}
                trials = {spec: self._crafted(spec, split, trial.result()) for spec, trial in watched.items()}
                thread.wait()
                return trials
            finally:
                thread.shutdown(cancel_futures=True)

    def _watched(self, spec: GuardSpec, split: Split, thread: AttackThread) -> Future[Trial]:
        """Trains against an honest partner, whose attacks may still be running on return."""
        settings, task, is_judged = self.settings, self.task, _is_judged_by_attacks(spec)
        # With no canaries, the summary shows each guard's worst attack on true labels.
        usual = ATTACKS if settings.all_attacks or not settings.canary_share else _CHECKING_ATTACKS
        planted = split.with_canaries(settings.canary_share, self.seed, settings.canary_boost)
        watch = canary_watch = Watch(planted, settings, self.seed, ATTACKS if is_judged else usual, thread)
        if settings.separate_canary_run:
            watch = Watch(split, settings, self.seed, usual, thread)
        twice = settings.separate_canary_run and (is_judged or settings.all_attacks or task.shadow)
        trial = self.train(spec, watch, trainings=2 if twice else 1)
        if twice:
            self.train(spec, canary_watch, trainings=2)

        def with_leaks() -> Trial:
            return replace(
                trial,
                leaks=watch.suite.results(),
                canary_leaks=canary_watch.suite.results(canaries=True),
                leak_by_epoch=watch.by_epoch,
                canary_leaks_by_epoch=canary_watch.canaries_by_epoch,
                feature_leaks=watch.feature_leaks(task) | canary_watch.label_leak_through_features(task),
            )

        return thread.add(with_leaks)

    def _crafted(self, spec: GuardSpec, split: Split, trial: Trial) -> Trial:
        """Adds what a partner reads who crafts its embeddings, where that may count."""
        settings = self.settings
        is_over = any(leak.exceeds(settings.max_leak or 1.0) for leak in trial.canary_leaks.values())
        may_count = settings.canary_share and (settings.all_attacks or not is_over)
        if not may_count or not _is_judged_by_attacks(spec):
            return trial
        with trial_guard(spec, self.seed, self.guard_options) as guard:
            leaks = crafted_leaks(self.blueprint, split, guard, settings.batch_size, self.seed)
        return replace(trial, canary_leaks=trial.canary_leaks | leaks)

    def train(self, spec: GuardSpec, watch: Watch, trainings: int = 1) -> Trial:
        """One of the guard's `trainings` for this seed. `watch` keeps the leaks, and the result the rest."""
        split, blueprint, settings = watch.split, self.blueprint, self.settings

        def batch(rows: np.ndarray) -> _Batch:
            tokens = {_GROUPS: self.groups[rows]} if spec.needs_groups and self.groups is not None else {}
            return {**blueprint.features(rows), EXAMPLE_ID: rows, **tokens}, split.labels[rows, None]

        def on_step(step: int, logs: object) -> None:
            if self.on_progress:
                passes = len(settings.seeds) * trainings * settings.epochs
                self.on_progress(spec, 1 / (passes * len(watch.batches)))

        with trial_guard(spec, self.seed, self.guard_options) as guard:
            keras.utils.set_random_seed(self.seed)
            groups = _GROUPS if spec.needs_groups else None
            model = blueprint.assemble(guard=guard, ids=EXAMPLE_ID, groups=groups)
            guard.add_observer(watch.tap)
            optimizer = blueprint.optimizer(len(watch.batches))
            callbacks = [watch, keras.callbacks.LambdaCallback(on_train_batch_end=on_step)]
            best, metrics, validation = None, None, None
            # An average of the weights stands in for the choice of an epoch.
            if settings.epochs > 1 and len(split.validation) and not optimizer.use_ema:
                # A proof lets no true label choose.
                figure = "val_private_loss" if guard.has_proof else "val_log_loss"
                best = keras.callbacks.EarlyStopping(
                    figure, mode="min", patience=settings.epochs, restore_best_weights=True
                )
                callbacks.append(best)
                metrics = [keras.metrics.BinaryCrossentropy("log_loss", from_logits=True)]
                validation = _data_set(lambda: _in_parts(split.validation), batch)
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=metrics, jit_compile=False)  # The attacks are on the host.
            model.optimizer.build(model.trainable_variables)  # A step that makes variables is traced again.
            model.fit(
                _data_set(lambda: list(watch.batches), batch),
                epochs=settings.epochs,
                validation_data=validation,
                callbacks=callbacks,
                shuffle=False,
                verbose=0,
            )
            privacy = model.privacy_statement(positive_rate=split.positive_rate).to_dict()

        def scored(model: keras.Model, rows: np.ndarray) -> Scores:
            return Scores(logits(model, blueprint, rows), split.labels[rows])

        scores = {"validation": scored(model, split.validation), "test": scored(model, split.test)}
        shareable_auc = None if guard.shareable_head is None else auc(*scored(model.shareable(), split.test))
        utility = Utility.of(spec, scores, best.best_epoch + 1 if best else settings.epochs, shareable_auc)
        cross = any(name in privacy["inputs"] for name in model.own_inputs)
        return Trial(self.seed, utility, own_features_cross=cross, privacy=privacy, scores=scores)


def _is_judged_by_attacks(spec: GuardSpec) -> bool:
    """A proof holds against any attack, and a yardstick is never recommended."""
    return not (spec.has_proof or spec.yardstick)


def logits(model: keras.Model, blueprint: Blueprint, rows: np.ndarray) -> np.ndarray:
    """Runs eagerly, since a few large batches take less time than a trace."""
    parts = [np.empty(0)]
    for part in _in_parts(rows):
        features = {name: tf.constant(array) for name, array in blueprint.features(part).items()}
        given = features if isinstance(model, SplitModel) else [features[x.name] for x in model.inputs]
        parts.append(np.ravel(tf.cast(tf.nest.flatten(model(given, training=False))[0], tf.float64)))
    return np.concatenate(parts)


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _PREDICTED_ROWS] for start in range(0, len(rows), _PREDICTED_ROWS)]


def _data_set(parts: Callable[[], list[np.ndarray]], batch: Callable[..., _Batch]) -> tf.data.Dataset:
    """Each pass asks `parts` for the row numbers of its batches."""

    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec([None, *array.shape[1:]], tf.string if array.dtype == object else array.dtype)

    signature = tf.nest.map_structure(spec, batch(parts()[0]))
    batches = tf.data.Dataset.from_generator(lambda: map(batch, parts()), output_signature=signature)
    return batches.apply(tf.data.experimental.assert_cardinality(len(parts())))
