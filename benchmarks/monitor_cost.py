"""What the default monitor adds to a step of the reference model, and its memory over 100,000 steps."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from reference_steps import STEPS, compiled, reference_batches
from timing import ratio, take_turns

import tf_labelguard as lg


class Unending(lg.LeakageMonitor):
    """Stays attached between calls of `fit`, so that the turns time steps and not tracing."""

    def on_train_begin(self, logs: object = None) -> None:
        if self.report is None:
            super().on_train_begin(logs)

    def on_train_end(self, logs: object = None) -> None:
        pass


def step_time() -> None:
    data, batches = reference_batches()

    def turn(callbacks: list[keras.callbacks.Callback]) -> Callable[[], object]:
        model = compiled(data, "sum-kl")
        return lambda: model.fit(batches, callbacks=callbacks, shuffle=False, verbose=0)

    seconds = take_turns({"plain": turn([]), "watched": turn([Unending()])}, 40)
    print(f"step without the monitor: {np.median(seconds['plain']) / STEPS * 1e3:.2f} ms")
    print(f"with it: {ratio(seconds['watched'], seconds['plain'])}")


def memory() -> None:
    guard = lg.SumKLNoise()
    monitor = lg.LeakageMonitor().attach(guard)

    @tf.function
    def step(cut: tf.Tensor) -> tf.Tensor:
        labels = tf.random.uniform([1024]) < 0.1
        with tf.GradientTape() as tape:
            tape.watch(cut)
            guarded = guard(cut, labels=labels)
        return tape.gradient(guarded, cut, cut * (0.1 - tf.cast(labels, tf.float32))[:, None])

    cut = tf.random.normal([1024, 16], 1)
    for count in range(1, 100_001):
        step(cut)
        monitor.step()
        if count % 20_000 == 0 or count == 5000:
            resident = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            print(f"step {count:,}: {int(resident) / 1024:.1f} MiB resident")


if __name__ == "__main__":
    memory() if sys.argv[1:] == ["memory"] else step_time()
