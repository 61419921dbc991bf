"""Extractors on Adult, scored on adult.test by an attacker that shares no code with the product's judge.

python benchmarks/extractors_adult.py RECIPES SEED...          # Hide sex, predict income.
python benchmarks/extractors_adult.py RECIPES SEED... --race   # Hide race, predict a senior job.
python benchmarks/extractors_adult.py RECIPES SEED... --twice  # Two releases, with one noise seed or two.
"""

import argparse
import csv
import gzip
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import public_data
import tensorflow as tf
from markdown_table import print_header, print_row
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from tf_labelguard import tiprdc
from tf_labelguard.tabular import class_labels, raw_columns
from tf_labelguard.tiprdc._table_recipes import Plan
from tf_labelguard.tiprdc._tables import Job

Records = dict[str, np.ndarray]
Release = Callable[[Records], np.ndarray]
TABLE = public_data.adult()


def read(name: str) -> Records:
    with gzip.open(Path(os.environ["LABELGUARD_DATA"], name), "rt") as file:
        rows = [row for row in csv.reader(file, skipinitialspace=True) if len(row) == len(TABLE.columns)]
    return dict(zip(TABLE.columns, np.char.rstrip(np.array(rows).T, "."), strict=True))


PUBLIC, TEST = read("adult.data.gz"), read("adult.test.gz")


def load(path: str) -> Callable[..., np.ndarray]:
    model = tf.saved_model.load(path)

    def release(records: Records, seeds: np.ndarray | None = None) -> np.ndarray:
        function = model.signatures["serving_default"]
        given = {**records, "noise_seed": tiprdc.new_seeds(len(records["age"])) if seeds is None else seeds}
        specs = function.structured_input_signature[1]
        arrays = {name: given[spec.name].astype(spec.dtype.as_numpy_dtype) for name, spec in specs.items()}
        return function(**{name: tf.constant(x) for name, x in arrays.items()})["features"].numpy()

    return release


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return float(np.mean([roc_auc_score(labels == index, x) for index, x in enumerate(probabilities.T)]))


def network(release: Release, labels: np.ndarray, epochs: int) -> np.ndarray:
    """Its probabilities for the test rows, after `epochs` of fresh releases."""
    tested = release(TEST)
    mean, deviation = tested.mean(0), tested.std(0) + 1e-3
    dense = keras.layers.Dense
    model = keras.Sequential([dense(256, "relu"), dense(128, "relu"), dense(labels.max() + 1, "softmax")])
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * (len(labels) // 512 + 1))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", steps_per_execution=16)
    for _ in range(epochs):
        order = np.random.permutation(len(labels))
        x = (release(PUBLIC)[order] - mean) / deviation
        model.fit(x, labels[order], batch_size=512, shuffle=False, verbose=0)
    return np.asarray(model((tested - mean) / deviation))


def trees(release: Release, labels: np.ndarray, draws: int) -> np.ndarray:
    model = HistGradientBoostingClassifier(max_iter=100, learning_rate=0.08, early_stopping=False)
    model.fit(np.vstack([release(PUBLIC) for _ in range(draws)]), np.tile(labels, draws))
    return np.asarray(model.predict_proba(release(TEST)))


def trees_on_new_rows(release: Release, labels: np.ndarray) -> np.ndarray:
    """Learns from three quarters of adult.test, which no extractor saw, and scores the rest, four times."""
    x, folds = np.vstack([release(TEST) for _ in range(4)]), np.tile(np.arange(len(labels)) % 4, 4)
    model = HistGradientBoostingClassifier(max_iter=100, learning_rate=0.08, early_stopping=False)
    scores = cross_val_predict(
        model, x, np.tile(labels, 4), cv=PredefinedSplit(folds), method="predict_proba"
    )
    return np.asarray(scores[: len(labels)])


def twice(
    first: Callable[..., np.ndarray], second: Callable[..., np.ndarray], *, edit: bool, same: bool
) -> Release:
    def release(records: Records) -> np.ndarray:
        seeds = tiprdc.new_seeds(len(records["age"]))
        later = {**records, "fnlwgt": np.random.permutation(records["fnlwgt"])} if edit else records
        one, other = first(records, seeds), second(later, seeds if same else None)
        return np.hstack([one + other, one - other] if one.shape == other.shape else [one, other])

    return release


def main(recipe: str, seeds: list[int], race: bool, two_releases: bool, folder: Path) -> None:
    private, positive, task = ("race", "White", "occupation") if race else ("sex", "Male", "income")
    wanted = ["Exec-managerial", "Prof-specialty"] if race else [">50K"]
    inputs = [name for name in TABLE.columns if name not in (private, task)]
    classes = {private: class_labels(TABLE, private, positive, "", "")}
    u, test_u = ((records[private] == positive).astype(int) for records in (PUBLIC, TEST))
    y, test_y = (np.isin(records[task], wanted).astype(int) for records in (PUBLIC, TEST))
    task_classes = np.isin(raw_columns(TABLE, [task], np.arange(TABLE.rows))[task], wanted).astype(int)
    budget = 0.9 if recipe == "paper" else 0.6

    def job(seed: int) -> Job:
        plan = Plan(recipe, [budget], budget, max_leak=None, features=16, steps=3000, seed=seed)
        return Job(TABLE, inputs, classes, task_classes, plan)

    for seed in seeds:
        stated = job(seed).publish_one(folder, judged=not two_releases)
        release = load(stated["export"])
        if two_releases:
            other = load(job(seed + 1).publish_one(folder, judged=False)["export"])
            for name, later in (("An edit", release), ("A second version", other)):
                pairs = (twice(release, later, edit=later is release, same=same) for same in (True, False))
                print_row(f"`{recipe}`", name, *(f"{auc(test_u, network(x, u, 8)):.3f}" for x in pairs))
            continue
        attackers = network(release, u, 40), trees(release, u, 4), trees_on_new_rows(release, test_u)
        task_auc = max(auc(test_y, network(release, y, 3)), auc(test_y, trees(release, y, 1)))
        figures = stated["attacker_auc"], *(auc(test_u, scores) for scores in attackers), task_auc
        print_row(f"`{recipe}`", seed, *(f"{figure:.3f}" for figure in figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("recipes", help="bottleneck, transport or paper, with commas between several")
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--race", action="store_true")
    parser.add_argument("--twice", action="store_true")
    arguments = parser.parse_args()
    if arguments.twice:
        print_header("Recipe", "The second release", "One seed", "Two seeds")
    else:
        print_header("Recipe", "Seed", "Stated", "Network", "Trees", "Trees on new rows", "Task")
    for name in arguments.recipes.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            main(name, arguments.seeds, arguments.race, arguments.twice, Path(scratch))
