"""What settings cost in AUC, with no canaries: `guard_cost.py ideas|penalty|shadow`."""

import sys
from dataclasses import replace
from typing import Any

import public_data
from markdown_table import print_header, print_row

from tf_labelguard import guards
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._results import Settings, Utility
from tf_labelguard.evaluate.training import Watch, train
from tf_labelguard.reference import Recipe, WideAndDeep

SETTINGS = Settings(epochs=6, batch_size=1024, seeds=(0,))


def run(
    task: Task, guard: str, recipe: Recipe, seed: int = 0, settings: Settings = SETTINGS, **options: Any
) -> Utility:
    split = task.split(seed)
    blueprint = table_blueprint(WideAndDeep(recipe), task, split)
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
    print_header("Guard", "Weight", "Test AUC", "`embedding`", "`completion`")
    for guard in ("sum-kl", "label-dp:1"):
        for weight in (0, 0.003, 0.03):
            watch = Watch(task.split(0), settings, 0, ["embedding", "completion"])
            options = {"watch": watch, "guard_options": {"distance_correlation": weight}}
            auc = run(task, guard, Recipe(), settings=settings, **options).test_auc
            leaks = (f"{watch.by_epoch[-1][name]:.2f}" for name in ("embedding", "completion"))
            print_row(f"`{guard}`", weight, f"{auc:.3f}", *leaks)


def shadow() -> None:
    """Adult at epsilon 1, with the predictive columns as our own: what hiding them from the shadow costs."""
    table = public_data.adult()
    task = Task.of(
        table, "income", positive=">50K", partner=["workclass", "fnlwgt", "race", "native-country"]
    )
    print_header("The shadow reads", "Served head's AUC", "Shareable model's AUC")
    for name, read in (("The cut alone, the default", []), ("All our columns too", task.own)):
        utility = run(replace(task, shadow=read), "label-dp:1", Recipe())
        print_row(name, f"{utility.test_auc:.3f}", f"{utility.shareable_auc:.3f}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"ideas": ideas, "penalty": penalty, "shadow": shadow}[name]()
