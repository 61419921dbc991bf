"""What settings cost in AUC, with no canaries: `guard_cost.py ideas|penalty|shadow`."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import public_data

from tf_labelguard import attacks, guards
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._results import Figure, Settings, Utility
from tf_labelguard.evaluate.training import Watch, train
from tf_labelguard.reference import Recipe, WideAndDeep

SETTINGS = Settings(epochs=6, batch_size=1024, seeds=(0,))


def run(
    task: Task, guard: str, recipe: Recipe, seed: int = 0, settings: Settings = SETTINGS, **options: Any
) -> Utility:
    split = task.split(seed)
    blueprint = WideAndDeep(recipe).blueprint(task, split)
    return train(blueprint, split, guards.parse(guard), settings, seed, **options).utility


def ideas() -> None:
    """Validation AUC on MovieLens as each change to the recipe is added."""
    task, recipe = (
        public_data.movielens(),
        Recipe(wide_gain=10, wide_shrinkage=0, deep_shrinkage=0, averaging=False),
    )
    for change in ([], ["averaging"], ["wide_shrinkage", "deep_shrinkage"], ["wide_gain"]):
        recipe = replace(recipe, **{name: getattr(Recipe, name) for name in change})
        print(
            change,
            {guard: f"{run(task, guard, recipe).validation_auc:.3f}" for guard in ("none", "label-dp:1")},
        )


def penalty() -> None:
    """The attacks on the embedding in the last of 3 epochs on MovieLens."""
    task, settings = public_data.movielens(), replace(SETTINGS, epochs=3)
    for guard in ("sum-kl", "label-dp:1"):
        for weight in (0, 0.003, 0.03):
            watch = Watch(task.split(0), settings, 0, ["embedding", "completion"])
            options = {"watch": watch, "guard_options": {"distance_correlation": weight}}
            auc = run(task, guard, Recipe(), settings=settings, **options).test_auc
            print(f"{guard} weight {weight}: test AUC {auc:.3f}", watch.by_epoch[-1])


def shadow() -> None:
    """Adult at epsilon 1, with the predictive columns as our own: what the shadow's reading them changes."""
    table = public_data.adult()
    task = Task.of(
        table, "income", positive=">50K", partner=["workclass", "fnlwgt", "race", "native-country"]
    )
    columns = {name: table.columns[name] for name in task.own}
    probed = {
        name: c.values if c.kind == "numeric" else c.values == np.bincount(c.values + 1).argmax() - 1
        for name, c in columns.items()
    }
    probed["label"] = task.labels
    for name, read in (("the cut alone", []), ("all our columns", task.own)):
        utilities, leaks = [], []
        for seed in range(3):
            watch = Watch(task.split(seed), SETTINGS, seed, ["norm"])
            utilities.append(run(replace(task, shadow=read), "label-dp:1", Recipe(), seed, watch=watch))
            leaks.append(watch.feature_leaks(probed))
        served, shared = (
            Figure.of(getattr(each, field) for each in utilities) for field in ("test_auc", "shareable_auc")
        )
        print(f"The shadow reads {name}: served {served.text()}, shareable {shared.text()}")
        print({column: f"{np.mean([each[column].leak.auc for each in leaks]):.3f}" for column in leaks[0]})

    # The yardstick: a partner who is handed the randomised labels, and knows its own columns.
    rng = np.random.default_rng(0)
    reports = np.where(rng.random(table.rows) < 1 / (1 + np.e), 1 - task.labels, task.labels)
    theirs = WideAndDeep().blueprint(task, task.split(0)).inputs
    known = np.hstack([theirs[1], *(np.eye(ids.max() + 1)[ids] for ids in theirs[0].T)])
    found = attacks.feature_leaks(2 * reports[:, None] - 1, probed, embeddings=known)
    print("From the randomised labels:", {column: f"{leak.leak.auc:.3f}" for column, leak in found.items()})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"ideas": ideas, "penalty": penalty, "shadow": shadow}[name]()
