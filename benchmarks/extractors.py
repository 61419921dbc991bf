"""Exported extractors, against attackers that share no code with the judge.

python benchmarks/extractors.py adult RECIPES SEED...   # Hide sex, predict income.
python benchmarks/extractors.py backbones SEED...       # Reviews and faces. It draws docs/trade-off.svg.
python benchmarks/extractors.py commands                # The wall clock, from a file to an export.

Embeddings are kept in build/, since they take longer than all the rest.
"""

import csv
import gzip
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import keras
import numpy as np
import public_data
import tensorflow as tf
from markdown_table import print_header, print_row
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from tf_labelguard import tiprdc
from tf_labelguard._base._html import svg
from tf_labelguard.tabular import split_rows
from tf_labelguard.tiprdc import _encodings, baselines

DATA, ROOT = Path(os.environ["LABELGUARD_DATA"]), Path(__file__).parent.parent
RNG = np.random.default_rng(0)
Release = Callable[[np.ndarray], np.ndarray]  # From row numbers to features, with fresh noise.


def exported(path: Path, records: Mapping[str, np.ndarray]) -> Release:
    model = tf.saved_model.load(path)

    def release(rows: np.ndarray) -> np.ndarray:
        function = model.signatures["serving_default"]
        given = {name: x[rows] for name, x in records.items()}
        given["noise_seed"] = RNG.integers(1, 2**63, (len(rows), 2))
        specs = function.structured_input_signature[1]
        arrays = {name: given[spec.name].astype(spec.dtype.as_numpy_dtype) for name, spec in specs.items()}
        return function(**{name: tf.constant(x) for name, x in arrays.items()})["features"].numpy()

    return release


