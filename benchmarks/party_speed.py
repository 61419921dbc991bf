"""Two processes over loopback, with mutual TLS and the reply record, against the joined model."""

import multiprocessing
import runpy
import tempfile
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from markdown_table import print_header, print_row
from timing import ratio, take_turns

import tf_labelguard as lg
from tf_labelguard import reference
from tf_labelguard.cli._party_halves import active_half, passive_half
from tf_labelguard.tabular import Encoder, raw_columns

BATCH, STEPS, ROUNDS = 4096, 20, 30
LOG = reference.click_log(BATCH * STEPS * 5 // 4 - 1000, 0)  # So that the training rows fill STEPS batches.
FEATURES, ROWS = [name for name in LOG.columns if name != "click"], np.arange(LOG.rows)
REFERENCE = Namespace(model=None, cut=[], shadow_inputs=[], seed=None)


def connection(folder: Path, side: str) -> dict[str, Any]:
    tls = lg.parties.Tls(ca=folder / "ca.pem", certificate=folder / f"{side}.pem", key=folder / f"{side}.key")
    return {"ids": "id", "tls": tls, "out": folder / side}


def active(folder: Path, ports: multiprocessing.Queue) -> None:
    data, options = {"id": ROWS, "click": LOG.columns["click"].values}, connection(folder, "active")
    options |= {"guard": "sum-kl", "epochs": 1000, "batch_size": BATCH, "peer": "passive"}
    options |= active_half(REFERENCE)
    lg.parties.serve(data=data, label="click", address="127.0.0.1:0", on_listen=ports.put, **options)


def joined_model() -> tuple[keras.Model, tf.data.Dataset]:
    theirs, own = (
        reference.Side(encoder.transform(LOG), encoder.vocabulary_size, LOG.rows)
        for encoder in (Encoder.fit(LOG, names, ROWS) for names in (FEATURES, []))
    )
    recipe = reference.Recipe()
    model = lg.SplitModel(
        reference.build_partner(theirs, recipe), reference.build_head(own, recipe), guard="sum-kl"
    )
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    rows = np.arange(BATCH * STEPS).reshape(STEPS, -1)
    batches = (theirs.features.ids[rows], theirs.features.numeric[rows]), LOG.columns["click"].values[rows]
    return model, tf.data.Dataset.from_tensor_slices(batches).cache()


def main(folder: Path) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "examples/certificates.py"))["make_certificates"](folder)
    context = multiprocessing.get_context("spawn")
    (process := context.Process(target=active, args=[folder, ports := context.Queue()], daemon=True)).start()
    joined, dataset = joined_model()
    may_train, has_trained = threading.Semaphore(0), threading.Semaphore(0)

    def pause(step: int, steps: int) -> None:
        if step % STEPS == 0:
            has_trained.release()
            may_train.acquire()

    def split() -> None:
        may_train.release()
        has_trained.acquire()

    options = {**connection(folder, "passive"), **passive_half(REFERENCE), "on_step": pause}
    options |= {
        "data": {"id": ROWS, **raw_columns(LOG, FEATURES, ROWS)},
        "address": f"127.0.0.1:{ports.get()}",
    }
    threading.Thread(target=lg.parties.connect, kwargs=options, daemon=True).start()
    has_trained.acquire()
    for _ in range(5):  # Up to the first checkpoint, after which the record reuses its files.
        split()
    seconds = take_turns(
        {"joined": lambda: joined.fit(dataset, verbose=0, shuffle=False), "split": split}, ROUNDS
    )
    process.kill()
    print_header(
        "The joined model's step, ms", "Two parties' step, ms", "Their speed over the joined model's"
    )
    steps = (f"{np.median(values) / STEPS * 1e3:.0f}" for values in seconds.values())
    print_row(*steps, ratio(seconds["joined"], seconds["split"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
