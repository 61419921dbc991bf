"""The default monitor's resident memory over 100,000 steps (Linux)."""

import re
from pathlib import Path

import tensorflow as tf
from markdown_table import print_header, print_row

import tf_labelguard as lg


def main() -> None:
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
    print_header("Steps", "Resident memory, MiB")
    for count in range(1, 100_001):
        step(cut)
        monitor.step()
        if count in (5000, 20_000, 100_000):
            resident = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            print_row(f"{count:,}", f"{int(resident) / 1024:.1f}")


if __name__ == "__main__":
    main()
