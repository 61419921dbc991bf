"""The public data sets, from the folder that LABELGUARD_DATA names."""

import os
from pathlib import Path

from tf_labelguard.evaluate._dataset import Task
from tf_labelguard.tabular import Table, click_log, read_table


def bank() -> Task:
    path = Path(os.environ["LABELGUARD_DATA"], "bank-additional-full.csv.gz")
    return Task.of(read_table(path, drop=["duration"]), "y")


def movielens() -> Task:
    path = Path(os.environ["LABELGUARD_DATA"], "movielens-small-ratings.csv.gz")
    return Task.of(read_table(path), "rating", positive=">=4.5")


def generated() -> Task:
    return Task.of(click_log(2_000_000, 0), "click")


def adult() -> Table:
    names = "age workclass fnlwgt education education-num marital-status occupation relationship race sex"
    names += " capital-gain capital-loss hours-per-week native-country income"
    return read_table(Path(os.environ["LABELGUARD_DATA"], "adult.data.gz"), columns=names.split())
