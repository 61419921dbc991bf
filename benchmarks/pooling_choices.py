"""Variants of pooled labels at one AUC bound, by the soft labeller's own AUC on validation rows."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from markdown_table import print_header, print_row
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from tf_labelguard import tabular
from tf_labelguard.pooling import Pool, _fit, _noise, bounds

SUM_KL = 0.758
SEEDS = range(3)


class Case(NamedTuple):
    table: tabular.Table
    labels: np.ndarray
    groups: list[str]
    numbers: list[str]  # Features outside the groups.
    crossed: tuple[str, str]


def cases() -> dict[str, Case]:
    folder = Path(os.environ["LABELGUARD_DATA"])
    ratings = tabular.read_table(folder / "movielens-small-ratings.csv.gz")
    bank = tabular.read_table(folder / "bank-additional-full.csv.gz", drop=["duration"])

    def case(table: tabular.Table, label: str, positive: str | None, crossed: tuple[str, str]) -> Case:
        features = [name for name in table.columns if name != label]
        groups = [name for name in features if table.columns[name].kind == "categorical"]
        numbers = [name for name in features if name not in groups]
        return Case(table, tabular.binary_labels(table, label, positive).values, groups, numbers, crossed)

    return {
        "MovieLens": case(ratings, "rating", ">=4.5", ("userId", "timestamp")),
        "MovieLens, 1.4% positive": case(ratings, "rating", "<=0.5", ("userId", "timestamp")),
        "Bank": case(bank, "y", None, ("month", "contact")),
        "Generated": case(tabular.click_log(200_000, 0), "click", None, ("user_id", "ad_id")),
    }


def codes(case: Case, name: str) -> np.ndarray:
    """A category's code, or the decile of a number."""
    column = case.table.columns[name]
    if column.kind == "categorical":
        return column.values.astype(np.int64)
    return np.searchsorted(np.quantile(column.values, np.arange(1, 10) / 10), column.values)


def score(case: Case, seed: int, *, cross: bool = False, bins: bool = False, share: float = 0) -> float:
    """`share` of the sumKL is given up for as much randomised response as the same AUC bound allows."""
    rng = np.random.default_rng([seed, 0])
    train, validation, _ = tabular.split_rows(rng.permutation(case.table.rows))
    groups = {name: codes(case, name) for name in [*case.groups, *(case.numbers if bins else [])]}
    if cross:
        groups["cross"] = codes(case, case.crossed[0]) * 2**32 + codes(case, case.crossed[1])
    batch = {name: column[train] for name, column in groups.items()}, case.labels[train]
    labeller = Pool().soft_labeller([batch], sum_kl=SUM_KL * (1 - share), seed=seed)
    logits = logit(labeller(groups).astype(np.float64))
    if share:
        epsilon = brentq(lambda x: bounds(SUM_KL * (1 - share), x).max_auc - bounds(SUM_KL).max_auc, 0, 2)
        flip = expit(-epsilon)
        reports = (case.labels[train] == 1) ^ (rng.random(len(train)) < flip)
        numbers = tabular.Encoder.fit(case.table, case.numbers, train).transform(case.table).numeric

        def loss(slopes: np.ndarray) -> float:
            reported = flip + (1 - 2 * flip) * expit(logits[train] + numbers[train] @ slopes)
            return 10 * slopes @ slopes - np.log(np.where(reports, reported, 1 - reported)).sum()

        logits += numbers @ minimize(loss, np.zeros(numbers.shape[1]), method="L-BFGS-B").x
    return roc_auc_score(case.labels[validation], logits[validation])


def row(name: str, **options: float) -> None:
    means = (np.mean([score(case, seed, **options) for seed in SEEDS]) for case in CASES.values())
    print_row(name, *(f"{mean:.3f}" for mean in means))


warnings.filterwarnings("ignore", "seed=")
CASES = cases()
print_header("Variant", *CASES)
row("The default")
with mock.patch.object(_fit, "_MOST_STEPS", (sum(_fit._MOST_STEPS),)):
    row("A fixed prior")
with mock.patch.object(_noise, "column_weights", lambda sizes, rows: [1.0] * len(sizes)):
    row("An even share for each column")
row("With a cross", cross=True)
row("With the numbers' deciles as groups", bins=True)
for share in (0.1, 0.5):
    row(f"{share:.0%} of the sumKL traded for randomised response", share=share)
