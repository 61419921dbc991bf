"""The memory of ten million first reports, and what keeping them on disk adds to a training step."""

import resource
import tempfile
from pathlib import Path

import keras
import numpy as np
from fit_turns import seconds_a_step
from markdown_table import print_header, print_row
from reference_steps import endless_fit
from timing import ratio

import tf_labelguard as lg

IDS = 10_000_000
rng = np.random.default_rng(0)
folder = tempfile.TemporaryDirectory()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory() -> None:
    head = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    party = lg.ActiveParty(head, guard="label-dp:1", key_file=Path(folder.name) / "many.key")
    cut, labels = np.zeros((50_000, 1), "float32"), rng.random(50_000) < 0.1
    party.train_step(cut, labels, ids=np.arange(len(labels)))
    before = peak_megabytes()
    for start in range(0, IDS, len(labels)):
        party.train_step(cut, labels, ids=start + np.arange(len(labels)))
    statement = party.privacy_statement()
    print_row(f"Epsilon after {statement.examples_by_look[0]:,} IDs", f"{statement.epsilon:g}")
    print_row("Growth of the peak memory over those IDs", f"{peak_megabytes() - before:.0f} MB")


def step_cost() -> None:
    """Every ID is new, so every step writes."""
    seconds = seconds_a_step(
        {
            "disk": endless_fit("label-dp", key_file=Path(folder.name) / "step.key"),
            "memory": endless_fit("label-dp"),
            "no ledger": endless_fit("label-dp", ledger_ids=0),
        },
        rounds=30,
        round_steps=50,
    )
    print_row(
        "A step with the account on disk, over one with it in memory",
        ratio(seconds["disk"], seconds["memory"]),
    )
    print_row("The same over one that keeps no first reports", ratio(seconds["disk"], seconds["no ledger"]))


print_header("What", "Measured")
memory()
step_cost()
