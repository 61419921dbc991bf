"""What the guards cost in AUC on MovieLens, with no canaries: `guard_cost.py gain|ideas|penalty|bound`."""

import sys
from dataclasses import replace

import numpy as np
import public_data

from tf_labelguard.evaluate._dataset import prepare
from tf_labelguard.evaluate._guard_specs import parse_guard
from tf_labelguard.evaluate._model import Recipe
from tf_labelguard.evaluate._results import Figure, Utility
from tf_labelguard.evaluate._training import train
from tf_labelguard.evaluate._watch import Watch

TASK = public_data.movielens()


def run(
    guard: str,
    recipe: Recipe,
    seed: int = 0,
    watch: Watch | None = None,
    epochs: int = 6,
    canaries: float = 0,
) -> Utility:
    data = prepare(TASK, seed, canaries)
    return train(
        data, parse_guard(guard), epochs=epochs, batch_size=1024, seed=seed, recipe=recipe, watch=watch
    )


def gain() -> None:
    aucs = {}
    for guard in ("none", "frozen", "max-norm", "sum-kl-paper", "sum-kl", "label-dp:1", "label-dp:2"):
        results = [run(guard, Recipe(), seed) for seed in range(3)]
        aucs[guard] = np.array([result.test_auc for result in results])
        calibration = " ".join(f"{result.calibration:.3f}" for result in results)
        print(f"{guard}: test AUC {Figure.of(aucs[guard]).text()}, calibration {calibration}")
    for guard, auc in aucs.items():
        print(
            f"{guard} keeps {Figure.of((auc - aucs['frozen']) / (aucs['none'] - aucs['frozen'])).text('.1%')}"
        )


def ideas() -> None:
    """Validation AUC as each change to the recipe is added."""
    recipe = Recipe(wide_gain=10, wide_shrinkage=0, deep_shrinkage=0, averaging=False)
    for change in ([], ["averaging"], ["wide_shrinkage", "deep_shrinkage"], ["wide_gain"]):
        recipe = replace(recipe, **{name: getattr(Recipe, name) for name in change})
        print(
            change,
            {guard: round(run(guard, recipe).validation_auc or 0, 3) for guard in ("none", "label-dp:1")},
        )


def penalty() -> None:
    """The attacks on the embedding in the last epoch."""
    for guard in ("sum-kl", "label-dp:1"):
        for weight in (0, 0.003, 0.03):
            watch = Watch(["embedding", "completion"])
            auc = run(guard, Recipe(distance_correlation=weight), watch=watch, epochs=3).test_auc
            print(f"{guard} weight {weight}: test AUC {auc:.3f}", watch.by_epoch[-1])


def bound() -> None:
    """Every attack on canaries against epsilon 1, whose bound is 0.731."""
    for epochs in (1, 10):
        watch = Watch()
        run("label-dp:1", Recipe(), watch=watch, epochs=epochs, canaries=0.2)
        leaks = watch.leaks(canaries=True).items()
        print(epochs, {name: f"{leak.auc:.3f} of {leak.positives} positives" for name, leak in leaks})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"gain": gain, "ideas": ideas, "penalty": penalty, "bound": bound}[name]()
