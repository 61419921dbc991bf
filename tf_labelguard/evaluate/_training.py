"""Trains one model under one guard, with the partner attacking all the while."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_labelguard import guards
from tf_labelguard.attacks._auc import auc
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._results import Scores, Settings, Utility
from tf_labelguard.evaluate._task import Split
from tf_labelguard.evaluate._trainer import EXAMPLE_ID, Trainer
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.guards._guard import Guard
from tf_labelguard.privacy._throwaway import throwaway_key

_GROUPS = "labelguard_groups"
_AVERAGED_EPOCHS, _MOST_AVERAGED_STEPS = 0.5, 50


class Trained(NamedTuple):
    trainer: Trainer
    utility: Utility
    scores: dict[str, Scores]


def seeded_guard(spec: guards.GuardSpec, seed: int, options: Mapping[str, Any] | None = None) -> Guard:
    """It gets those of `options` that it has a use for. A guard with a proof gets a key that ends with it."""
    if spec.has_proof:
        stack = contextlib.ExitStack()
        guard = guards.make(spec, {"key_file": stack.enter_context(throwaway_key(seed)), **(options or {})})
        weakref.finalize(guard, stack.close)
        return guard
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "seed=")  # An experiment should repeat, and has no real partner.
        return guards.make(spec, if_taken={"seed": seed, **(options or {})})


def train(
    blueprint: Blueprint,
    split: Split,
    spec: guards.GuardSpec,
    settings: Settings,
    seed: int,
    *,
    guard_options: Mapping[str, Any] | None = None,
    groups: np.ndarray | None = None,
    watch: Watch | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Trained:
    """One seed gives every guard the same first weights, and the same batches.

    `groups` has each row's tokens, for a guard that pools labels.
    """
    guard = seeded_guard(spec, seed, guard_options)
    keras.utils.set_random_seed(seed)
    steps = -(-len(split.train) // settings.batch_size)
    trainer = Trainer(
        blueprint.assemble(guard=guard, ids=EXAMPLE_ID, groups=_GROUPS if spec.needs_groups else None),
        blueprint.optimizer(),
        watched=watch is not None,
        averaged_steps=min(_AVERAGED_EPOCHS * steps, _MOST_AVERAGED_STEPS)
        if blueprint.optimizer(steps).use_ema
        else 0,
    )

    def features(rows: np.ndarray) -> dict[str, np.ndarray]:
        tokens = {_GROUPS: groups[rows]} if spec.needs_groups and groups is not None else {}
        return {**trainer.features(blueprint.inputs, rows), EXAMPLE_ID: rows, **tokens}

    if spec.needs_groups:
        trainer.model.prepare(features(split.train), split.labels[split.train, None])
    rng = np.random.default_rng([seed, 1])
    best: Trained | None = None
    for epoch in range(1, settings.epochs + 1):
        order = rng.permutation(split.train)
        for rows in np.split(order, range(settings.batch_size, len(order), settings.batch_size)):
            traffic = trainer.step(features(rows), split.labels[rows])
            if watch and traffic:
                watch.observe(rows, traffic)
            on_step()
        if watch:
            watch.end_epoch()
        with trainer.averaged():
            best = _better(best, trainer, blueprint, split, spec, epoch)
    assert best is not None
    return best


def _better(
    best: Trained | None,
    trainer: Trainer,
    blueprint: Blueprint,
    split: Split,
    spec: guards.GuardSpec,
    epoch: int,
) -> Trained:
    """`best`, or this epoch's figures if it does better on the validation rows."""

    def scores(rows: np.ndarray, shareable: bool = False) -> Scores:
        return Scores(trainer.logits(blueprint.inputs, rows, shareable=shareable), split.labels[rows])

    validation = scores(split.validation)
    validation_auc = auc(*validation) if np.isfinite(validation.logits).all() else None
    if (
        best
        and best.utility.validation_auc is not None
        and (validation_auc or 0) <= best.utility.validation_auc
    ):
        return best
    test = scores(split.test)
    has_shareable = trainer.model.guard.shareable_head is not None
    shareable_auc = auc(*scores(split.test, shareable=True)) if has_shareable else None
    utility = Utility.of(spec, *test, validation_auc, epoch, shareable_auc)
    return Trained(trainer, utility, {"validation": validation, "test": test})
