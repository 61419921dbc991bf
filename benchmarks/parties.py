"""The parties over loopback: their speed, their memory on large files, and the cost of an intersection.

python benchmarks/parties.py speed
python benchmarks/parties.py scale 2000000 20000000
python benchmarks/parties.py intersection 1000000
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import runpy
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from markdown_table import print_header, print_row
from timing import ratio, take_turns

import tf_labelguard as lg
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.reference import WideAndDeep, click_log
from tf_labelguard.tabular import raw_columns

BATCH, STEPS = 4096, 20
ROWS = np.arange(BATCH * STEPS * 5 // 4 - 1000)  # So that the training rows fill STEPS batches.
SPAWN = multiprocessing.get_context("spawn")
PART_ROWS = 500_000
SMALL_MODEL = """
import keras

def build():
    site, bid = keras.Input([], dtype="int64", name="site"), keras.Input([1], name="bid")
    features = keras.layers.Concatenate()([keras.layers.Embedding(1000, 4)(site), bid])
    cut = keras.layers.Dense(8, "relu", name="cut")(features)
    return keras.Model([site, bid], keras.layers.Dense(1)(cut))
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def columns_of(partner: int, partners: int) -> list[str]:
    return [name for name in click_log(10, 0).columns if name != "click"][partner::partners]


def connection(folder: Path, name: str, port: int) -> dict[str, Any]:
    tls = lg.parties.Tls(ca=folder / "ca.pem", certificate=folder / f"{name}.pem", key=folder / f"{name}.key")
    return {"ids": "id", "tls": tls, "out": folder / name, "address": f"127.0.0.1:{port}", "timeout": 3600}


def serve(folder: Path, port: int, partners: int) -> None:
    data = {"id": ROWS, "click": click_log(len(ROWS), 0).columns["click"].values}
    options = {"guard": "sum-kl", "epochs": 1000, "batch_size": BATCH, "partners": partners}
    options |= {
        "peer": [f"partner{index}" for index in range(partners)],
        **connection(folder, "active", port),
    }
    lg.parties.serve(WideAndDeep(), data, label="click", **options)


def connect(folder: Path, port: int, partner: int, partners: int, turns: Connection) -> None:
    """The first partner waits for its turn after each STEPS steps, and so do all the others with it."""

    def pause(step: int, steps: int) -> None:
        if partner == 0 and step % STEPS == 0:
            turns.send(None)
            turns.recv()

    data = {"id": ROWS, **raw_columns(click_log(len(ROWS), 0), columns_of(partner, partners), ROWS)}
    lg.parties.connect(WideAndDeep(), data, on_step=pause, **connection(folder, f"partner{partner}", port))


