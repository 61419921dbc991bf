"""The ops against `g + tf.random.normal`, the solver's time, and the sumKL op's scratch memory."""

import ctypes
import functools
import re
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from timing import ratio, take_turns

import tf_labelguard as lg

OPS_PER_CALL = 10  # Calling a tf.function costs about as much as a small op.


def batch(rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    rng = np.random.default_rng(0)
    labels = (rng.random(rows) < 0.1).astype(np.float32)
    gradients = (0.1 - labels[:, None]) * rng.normal(1, 0.3, (rows, 128)).astype(np.float32)
    return tf.constant(gradients), tf.constant(labels)


def chained(op: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], jit: bool = False) -> Callable[..., tf.Tensor]:
    @tf.function(jit_compile=jit)
    def run(gradients: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        for _ in tf.range(OPS_PER_CALL) if jit else range(OPS_PER_CALL):  # Unrolled, XLA compiles slowly.
            gradients = op(gradients, labels)
        return gradients

    return run


def plain_noise(gradients: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return gradients + tf.random.normal(tf.shape(gradients))


def speed(rows: int) -> None:
    runs = {
        "g + tf.random.normal": chained(plain_noise),
        "sumKL, native": chained(lg.ops.sum_kl_noise),
        "max-norm, native": chained(lg.ops.max_norm_noise),
        "sumKL, portable under XLA": chained(lg.ops.sum_kl_noise, jit=True),
    }
    inputs = batch(rows)
    seconds = take_turns({name: functools.partial(run, *inputs) for name, run in runs.items()}, 25)
    for name, values in seconds.items():
        speedup = ratio(seconds["g + tf.random.normal"], values)
        print(f"{rows}x128 {name}: {np.median(values) / OPS_PER_CALL * 1e3:.2f} ms, speed {speedup}")


def solver() -> None:
    problem = {"negative_variance": 1, "positive_variance": 9, "dim": 128, "mean_gap_sq": 500}
    solve = functools.partial(lg.solve_sum_kl, **problem, positive_rate=0.1, sum_kl=0.16)
    print(f"solve_sum_kl, called from Python: {np.median(timeit.repeat(solve, number=1000)) * 1e3:.1f} us")


def scratch_memory() -> None:
    """The growth of the process's peak resident memory over one call (Linux)."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    lg.ops.sum_kl_noise(*batch(1024))
    gradients, labels = batch(2**19)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    size = tf.size(lg.ops.sum_kl_noise(gradients, labels)).numpy() * 4
    print(f"peak memory grows by {(peak() - before) / size:.3f} times the output's {size >> 20} MiB")


if __name__ == "__main__":
    scratch_memory()
    solver()
    speed(8192)
    speed(1024)
