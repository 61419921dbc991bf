"""Data and models that several test modules share."""

import csv
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

TESTS = Path(__file__).parent
KERAS = tuple(map(int, version("keras").split(".")[:2]))


def long(*values):
    """Parameters that only `make test-long` runs."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def reference_cases():
    """sumKL problems, each with its least noise power."""
    with (TESTS / "core" / "sum_kl_cases.csv").open() as file:
        rows = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    return [({**row, "dim": int(row["dim"])}, power) for row in rows for power in [row.pop("least_power")]]


def reached(case, negative_along, negative_across, positive_along, positive_across):
    """The sumKL and power of a solution, from the definition."""
    u, v, c, p = (case[k] for k in ("negative_variance", "positive_variance", "mean_gap_sq", "positive_rate"))
    others = case["dim"] - 1
    a, b, e, f = u + negative_along, v + positive_along, u + negative_across, v + positive_across
    across = others * (e - f) ** 2 / (e * f) if others and e != f else 0
    power = p * (positive_along + others * positive_across) + (1 - p) * (
        negative_along + others * negative_across
    )
    return (across + (a - b) ** 2 / (a * b) + c / a + c / b) / 2, power


def leaky_batch(rows=1024, width=16, rate=0.2, seed=0, positives=None):
    """Gradients `(p - y) J` that lie near a few directions, as real ones do, and their labels."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(12345)
    labels = rng.random(rows) < rate if positives is None else rng.permutation(rows) < positives
    jacobian = fixed.normal(size=width) + 0.3 * rng.normal(size=(rows, 3)) @ fixed.normal(size=(3, width))
    predictions = rate * rng.uniform(0.5, 1.5, rows)
    return ((predictions - labels)[:, None] * jacobian).astype(np.float32), labels.astype(np.float32)


def folded_auc(labels, scores):
    auc = roc_auc_score(np.ravel(labels), scores)
    return max(auc, 1 - auc)


def norm_leak(gradients, labels):
    rows = np.asarray(gradients).astype(np.float64).reshape(len(labels), -1)
    return folded_auc(labels, np.linalg.norm(rows, axis=1))


def run_python(code, **environment):
    """Runs `code` in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
