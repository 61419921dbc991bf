"""The memory of ten million first reports, and what keeping them on disk adds to a training step."""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import tf_labelguard as lg

IDS, BATCH, TURNS = 10_000_000, 1024, 400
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
    print(
        f"{statement.examples_by_look[0]:,} IDs: epsilon {statement.epsilon:g}, "
        f"and {peak_megabytes() - before:.0f} MB more at the peak"
    )


def protected(**options: object) -> lg.SplitModel:
    """The sizes of the reference model: three layers of 128 on each side."""
    x = inputs = keras.Input([128], name="x")
    for index in range(6):
        x = keras.layers.Dense(128, "relu", name=f"layer_{index}")(x)
    model = lg.protect(keras.Model(inputs, keras.layers.Dense(1)(x)), cut="layer_2", ids="id", **options)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def step_cost() -> None:
    """Every ID is new, so every step writes. The account is timed inside the step that it is part of."""
    model = protected(key_file=Path(folder.name) / "step.key")
    source, spent = model.guard._source, []
    record = source._on_host

    def timed(*arguments: object) -> np.ndarray:
        start = time.perf_counter()
        reports = record(*arguments)
        spent.append(time.perf_counter() - start)
        return reports

    source._on_host = timed
    features = {"x": rng.normal(size=(TURNS * BATCH, 128)).astype("float32"), "id": np.arange(TURNS * BATCH)}
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(features, rng.random(TURNS * BATCH) < 0.1, batch_size=BATCH, verbose=0, callbacks=[clock])
    steps = np.diff(ends)[20:]
    low, middle, high = statistics.quantiles(np.array(spent[21:]) / steps, n=4)
    print(
        f"Under fit the account takes {middle:.1%} of a step of {1e3 * np.median(steps):.1f} ms "
        f"(quartiles {low:.1%} to {high:.1%})"
    )
    spent.clear()
    for turn in range(TURNS, TURNS + 50):
        model.train_on_batch(
            {"x": features["x"][:BATCH], "id": turn * BATCH + np.arange(BATCH)}, np.zeros(BATCH)
        )
    print(f"One step at a time it also flushes the disk, and takes {1e3 * np.median(spent):.2f} ms")


memory()
step_cost()
