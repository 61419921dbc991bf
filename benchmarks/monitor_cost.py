"""The processor time of 200 training steps with the default monitor, over that without. They take turns."""

import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg

STEPS, ROWS = 200, 512


def training_step(width: int, *, monitored: bool) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    features = tf.constant(rng.normal(size=(ROWS, 64)), tf.float32)
    labels = tf.constant(rng.random((ROWS, 1)) < 0.2, tf.float32)
    dense = [keras.layers.Dense(units, "relu") for units in (width, 128)]
    model = keras.Sequential([keras.Input([64]), dense[0], lg.SumKLNoise(), dense[1], keras.layers.Dense(1)])
    model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
    monitor = lg.LeakageMonitor().attach(model) if monitored else None
    step = tf.function(lambda: model.train_step((features, labels)))
    step()
    return (lambda: (step(), monitor.step())) if monitor else step


for width in (128, 2048):
    steps, seconds = [training_step(width, monitored=monitored) for monitored in (True, False)], [0.0, 0.0]
    for _ in range(STEPS):
        for index, step in enumerate(steps):
            start = time.process_time()
            step()
            seconds[index] += time.process_time() - start
    print(f"width {width}: {seconds[0] / seconds[1]:.2f}")
