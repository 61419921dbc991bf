"""Two processes over loopback, with mutual TLS and the reply record, against the joined model."""

import multiprocessing
import runpy
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from timing import ratio, take_turns

import tf_labelguard as lg
from tf_labelguard._tls import Tls
from tf_labelguard.guards import parse as parse_guard
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._rows import Rows
from tf_labelguard.parties._run_active import ActiveRun, Terms
from tf_labelguard.parties._run_passive import greet, make_party, train_step
from tf_labelguard.parties._schedule import Schedule
from tf_labelguard.tabular import Column, Table, click_log

BATCH, STEPS = 4096, 20
LOG = click_log(BATCH * STEPS * 5 // 4, 0)
TABLE = Table(
    LOG.rows, {**LOG.columns, "id": Column.from_codes(np.arange(LOG.rows), map(str, range(LOG.rows)))}
)


def tls(folder: Path, side: str) -> Tls:
    return Tls(ca=folder / "ca.pem", certificate=folder / f"{side}.pem", key=folder / f"{side}.key")


def active(folder: Path, ports: multiprocessing.Queue) -> None:
    terms = Terms(parse_guard("sum-kl"), 1000, BATCH, 100, None)
    run = ActiveRun(Rows(TABLE, "id", []), LOG.columns["click"].values, terms, folder, "")
    run.serve("127.0.0.1:0", tls(folder, "active"), 300, ports.put, lambda *_: None)


def main(folder: Path) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "examples/certificates.py"))["make_certificates"](folder)
    context = multiprocessing.get_context("spawn")
    (process := context.Process(target=active, args=[folder, ports := context.Queue()], daemon=True)).start()

    task = lg.evaluate.Task.of(LOG, "click")
    blueprint = lg.reference.WideAndDeep().blueprint(task, task.split(0))
    joined = blueprint.assemble(guard="sum-kl")
    joined.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    batches = np.arange(BATCH * STEPS).reshape(STEPS, -1)
    ready = [(tuple(x[rows] for x in blueprint.inputs), task.labels[rows]) for rows in batches]
    dataset = tf.data.Dataset.from_tensor_slices(
        tf.nest.map_structure(lambda *x: np.stack(x), *ready)
    ).cache()

    rows = Rows(TABLE, "id", [name for name in LOG.columns if name != "click"])
    caller = Caller(f"127.0.0.1:{ports.get()}", tls(folder, "passive"), 300)
    plan = greet(caller, rows)
    schedule, steps = Schedule(plan, LOG.rows), iter(range(10**6))
    party = make_party(rows, schedule, 0)

    def split() -> None:
        for _ in range(STEPS):
            train_step(caller, plan, party, rows.inputs(schedule.rows(step := next(steps))), step)

    for _ in range(5):  # Up to the first checkpoint, after which the record reuses its files.
        split()
    seconds = take_turns(
        {"joined": lambda: joined.fit(dataset, verbose=0, shuffle=False), "split": split}, 15
    )
    process.kill()
    for name, values in seconds.items():
        print(f"{name}: {np.median(values) / STEPS * 1e3:.0f} ms, speed {ratio(seconds['joined'], values)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
