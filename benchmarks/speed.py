"""Speed ratios, each from contenders that take turns: `speed.py [targets|ops|memory|solver|growth]...`."""

import ctypes
import functools
import os
import re
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from fit_turns import seconds_a_step
from markdown_table import print_header, print_row
from reference_steps import endless_fit
from reports_way import reports_way
from timing import ratio, take_turns

import tf_labelguard as lg
from tf_labelguard.ops._distance_correlation import penalty as distance_correlation_penalty

Op = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
OPS: dict[str, Op] = {
    "copy": lambda gradients, _: tf.raw_ops.DeepCopy(x=gradients),
    "stock noise": lambda gradients, _: gradients + tf.random.normal(tf.shape(gradients)),
    "report's way": reports_way,
    "sumKL": lg.ops.sum_kl_noise,
    "max-norm": lg.ops.max_norm_noise,
}


def batch(rows: int, width: int = 128, rate: float = 0.25) -> tuple[tf.Tensor, tf.Tensor]:
    rng = np.random.default_rng(0)
    labels = (rng.permutation(rows) < rate * rows).astype(np.float32)
    gradients = (rate - labels[:, None]) * rng.normal(1, 0.3, (rows, width)).astype(np.float32)
    return tf.constant(gradients), tf.constant(labels)


def in_graph(op: Op, inputs: tuple[tf.Tensor, tf.Tensor], count: int) -> Callable[[], object]:
    """Calling a `tf.function` costs more than a small op, so one call runs it `count` times in a row."""

    @tf.function(autograph=False)
    def run(gradients: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        done = gradients
        for _ in range(count):
            with tf.control_dependencies([done]):
                done = op(gradients, labels)
        return done

    return functools.partial(run.get_concrete_function(*inputs), *inputs)


def op_seconds(names: list[str], rows: int, width: int = 128, rate: float = 0.25) -> dict[str, np.ndarray]:
    inputs, count = batch(rows, width, rate), max(2, min(40, 2**24 // (rows * width)))
    counts = {name: 2 if name == "report's way" else count for name in names}
    turns = take_turns({name: in_graph(OPS[name], inputs, counts[name]) for name in names}, 21)
    return {name: seconds / counts[name] for name, seconds in turns.items()}


def milliseconds(seconds: np.ndarray) -> str:
    return np.format_float_positional(np.median(seconds) * 1e3, 3, fractional=False, trim="-")


def ops() -> None:
    titles = "Times faster than stock noise", "Times faster than the report's way", "Max-norm, in copies"
    print_header("Batch", "Positives", "sumKL, ms", *titles)
    pairs = (("stock noise", "sumKL"), ("report's way", "sumKL"), ("max-norm", "copy"))
    for rows, width in ((1024, 128), (8192, 128), (65536, 128), (8192, 16)):
        for rate in (0.25, 0.01):
            each = op_seconds([*OPS], rows, width, rate)
            ratios = (ratio(each[top], each[bottom]) for top, bottom in pairs)
            print_row(f"{rows:,} by {width}", f"{rate:.0%}", milliseconds(each["sumKL"]), *ratios)


def growth() -> None:
    for name in ("copy", "sumKL", "max-norm"):
        for rows in (1024, 8192):
            small, large = take_turns(
                {n: in_graph(OPS[name], batch(n), 10) for n in (rows, 10 * rows)}, 15
            ).values()
            print(f"{name}, ten times {rows} rows: {ratio(large, small)}")


def solver() -> None:
    problem = {"negative_variance": 1, "positive_variance": 9, "dim": 128, "mean_gap_sq": 500}
    solve = functools.partial(lg.solve_sum_kl, **problem, positive_rate=0.1, sum_kl=0.16)
    print(f"solve_sum_kl, called from Python: {np.median(timeit.repeat(solve, number=1000)) * 1e3:.1f} us")


def memory() -> None:
    """The growth of the process's peak resident memory over one sumKL op (Linux)."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    for rows in (200_000, 2_000_000):
        gradients, labels = batch(rows)
        lg.ops.sum_kl_noise(*batch(1024))  # Warms up, and lets TensorFlow free what it was holding.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = peak()
        size = tf.size(lg.ops.sum_kl_noise(gradients, labels)).numpy() * 4
        print(f"peak memory grows by {(peak() - before) / size:.3f} times the output's {size >> 20} MiB")


def compare(what: str, seconds: np.ndarray, base: np.ndarray) -> None:
    print_row(what, milliseconds(seconds), milliseconds(base), ratio(seconds, base))


def op_with_avx2() -> None:
    with mock.patch.dict(os.environ, LABELGUARD_ISA="avx2"):
        for rows in (1024, 8192):
            each = op_seconds(["stock noise", "sumKL"], rows)
            compare(f"Stock noise over the sumKL op with AVX2, at {rows:,} by 128", *each.values())


def steps() -> None:
    fits = {guard: endless_fit(guard) for guard in ("none", "sum-kl", "label-dp")}
    fits["monitored"] = endless_fit("sum-kl", monitored=True)
    seconds = seconds_a_step(fits, rounds=15, round_steps=100)
    compare("A step with sumKL over an unguarded one", seconds["sum-kl"], seconds["none"])
    compare("The same with the monitor too", seconds["monitored"], seconds["none"])
    compare("A step with label DP over an unguarded one", seconds["label-dp"], seconds["none"])


def xla_steps() -> None:
    fits = {guard: endless_fit(guard, jit=True) for guard in ("none", "sum-kl", "max-norm")}
    seconds = seconds_a_step(fits, rounds=15, round_steps=50)
    compare("Under XLA, a step with sumKL over an unguarded one", seconds["sum-kl"], seconds["none"])
    compare("The same with max-norm", seconds["max-norm"], seconds["none"])


def monitor_steps() -> None:
    cases = {"under XLA at batch 16,384": {"jit": True, "rows": 16384}, "at width 2,048": {"width": 2048}}
    for name, options in cases.items():
        fits = {str(on): endless_fit("sum-kl", monitored=on, **options) for on in (True, False)}
        seconds = seconds_a_step(fits, rounds=6, round_steps=100)
        compare(f"A sumKL step with the monitor over one without, {name}", *seconds.values())


def distance_correlation() -> None:
    @tf.function(autograph=False)
    def gradient(rows: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.gradients(distance_correlation_penalty(rows, tf.stack([1 - labels, labels], 1)), rows)

    turns = {str(rows): functools.partial(gradient, *batch(rows)) for rows in (65536, 6554)}
    compare(
        "Distance correlation with its gradient, at batch 65,536 over 6,554", *take_turns(turns, 9).values()
    )


PARTS = (op_with_avx2, steps, xla_steps, monitor_steps, distance_correlation)


def targets() -> None:
    print_header("What", "ms", "Over, ms", "Ratio")
    for part in PARTS:
        part()


if __name__ == "__main__":
    by_name = {part.__name__: part for part in (targets, ops, memory, solver, growth, *PARTS)}
    for chosen in sys.argv[1:] or ("targets", "ops", "memory", "solver", "growth"):
        by_name[chosen]()
