"""`labelguard party` on large generated Parquet parts: each side's peak memory and time.

python benchmarks/party_scale.py 2000000 20000000
python benchmarks/party_scale.py 1000000 --match intersect
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from markdown_table import print_header, print_row

PART_ROWS = 500_000
MODEL = """
import keras

def build():
    site, bid = keras.Input([], dtype="int64", name="site"), keras.Input([1], name="bid")
    features = keras.layers.Concatenate()([keras.layers.Embedding(1000, 4)(site), bid])
    cut = keras.layers.Dense(8, "relu", name="cut")(features)
    return keras.Model([site, bid], keras.layers.Dense(1)(cut))
"""


def write_parts(folder: Path, rows: int, shift: int) -> None:
    """The passive party's IDs are shifted by `shift`."""
    for start in range(0, rows, PART_ROWS):
        rng, ids = np.random.default_rng(start), np.arange(start, min(start + PART_ROWS, rows))
        site = (ids + shift) % 1000
        sides = {
            "passive": {"id": ids + shift, "site": site, "bid": rng.random(len(ids))},
            "active": {"id": ids, "bought": rng.random(len(ids)) < ids % 1000 / 5000},
        }
        for side, columns in sides.items():
            (folder / side).mkdir(exist_ok=True)
            pq.write_table(pa.table(columns), folder / side / f"part-{start}.parquet")


def run(folder: Path, rows: int, options: argparse.Namespace) -> dict[str, float]:
    write_parts(folder, rows, rows // 10 if options.match != "exact" else 0)
    (folder / "model.py").write_text(MODEL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    both = ["--id=id", "--plaintext", "--timeout=3600", f"--match={options.match}"]
    both += [] if options.reference else ["--model=model.py:build", "--cut=cut"]
    training = ["--label=bought", "--epochs=1", "--batch-size=8192", f"--guard={options.guard}"]
    commands = {"active": [f"--listen={address}", *training], "passive": [f"--connect={address}"]}
    started, peaks = time.monotonic(), {}
    processes = {
        side: subprocess.Popen(
            [sys.executable, "-m", "tf_labelguard", "party", side, side, *both, *own],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        for side, own in commands.items()
    }
    for side, process in processes.items():
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"The {side} party failed.")
        peaks[side], processor = usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime
        elapsed = time.monotonic() - started
        print_row(f"{rows:,}", side, f"{peaks[side]:,.0f}", f"{processor:.0f}", f"{elapsed:.0f}")
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--match", default="exact")
    parser.add_argument("--guard", default="label-dp:1")
    parser.add_argument(
        "--reference", action="store_true", help="the reference model, in place of a small one"
    )
    arguments, found = parser.parse_args(), []
    print_header("Rows", "Party", "Peak, MB", "Processor seconds", "Seconds")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            found.append(run(Path(name), count, arguments))
    for side in found[0] if len(found) > 1 else ():
        print(f"{side}: {found[-1][side] / found[0][side]:.2f} times the memory")
