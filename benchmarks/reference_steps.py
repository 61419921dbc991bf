"""The reference model under stock `fit`, on the generated click log, for timing."""

import keras
import tensorflow as tf

import tf_labelguard as lg
from tf_labelguard.evaluate._dataset import Dataset, Task, prepare
from tf_labelguard.evaluate._guard_specs import parse_guard
from tf_labelguard.evaluate._model import Recipe, build_model
from tf_labelguard.tabular import click_log

STEPS = 100


class Unending(lg.LeakageMonitor):
    """Stays attached between calls of `fit`, so that the turns time steps and not tracing."""

    def on_train_begin(self, logs: object = None) -> None:
        if self.report is None:
            super().on_train_begin(logs)

    def on_train_end(self, logs: object = None) -> None:
        pass


def reference_batches() -> tuple[Dataset, tf.data.Dataset]:
    data = prepare(Task.of(click_log(150_000, 0), "click"), seed=0)
    rows = data.train[: STEPS * 1024]
    batches = tf.data.Dataset.from_tensor_slices((tuple(data.inputs(rows)), data.labels[rows])).batch(1024)
    return data, batches.cache()


def compiled(data: Dataset, guard: str, jit: bool) -> keras.Model:
    model, _ = build_model(data, parse_guard(guard), Recipe(), seed=0)
    model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)), jit_compile=jit)
    return model
