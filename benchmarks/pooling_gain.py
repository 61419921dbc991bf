"""The reference model's AUC under pooled labels and label DP: `pooling_gain.py movielens|rare|generated`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from tf_labelguard import guards, tabular
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate.internal import Settings
from tf_labelguard.evaluate.training import train
from tf_labelguard.reference import WideAndDeep

# Label DP at epsilon 1, and pooled labels at its AUC bound and at its epsilon.
GUARDS = ["none", "label-dp:1", "pooled:0.758", "pooled:0.056"]


def movielens(positive: str) -> Task:
    table = tabular.read_table(Path(os.environ["LABELGUARD_DATA"], "movielens-small-ratings.csv.gz"))
    return replace(Task.of(table, "rating", positive=positive), groups=["userId", "movieId"])


def generated() -> Task:
    with mock.patch("tf_labelguard.tabular._click_log._CLICK_RATE", 0.002):
        task = Task.of(tabular.click_log(2_000_000, 0), "click")
    return replace(task, groups=task.partner)


def measure(task: Task, names: list[str], settings: Settings) -> None:
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for seed in settings.seeds:
        split = task.split(seed)
        blueprint = WideAndDeep().blueprint(task, split)
        for spec in map(guards.parse, names):
            groups = task.group_tokens() if spec.needs_groups else None
            utility = train(blueprint, split, spec, settings, seed, groups=groups).utility
            figures[spec.text].append((utility.test_auc, utility.shareable_auc or np.nan))
            print(seed, spec.text, utility, file=sys.stderr, flush=True)
    served = {name: np.array(runs)[:, 0] for name, runs in figures.items()}
    for name, runs in figures.items():
        auc, shareable = np.mean(runs, axis=0)
        line = f"{name}: AUC {auc:.3f}, shareable {shareable:.3f}, lost {served['none'].mean() - auc:.3f}"
        if "frozen" in served:
            kept = (served[name] - served["frozen"]) / (served["none"] - served["frozen"])
            line += f", gain kept {kept.mean():.1%} ({kept.min():.1%} to {kept.max():.1%})"
        print(line, flush=True)


for case in sys.argv[1:]:
    print(case)
    if case == "generated":
        measure(generated(), GUARDS[:3], Settings(2, 8192, (0,)))
    elif case == "rare":
        measure(movielens("<=0.5"), GUARDS, Settings(6, 1024, (0, 1, 2)))
    else:
        measure(movielens(">=4.5"), [*GUARDS, "pooled:0.128", "frozen"], Settings(6, 1024, (0, 1, 2)))
