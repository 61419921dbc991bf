"""The default monitor's resident memory over 100,000 steps (Linux)."""

import re
from pathlib import Path

import tensorflow as tf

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
    for count in range(1, 100_001):
        step(cut)
        monitor.step()
        if count % 20_000 == 0 or count == 5000:
            resident = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            print(f"step {count:,}: {int(resident) / 1024:.1f} MiB resident")


if __name__ == "__main__":
    main()
