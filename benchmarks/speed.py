"""Every speed ratio, each from contenders that take turns: `speed.py [memory|solver|ops|growth|steps]...`."""

import ctypes
import functools
import re
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from reference_steps import STEPS, Unending, compiled, reference_batches
from reports_way import reports_way
from timing import ratio, take_turns

import tf_labelguard as lg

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


def ops() -> None:
    print("| Batch | Positives | sumKL, ms | Stock noise / sumKL | Report's way / sumKL | Max-norm / copy |")
    for rows, width in ((1024, 128), (8192, 128), (65536, 128), (8192, 16)):
        for rate in (0.25, 0.01):
            inputs, count = batch(rows, width, rate), max(2, min(40, 2**24 // (rows * width)))
            counts = {name: 2 if name == "report's way" else count for name in OPS}
            turns = take_turns({name: in_graph(op, inputs, counts[name]) for name, op in OPS.items()}, 15)
            each = {name: seconds / counts[name] for name, seconds in turns.items()}
            pairs = (("stock noise", "sumKL"), ("report's way", "sumKL"), ("max-norm", "copy"))
            ratios = " | ".join(f"{np.median(each[top] / each[bottom]):.1f}" for top, bottom in pairs)
            print(f"| {rows}x{width} | {rate:.0%} | {np.median(each['sumKL']) * 1e3:.2f} | {ratios} |")
            print(
                *(f"{name} {np.median(x) * 1e3:.3f} ms" for name, x in each.items()),
                sep=", ",
                file=sys.stderr,
            )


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


def steps() -> None:
    """The reference model under stock `fit`. A turn holds one of the monitor's periods."""
    data, batches = reference_batches()

    def turn(guard: str, *callbacks: Unending, jit: bool = False) -> Callable[[], object]:
        fit = compiled(data, guard, jit).fit
        return functools.partial(fit, batches, callbacks=list(callbacks), shuffle=False, verbose=0)

    turns = {name: turn(name) for name in ("none", "sum-kl", "label-dp")}
    turns["sum-kl, monitored"] = turn("sum-kl", Unending())
    turns |= {f"{name}, XLA": turn(name, jit=True) for name in ("none", "sum-kl", "max-norm")}
    seconds = take_turns(turns, 40)
    for name, values in seconds.items():
        base = seconds["none, XLA" if "XLA" in name else "none"]
        print(f"{name}: {np.median(values) / STEPS * 1e3:.1f} ms a step, {ratio(values, base)}")
    print(f"the monitor alone: {ratio(seconds['sum-kl, monitored'], seconds['sum-kl'])}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, solver, ops, growth, steps)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