def delay(port: int, target: int, seconds: float) -> None:
    """A forwarder that holds all bytes for `seconds` in each direction, with no limit on their rate."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        waiting: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await waiting.get()
                await asyncio.sleep(due - time.monotonic())
                writer.write(data)

        delivery = asyncio.create_task(deliver())
        while data := await reader.read(2**22):
            waiting.put_nowait((time.monotonic() + seconds, data))
        delivery.cancel()
        writer.close()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target, limit=2**22)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def listen() -> None:
        await (await asyncio.start_server(accept, "127.0.0.1", port, limit=2**22)).serve_forever()

    asyncio.run(listen())


@contextlib.contextmanager
def split_model(partners: int, round_trip: float) -> Iterator[Callable[[], None]]:
    """Yields a function that lets the parties take STEPS steps."""
    with tempfile.TemporaryDirectory() as name:
        folder, port, (ours, theirs) = Path(name), free_port(), SPAWN.Pipe()
        make = runpy.run_path(str(Path(__file__).parents[1] / "examples/certificates.py"))[
            "make_certificates"
        ]
        make(folder, ["active", *(f"partner{index}" for index in range(partners))])
        front = free_port() if round_trip else port
        jobs = [
            (serve, folder, port, partners),
            *((connect, folder, front, each, partners, theirs) for each in range(partners)),
        ]
        jobs += [(delay, front, port, round_trip / 2)] if round_trip else []
        processes = [SPAWN.Process(target=job, args=arguments, daemon=True) for job, *arguments in jobs]

        def take_steps() -> None:
            ours.send(None)
            ours.recv()

        try:
            for process in processes:
                process.start()
            ours.recv()
            for _ in range(5):  # Up to the first checkpoint, after which the record reuses its files.
                take_steps()
            yield take_steps
        finally:
            for process in processes:
                process.kill()
                process.join()


def joined_model(partners: int) -> Callable[[], object]:
    """The same halves and guard in one `fit`."""
    log, model = click_log(len(ROWS), 0), WideAndDeep()
    inputs, cuts, arrays = [], [], []
    for partner in range(partners):
        encoding = Encoding.for_partner([log], columns_of(partner, partners), log.rows)
        half, encoded = encoding.half(model), encoding.encode(log)
        half.model.name = f"partner_{partner}"
        own = [keras.Input(x.shape[1:], dtype=x.dtype) for x in half.model.inputs]
        inputs += own
        cuts.append(half.model(own))
        arrays += [encoded[name] for name in half.names]
    head = (
        Encoding.for_head(lambda: [], [], log.rows, positive_rate=0.05).half(model, partners=partners).model
    )
    joined = lg.SplitModel(keras.Model(inputs, cuts if partners > 1 else cuts[0]), head, guard="sum-kl")
    joined.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    rows = np.arange(BATCH * STEPS).reshape(STEPS, -1)
    batches = tuple(array[rows] for array in arrays), log.columns["click"].values[rows]
    dataset = tf.data.Dataset.from_tensor_slices(batches).cache()
    return lambda: joined.fit(dataset, verbose=0, shuffle=False)


def speed(options: argparse.Namespace) -> None:
    print_header("Partners", "Round trip, ms", "Joined, steps a second", "Split, steps a second", "Ratio")
    for partners in options.partners:
        joined = joined_model(partners)
        for round_trip in options.round_trips:
            with split_model(partners, round_trip / 1000) as split:
                seconds = take_turns({"joined": joined, "split": split}, options.rounds)
            rates = (f"{STEPS / np.median(values):.1f}" for values in seconds.values())
            print_row(str(partners), str(round_trip), *rates, ratio(seconds["joined"], seconds["split"]))


def write_parts(folder: Path, rows: int) -> None:
    for start in range(0, rows, PART_ROWS):
        rng, ids = np.random.default_rng(start), np.arange(start, min(start + PART_ROWS, rows))
        sides = {
            "passive": {"id": ids, "site": ids % 1000, "bid": rng.random(len(ids))},
            "active": {"id": ids, "bought": rng.random(len(ids)) < ids % 1000 / 5000},
        }
        for side, columns in sides.items():
            (folder / side).mkdir(exist_ok=True)
            pq.write_table(pa.table(columns), folder / side / f"part-{start}.parquet")


def scale(options: argparse.Namespace) -> None:
    print_header("Rows", "Party", "Peak, MB", "Processor seconds")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            write_parts(Path(name), rows)
            Path(name, "model.py").write_text(SMALL_MODEL)
            address = f"127.0.0.1:{free_port()}"
            both = ["--id=id", "--plaintext", "--timeout=3600", "--model=model.py:build", "--cut=cut"]
            own = {
                "active": [f"--listen={address}", "--label=bought", "--epochs=1", "--batch-size=8192"],
                "passive": [f"--connect={address}"],
            }
            command = [sys.executable, "-m", "tf_labelguard", "party"]
            processes = {
                side: subprocess.Popen(
                    [*command, side, side, *both, *flags], cwd=name, stdout=subprocess.DEVNULL
                )
                for side, flags in own.items()
            }
            for side, process in processes.items():
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    sys.exit(f"The {side} party failed.")
                print_row(
                    f"{rows:,}",
                    side,
                    f"{usage.ru_maxrss / 1024:,.0f}",
                    f"{usage.ru_utime + usage.ru_stime:.0f}",
                )


def intersection(options: argparse.Namespace) -> None:
    """Of two sets that overlap by 90%, without a network."""
    count, start, sent = options.ids, time.process_time(), 0
    sides = [
        Intersection(np.arange(count, dtype="<u8") + first, count, secrets.token_bytes(32))
        for first in (0, count // 10)
    ]
    for one, other in (sides, sides[::-1]):
        for chunk in range(one.chunks):
            offer = one.offer(chunk)
            one.accept(chunk, answer := other.answer(chunk, offer))
            sent += len(offer) + len(answer)
    assert all(np.array_equal(side.common(), np.arange(count // 10, count)) for side in sides)
    print_header("IDs a side", "Processor seconds, both sides", "Sent, MB")
    print_row(f"{count:,}", f"{time.process_time() - start:.0f}", f"{sent / 1e6:.0f}")


if __name__ == "__main__":
    tables = (parser := argparse.ArgumentParser()).add_subparsers(required=True)
    (table := tables.add_parser("speed")).set_defaults(run=speed)
    table.add_argument("--partners", type=int, nargs="+", default=[1, 3])
    table.add_argument("--round-trips", type=int, nargs="+", default=[0, 30], help="in milliseconds")
    table.add_argument("--rounds", type=int, default=15)
    (table := tables.add_parser("scale")).set_defaults(run=scale)
    table.add_argument("rows", type=int, nargs="+")
    (table := tables.add_parser("intersection")).set_defaults(run=intersection)
    table.add_argument("ids", type=int)
    (arguments := parser.parse_args()).run(arguments)