def network(release: Release, labels: np.ndarray, known: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Its scores after each of several lengths of training. The attacker is granted the best of them."""
    rows, tested = np.resize(known, max(len(known), 4096)), release(scored)
    mean, deviation = tested.mean(0), tested.std(0) + 1e-3
    model, scores = MLPClassifier((96, 64), batch_size=256, learning_rate_init=2e-3, random_state=0), []
    for epoch in range(1, 25):
        model.partial_fit((release(rows) - mean) / deviation, labels[rows], classes=[0, 1])
        if epoch in (3, 8, 24):
            scores.append(model.predict_proba((tested - mean) / deviation)[:, 1])
    return np.array(scores)


def trees(release: Release, labels: np.ndarray, known: np.ndarray, scored: np.ndarray) -> np.ndarray:
    rows = np.resize(known, max(len(known), min(4 * len(known), 8192)))
    model = HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=15, max_bins=63, early_stopping=False)
    return model.fit(release(rows), labels[rows]).predict_proba(release(scored))[None, :, 1]


def attacker_and_task(
    release: Release, u: np.ndarray, y: np.ndarray, seen: np.ndarray, unseen: np.ndarray
) -> list[float]:
    """AUCs on rows that the extractor never saw. Attackers learn from its rows, or from folds of those."""
    scored, aucs = np.tile(unseen, 4 if len(unseen) < 5000 else 1), []
    fold = np.resize(np.arange(len(unseen)) % 3, len(scored))
    for learner in (network, trees):
        by_fold = [learner(release, u, np.unique(scored[fold != k]), scored[fold == k]) for k in range(3)]
        aucs += [roc_auc_score(u[scored[np.argsort(fold, kind="stable")]], x) for x in np.hstack(by_fold)]
        aucs += [roc_auc_score(u[scored], x) for x in learner(release, u, seen, scored)]
    known, tested = release(seen), release(scored)
    mean, deviation = known.mean(0), known.std(0) + 1e-3
    models = LogisticRegression(C=0.1, max_iter=500), HistGradientBoostingClassifier(max_iter=60, max_bins=63)
    fitted = (model.fit((known - mean) / deviation, y[seen]) for model in models)
    tasks = (
        roc_auc_score(y[scored], model.predict_proba((tested - mean) / deviation)[:, 1]) for model in fitted
    )
    return [max(aucs), max(tasks)]


def adult_figures(path: Path) -> list[float]:
    """The rows of adult.test are the unseen ones."""
    names, files = list(public_data.adult().columns), []
    for name in ("adult.data.gz", "adult.test.gz"):
        with gzip.open(DATA / name, "rt") as file:
            files.append([row for row in csv.reader(file, skipinitialspace=True) if len(row) == len(names)])
    records = dict(zip(names, np.char.rstrip(np.vstack(files).T, "."), strict=True))
    u, y = (records["sex"] == "Male").astype(int), (records["income"] == ">50K").astype(int)
    return attacker_and_task(exported(path, records), u, y, *np.split(np.arange(len(u)), [len(files[0])]))


def adult(recipes: str, seeds: list[int], folder: str) -> None:
    print_header("Recipe", "Seed", "Stated", "Attacker", "Task", "Stated for two versions")
    for recipe in recipes.split(","):
        for seed in seeds:
            budgets = {"bottleneck": [0.6], "paper": [0.9]}.get(recipe)
            options = {"recipe": recipe, "budgets": budgets, "max_leak": 1, "seed": seed, "verbose": False}
            made = tiprdc.train(public_data.adult(), folder, private="sex", task="income", **options)
            twice = made.result["repeats"]["two_versions"]["attacker_auc"]
            figures = made.result["attacker_auc"], *adult_figures(made.path), twice
            print_row(f"`{recipe}`", seed, *(f"{figure:.3f}" for figure in figures))


def reviews(_: str) -> tuple[list[str], list[bool], list[bool]]:
    with gzip.open(DATA / "clothing-reviews.csv.gz", "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["Review Text"]][:5000]
    dresses = [row["Department Name"] == "Dresses" for row in rows]
    return [row["Review Text"] for row in rows], dresses, [row["Recommended IND"] == "1" for row in rows]


def faces(folder: str) -> tuple[list[Path], list[bool], list[bool]]:
    with tarfile.open(DATA / "cmu-faces.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    paths = sorted(Path(folder).glob("faces/*/*_2.pgm"))
    return paths, ["sunglasses" in path.name for path in paths], ["_left_" in path.name for path in paths]


def embedded(name: str, folder: str) -> dict[str, np.ndarray]:
    if not (path := ROOT / "build" / f"{name}.npz").exists():
        cells, u, y = {"reviews": reviews, "faces": faces}[name](folder)
        encoding = _encodings.encode_by_backbone("x", cells, np.arange(len(u)), None, verbose=True)
        path.parent.mkdir(exist_ok=True)
        np.savez(path, x=encoding.unprotected, u=u, y=y)
    return dict(np.load(path))


def compared(data: Mapping[str, np.ndarray], seed: int, folder: str) -> tuple[dict[str, list[float]], dict]:
    """The baselines get what the extractor gets, the leading components, scaled to run from 0 to 1."""
    made = tiprdc.train(data, folder, private="u", task="y", embeddings="x", seed=seed, verbose=False)
    seen, *held_out = split_rows(np.random.default_rng(seed).permutation(len(data["x"])))
    x = np.asarray(made.release.preprocessing.projection(data["x"]))
    x = (x - x.min()) / np.ptp(x)
    keras.utils.set_random_seed(seed)
    codes = baselines.encoder(x, seen)

    def fresh(baseline: Callable[..., np.ndarray], *given: np.ndarray) -> Release:
        draws = np.stack([baseline(*given, seed=draw) for draw in range(32)])
        return lambda rows: draws[RNG.integers(len(draws), size=len(rows)), rows]

    releases = {
        "Backbone": x.__getitem__,
        "Noisy": fresh(baselines.noisy, x),
        "DP": fresh(baselines.dp, x, seen),
        "Encoder": codes.__getitem__,
        "Hybrid": fresh(baselines.hybrid, codes, seen),
        "TIPRDC": exported(made.path, {"x": data["x"]}),
    }
    rows = data["u"].astype(int), data["y"].astype(int), seen, np.concatenate(held_out)
    return {name: attacker_and_task(release, *rows) for name, release in releases.items()}, made.result


def backbones(seeds: list[int], folder: str) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    print_header("Data", "Features", "Attacker", "Task", "Stated", "Gain kept")
    for name, axes in zip(("reviews", "faces"), figure.subplots(1, 2), strict=True):
        data = embedded(name, folder)
        tables, results = zip(*(compared(data, seed, folder) for seed in seeds), strict=True)
        for features in tables[0]:
            leaks, tasks = np.array([table[features] for table in tables]).T
            cells = [f"{leaks.mean():.2f}", f"{tasks.mean():.2f}", "", ""]
            if features == "TIPRDC":
                whole = np.maximum(
                    [table["Backbone"][1] for table in tables], [r["raw"]["task_auc"] for r in results]
                )
                cells = [", ".join(f"{x:.3f}" for x in each) for each in (leaks, tasks)]
                cells.append(
                    ", ".join("{attacker_auc:.3f} ± {standard_error:.3f}".format(**r) for r in results)
                )
                cells.append(", ".join(f"{x:.0%}" for x in (tasks - 0.5) / (whole - 0.5)))
            print_row(name.capitalize(), features, *cells)
            axes.plot(leaks.mean(), tasks.mean(), "D" if features == "TIPRDC" else "s", label=features)
        sweeps = [[[p["budget"], p["attacker_auc"], p["task_auc"]] for p in r["sweep"]] for r in results]
        sweep = np.mean(sweeps, 0)
        axes.plot(*sweep.T[1:], ".-", color="grey", label="TIPRDC by λ, on validation rows")
        for budget, *point in sweep:
            axes.annotate(f"{budget:g}", point, (4, -11), textcoords="offset points", color="grey")
        axes.set(title=name.capitalize(), xlabel="Attacker's AUC", ylabel="Task AUC", xlim=(0.48, 1.01))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    (ROOT / "docs" / "trade-off.svg").write_text(svg(figure))


def commands(folder: str) -> None:
    """The faces are copied to make 5,000 files. An attacker learns copies by heart, so no leak is refused."""
    paths, glasses, left = (np.resize(column, 5000) for column in faces(folder))
    paths = [shutil.copy(path, f"{folder}/{row}.pgm") for row, path in enumerate(paths)]
    adult_columns = {name: column.array.to_pylist() for name, column in public_data.adult().columns.items()}
    runs = {
        "5,000 reviews": (dict(zip("xuy", reviews(folder), strict=True)), "--text x --private u --task y"),
        "5,000 images": (
            {"x": paths, "u": glasses, "y": left},
            "--image x --private u --task y --max-leak 0.99",
        ),
        "Adult": (adult_columns, "--private sex --task income"),
    }
    print_header("File", "Seconds")
    for name, (columns, flags) in runs.items():
        with open(f"{folder}/rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        command = f"-m tf_labelguard extractor train {folder}/rows.csv --out {folder}/out {flags}"
        start = time.perf_counter()
        subprocess.run([sys.executable, *command.split()], check=True, stdout=sys.stderr)
        print_row(name, f"{time.perf_counter() - start:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "adult":
            adult(sys.argv[2], [*map(int, sys.argv[3:])], scratch)
        elif sys.argv[1] == "commands":
            commands(scratch)
        else:
            backbones([*map(int, sys.argv[2:])], scratch)
