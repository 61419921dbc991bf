"""What the guards cost in time: `speed.py [targets|kernels|ops|memory]... [cpu]`.

Contenders take short turns, so that a noisy machine slows all alike. With `cpu` the clock is the process's
processor time, which other programs spoil less.
"""

import contextlib
import ctypes
import functools
import os
import queue
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from markdown_table import print_header, print_row
from timing import ratio, take_turns

import tf_labelguard as lg
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import Blueprint, table_blueprint
from tf_labelguard.ops import _preset_noise
from tf_labelguard.privacy._opening import throwaway_key
from tf_labelguard.reference import WideAndDeep, click_log

Op = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Fit = Callable[[keras.callbacks.Callback], object]  # Trains without end, with this callback added last.
CLOCK = time.process_time if "cpu" in sys.argv else time.perf_counter
ROWS, TURN_STEPS = 1024, 5
LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)
KEYS = contextlib.ExitStack()
NOT_KERNELS = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "while", "call"}


def guards_op(gradients: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The op that `SumKLNoise` runs, from a memory that has settled on these gradients."""
    rows, width = gradients.shape
    memory = tf.constant([width**0.5, 0.95, 0, 0, 0, *np.ones(width)], tf.float64)
    share, no_key = tf.constant(0.16, tf.float64), tf.zeros([0], tf.uint32)
    return _preset_noise.guard(gradients, labels, tf.fill([rows], 0.25), share, no_key, memory, "native")[0]


OPS: dict[str, Op] = {
    "copy": lambda gradients, _: tf.raw_ops.DeepCopy(x=gradients),
    "stock noise": lambda gradients, _: gradients + tf.random.normal(tf.shape(gradients)),
    "sumKL": guards_op,
    "stateless": lg.ops.sum_kl_noise,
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


def op_seconds(names: list[str], rows: int, width: int = 128) -> dict[str, np.ndarray]:
    inputs, count = batch(rows, width), max(2, min(40, 2**24 // (rows * width)))
    turns = take_turns({name: in_graph(OPS[name], inputs, count) for name in names}, 21, CLOCK)
    return {name: seconds / count for name, seconds in turns.items()}


class _Baton(keras.callbacks.Callback):
    """Holds its `fit` between turns."""

    def __init__(self) -> None:
        super().__init__()
        self.may_go_on: queue.Queue[bool] = queue.Queue()
        self.has_paused: queue.Queue[bool] = queue.Queue()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % TURN_STEPS == 0:
            self.has_paused.put(True)
            self.model.stop_training = not self.may_go_on.get()

    def turn(self) -> None:
        self.may_go_on.put(True)
        self.has_paused.get(timeout=600)


def seconds_a_step(fits: Mapping[str, Fit], rounds: int, round_steps: int) -> dict[str, np.ndarray]:
    """The mean step of each round. A round should hold all periodic work, such as a monitor's attacks."""
    batons = {name: _Baton() for name in fits}
    turns = round_steps // TURN_STEPS
    with ThreadPoolExecutor(len(fits)) as pool:
        try:
            for name, fit in fits.items():
                running = pool.submit(fit, batons[name])
                while batons[name].has_paused.empty() and not running.done():
                    time.sleep(0.1)
                if running.done():
                    running.result()
                batons[name].has_paused.get()
            seconds = take_turns(
                {name: baton.turn for name, baton in batons.items()}, (rounds + 1) * turns, CLOCK
            )
        finally:
            for baton in batons.values():
                baton.may_go_on.put(False)
    return {name: each.reshape(-1, turns)[1:].sum(1) / round_steps for name, each in seconds.items()}


@functools.cache
def reference_batches() -> tuple[Blueprint, tf.data.Dataset]:
    """The generated click log. Its batches go round without end, and every ID is new."""
    task = Task.of(click_log(150_000, 0), "click")
    split = task.split(seed=0)
    blueprint = table_blueprint(WideAndDeep(), task, split)
    chosen = split.train[: len(split.train) // ROWS * ROWS].reshape(-1, ROWS)
    features = {name: array[chosen] for name, array in blueprint.inputs.items()}
    batches = tf.data.Dataset.from_tensor_slices((features, split.labels[chosen])).cache().repeat()

    def named(step: tf.Tensor, batch: tuple[Any, tf.Tensor]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        return {**batch[0], "example_id": step * ROWS + np.arange(ROWS)}, batch[1]

    return blueprint, batches.enumerate().map(named)


@lg.guards.register("shadow-alone", takes=["key_file"])
class ShadowAlone(lg.LabelDP):
    """Label DP with no draw and no account, which protects nothing. It shows what the second head costs."""

    def __init__(self, **options: Any) -> None:
        super().__init__(epsilon=1, **options)

    def _private_labels(self, _: Any, columns: Any, valid: tf.Tensor, __: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return columns["labels"], valid


def endless_fit(name: str, *, monitored: bool = False, jit: bool = False) -> Fit:
    blueprint, batches = reference_batches()
    keras.utils.set_random_seed(0)
    guard = lg.guards.make(name, {"passes": 1, "key_file": KEYS.enter_context(throwaway_key(0))})
    model, monitors = blueprint.assemble(guard=guard, ids="example_id"), [lg.LeakageMonitor()] * monitored
    model.compile("adam", LOGITS, jit_compile=jit)
    return lambda last: model.fit(
        batches, steps_per_epoch=10**9, callbacks=[*monitors, last], shuffle=False, verbose=0
    )


def milliseconds(seconds: np.ndarray) -> str:
    return np.format_float_positional(np.median(seconds) * 1e3, 3, fractional=False, trim="-")


def compare(what: str, seconds: np.ndarray, base: np.ndarray) -> None:
    print_row(what, milliseconds(seconds), milliseconds(base), ratio(seconds, base))


def targets() -> None:
    print_header("What", "ms", "Over, ms", "Ratio")
    with mock.patch.dict(os.environ, LABELGUARD_ISA="avx2"):
        for rows in (1024, 8192):
            each = op_seconds(["stock noise", "sumKL"], rows)
            compare(f"Stock noise over the sumKL op with AVX2, at {rows:,} by 128", *each.values())
    fits = {guard: endless_fit(guard) for guard in ("none", "sum-kl", "label-dp", "shadow-alone")}
    seconds = seconds_a_step({**fits, "monitored": endless_fit("sum-kl", monitored=True)}, 15, 100)
    compare("A step with sumKL over an unguarded one", seconds["sum-kl"], seconds["none"])
    compare("The same with the monitor too", seconds["monitored"], seconds["none"])
    compare("A step with label DP over an unguarded one", seconds["label-dp"], seconds["none"])
    compare("The same with its second head, but no account", seconds["shadow-alone"], seconds["none"])
    seconds = seconds_a_step({guard: endless_fit(guard, jit=True) for guard in ("none", "sum-kl")}, 15, 50)
    compare("Under XLA, a step with sumKL over an unguarded one", seconds["sum-kl"], seconds["none"])


def launches(program: str, computation: str = "ENTRY") -> int:
    """The kernels of one run of an XLA program. A loop's body counts at each turn."""
    body = re.findall(rf"^{re.escape(computation)} .*?^}}", program, re.MULTILINE | re.DOTALL)[0]
    count = 0
    for kind, rest in re.findall(r" = .*? ([a-z][a-z-]+)\((.*)", body):
        count += kind not in NOT_KERNELS
        if kind in ("while", "call"):
            turns = re.findall(r'known_trip_count":\{"n":"(\d+)', rest) or [1]
            count += int(turns[0]) * launches(program, re.findall(r"(?:body|to_apply)=(%[\w.-]+)", rest)[0])
    return count


def kernels() -> None:
    """A host sync is a value that the host reads within a step, or a branch that XLA leaves to it."""
    print_header("A step under XLA", "Kernels", "Host syncs")
    x, y = batch(ROWS)
    for guard in ("none", "sum-kl", "max-norm"):
        layers = [keras.Input([128]), keras.layers.Dense(128, "relu", name="cut"), keras.layers.Dense(1)]
        model = lg.protect(keras.Sequential(layers), cut="cut", guard=guard)
        model.compile("adam", LOGITS, jit_compile=True)
        model.train_on_batch(x, y)
        with mock.patch.object(type(x), "numpy", autospec=True, side_effect=type(x).numpy) as reads:
            model.guard.check()
        compiled = tf.function(model.train_step, jit_compile=True)
        program = compiled.experimental_get_compiler_ir((x, y))("optimized_hlo")
        branches = len(re.findall(r" conditional\(| while\((?!.*known_trip_count)", program))
        print_row(f"`{guard}`", launches(program), reads.call_count + branches)


def ops() -> None:
    faster = "Times faster than stock noise", "The same for `ops.sum_kl_noise`"
    print_header("Batch", "sumKL, ms", *faster, "Max-norm, in copies")
    pairs = (("stock noise", "sumKL"), ("stock noise", "stateless"), ("max-norm", "copy"))
    for rows, width in ((1024, 128), (65536, 128), (8192, 16)):
        each = op_seconds([*OPS], rows, width)
        ratios = (ratio(each[top], each[bottom]) for top, bottom in pairs)
        print_row(f"{rows:,} by {width}", milliseconds(each["sumKL"]), *ratios)


def memory() -> None:
    """The growth of the process's peak resident memory over one sumKL op (Linux)."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gradients, labels = batch(200_000)
    guards_op(*batch(1024))  # Warms up, and lets TensorFlow free what it was holding.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    size = tf.size(guards_op(gradients, labels)).numpy() * 4
    print(f"peak memory grows by {(peak() - before) / size:.3f} times the output's {size >> 20} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (targets, kernels, ops, memory)}
    with KEYS:
        for chosen in [word for word in sys.argv[1:] if word != "cpu"] or parts:
            parts[chosen]()
