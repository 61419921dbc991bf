"""The reference model under stock `fit`, on the generated click log, for timing."""

import keras
import tensorflow as tf

import tf_labelguard as lg
from tf_labelguard.evaluate import Blueprint, Task
from tf_labelguard.reference import WideAndDeep, click_log

STEPS = 100


class Unending(lg.LeakageMonitor):
    """Stays attached between calls of `fit`, so that the turns time steps and not tracing."""

    def on_train_begin(self, logs: object = None) -> None:
        if self.report is None:
            super().on_train_begin(logs)

    def on_train_end(self, logs: object = None) -> None:
        pass


def reference_batches() -> tuple[Blueprint, tf.data.Dataset]:
    task = Task.of(click_log(150_000, 0), "click")
    split = task.split(seed=0)
    blueprint, rows = WideAndDeep().blueprint(task, split), split.train[: STEPS * 1024]
    ids, numbers = (array[rows] for array in blueprint.inputs)
    features = {"partner_ids": ids, "partner_numbers": numbers, "example_id": rows}
    return blueprint, tf.data.Dataset.from_tensor_slices((features, split.labels[rows])).batch(1024).cache()


def compiled(blueprint: Blueprint, guard: str, jit: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = blueprint.assemble(guard=guard, ids="example_id")
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=jit)
    return model
