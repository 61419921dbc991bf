"""The peak memory of `labelguard evaluate` on generated rows in Criteo's layout: `large_table.py [ROWS]`."""

import resource
import subprocess
import sys
import tempfile
import time

import duckdb

# Six columns of nearly unique IDs, as a click log has, and twenty of 3 to 100,000 values.
LEVELS = [*[10**7] * 6, *(round(3 * 1.73**k) for k in range(20))]


def generate(path: str, rows: int) -> None:
    def uniform(salt: int) -> str:
        return f"(hash(i, {salt}) % 1000000007 / 1000000007)"

    counts = [
        f"CASE WHEN {uniform(k)} > 0.2 THEN pow(1000, {uniform(k + 50)})::INTEGER END" for k in range(13)
    ]
    ids = [
        f"printf('%08x', hash(pow({n}, {uniform(k + 100)})::BIGINT) % 4294967296)"
        for k, n in enumerate(LEVELS)
    ]
    label = f"({uniform(200)} < 0.5 * {uniform(50)})::INTEGER"
    columns = ", ".join([label, *counts, *ids])
    duckdb.sql(
        f"COPY (SELECT {columns} FROM range({rows}) AS t(i)) TO '{path}' (DELIMITER '\t', HEADER false)"
    )


with tempfile.TemporaryDirectory() as folder:
    generate(file := f"{folder}/train.txt", int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
    names = ",".join(["label", *(f"I{k}" for k in range(1, 14)), *(f"C{k}" for k in range(1, 27))])
    options = ["--label=label", f"--columns={names}", "--epochs=1", "--batch-size=8192", "--max-leak=0.75"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "tf_labelguard", "evaluate", file, "--guard=sum-kl", "--guard=label-dp"]
    subprocess.run([*command, *options], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(f"{time.perf_counter() - start:.0f} s, peak {peak / 1e9:.2f} GB")
