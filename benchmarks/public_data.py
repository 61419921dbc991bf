"""The public data sets, from the folder that LABELGUARD_DATA names."""

import os
from pathlib import Path

import numpy as np

from tf_labelguard.evaluate import Task
from tf_labelguard.tabular import Column, Table, read_table


def bank() -> Task:
    path = Path(os.environ["LABELGUARD_DATA"], "bank-additional-full.csv.gz")
    return Task.of(read_table(path, drop=["duration"]), "y")


def movielens() -> Task:
    path = Path(os.environ["LABELGUARD_DATA"], "movielens-small-ratings.csv.gz")
    return Task.of(read_table(path), "rating", positive=">=4.5")


def conversions(rows: int, seed: int) -> tuple[Table, np.ndarray]:
    """A generated log with 0.2% positives in "sale", and each row's true probability.

    Visitors seldom return, and they and the time explain nothing.
    """
    rng = np.random.default_rng(seed)
    columns, logits = {}, np.zeros(rows)
    for name, count, spread in (("campaign", 40, 1.3), ("site", 200, 0.7), ("visitor", rows // 3, 0)):
        codes = rng.integers(count, size=rows)
        columns[name] = Column.from_codes(codes, map(str, range(count)))
        logits += spread * rng.standard_normal(count)[codes]
    columns["time"] = Column.from_numbers(1.7e9 + 4.0 * np.arange(rows), "time")
    probabilities = 0.002 * np.exp(logits) / np.exp(logits).mean()
    columns["sale"] = Column.from_numbers(rng.random(rows) < probabilities)
    return Table(rows, columns), probabilities


def rare() -> Task:
    return Task.of(conversions(150_000, 0)[0], "sale")


def adult() -> Table:
    names = "age workclass fnlwgt education education-num marital-status occupation relationship race sex"
    names += " capital-gain capital-loss hours-per-week native-country income"
    return read_table(Path(os.environ["LABELGUARD_DATA"], "adult.data.gz"), columns=names.split())
