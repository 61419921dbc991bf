"""The reference model's AUC under pooled labels and label DP: `pooling_gain.py movielens|rare|generated`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from markdown_table import print_header, print_row

from tf_labelguard import guards, tabular
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._results import Settings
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
    served: dict[str, list[float]] = {name: [] for name in names}
    shareable: dict[str, list[float | None]] = {name: [] for name in names}
    for seed in settings.seeds:
        split = task.split(seed)
        blueprint = table_blueprint(WideAndDeep(), task, split)
        for name, spec in zip(names, map(guards.parse, names), strict=True):
            groups = task.group_tokens() if spec.needs_groups else None
            utility = train(blueprint, split, spec, settings, seed, groups=groups).utility
            served[name].append(utility.test_auc)
            shareable[name].append(utility.shareable_auc)
    best = np.array(served["none"])
    print_header("Guard", "Test AUC", "Shareable", "AUC lost", *["Gain kept"] * ("frozen" in names))
    for name, aucs in served.items():
        cells = [f"{np.mean(aucs):.3f}", f"{np.mean(shareable[name]):.3f}" if all(shareable[name]) else ""]
        cells.append(f"{np.mean(best - aucs):.3f}")
        if "frozen" in names:
            kept = np.subtract(aucs, served["frozen"]) / (best - served["frozen"])
            cells.append(f"{kept.mean():.1%} ({kept.min():.1%} to {kept.max():.1%})")
        print_row(f"`{name}`", *cells)


for case in sys.argv[1:]:
    if case == "generated":
        measure(generated(), GUARDS[:3], Settings(2, 8192, (0,)))
    elif case == "rare":
        measure(movielens("<=0.5"), GUARDS, Settings(6, 1024, (0, 1, 2)))
    else:
        measure(movielens(">=4.5"), [*GUARDS, "pooled:0.128", "frozen"], Settings(6, 1024, (0, 1, 2)))
