"""Drives a guard and its monitor with given gradients."""

import numpy as np
import tensorflow as tf

import tf_labelguard as lg


def loop(guard, *, jit=False, **options):
    """A monitor, and a function that sends one given gradient through the guard."""
    monitor = lg.LeakageMonitor(**options).attach(guard)

    @tf.function(reduce_retracing=True, jit_compile=jit)
    def send(g, y, embeddings):
        with tf.GradientTape() as tape:
            tape.watch(embeddings)
            out = guard(embeddings, labels=y)
        return tape.gradient(out, embeddings, g)

    def step(g, y, embeddings=None):
        if embeddings is None:
            embeddings = np.random.default_rng(0).random(g.shape).astype(g.dtype)
        send(tf.constant(g), tf.constant(y), tf.constant(embeddings))
        return monitor.step()

    return monitor, step
