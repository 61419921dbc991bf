"""What each part of the pooled fit is worth at epsilon 1, by the soft labels' AUC on validation rows."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import public_data
from markdown_table import print_header, print_row
from sklearn.metrics import roc_auc_score

from tf_labelguard.evaluate import Task
from tf_labelguard.pooling import Pool, _fit
from tf_labelguard.pooling._choice import choose_groups
from tf_labelguard.privacy._opening import throwaway_key

SUM_KL = 0.056
SEEDS = range(4)
VARIANTS = {
    "The default": contextlib.nullcontext(),
    "No profiles": mock.patch.object(_fit, "_LEAST_EVIDENCE", np.inf),
    "A fixed prior": mock.patch.object(_fit, "_MOST_STEPS", (sum(_fit._MOST_STEPS),)),
}


def validation_auc(task: Task, seed: int) -> float:
    """Every column is given as plain numbers, and the groups are chosen from the training rows."""
    order = np.random.default_rng(seed).permutation(len(task.labels))
    train, validation, _ = np.split(order, [int(share * len(order)) for share in (0.8, 0.9)])

    def inputs(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: task.table.columns[name].values[rows].astype(float) for name in task.partner}

    choice = choose_groups([inputs(train)])
    with throwaway_key(seed) as key:
        labeller = Pool(key).soft_labeller(
            [(choice(inputs(train)), task.labels[train], train)], sum_kl=SUM_KL
        )
    return roc_auc_score(task.labels[validation], labeller(choice(inputs(validation))))


movielens = public_data.movielens()
lowest_ratings = (movielens.table.columns["rating"].values == 0.5).astype("float32")
tasks = {
    "MovieLens": movielens,
    "MovieLens, 1.4% positive": replace(movielens, labels=lowest_ratings),
    "Bank": public_data.bank(),
}
print_header("Fit", *tasks)
for name, variant in VARIANTS.items():
    with variant:
        means = [np.mean([validation_auc(task, seed) for seed in SEEDS]) for task in tasks.values()]
    print_row(name, *(f"{mean:.3f}" for mean in means))
