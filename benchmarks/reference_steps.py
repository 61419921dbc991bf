"""The reference model under stock `fit`, on the generated click log, for timing."""

import functools

import keras
import numpy as np
import tensorflow as tf
from fit_turns import Fit

import tf_labelguard as lg
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import Blueprint, table_blueprint
from tf_labelguard.reference import Recipe, WideAndDeep, click_log


@functools.cache
def reference_batches(rows: int = 1024, width: int = 128) -> tuple[Blueprint, tf.data.Dataset]:
    """The batches go round without end, and every ID is new."""
    task = Task.of(click_log(150_000, 0), "click")
    split = task.split(seed=0)
    blueprint = table_blueprint(WideAndDeep(Recipe(width=width)), task, split)
    chosen = split.train[: len(split.train) // rows * rows].reshape(-1, rows)
    ids, numbers = (array[chosen] for array in blueprint.inputs.values())
    batches = tf.data.Dataset.from_tensor_slices((ids, numbers, split.labels[chosen])).cache().repeat()

    def named(step: tf.Tensor, batch: tuple[tf.Tensor, ...]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        examples = step * rows + np.arange(rows)
        return {"partner_ids": batch[0], "partner_numbers": batch[1], "example_id": examples}, batch[2]

    return blueprint, batches.enumerate().map(named)


def compiled(blueprint: Blueprint, guard: str, jit: bool, **options: object) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = blueprint.assemble(guard=guard, ids="example_id", **options)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=jit)
    return model


def endless_fit(
    guard: str,
    *,
    monitored: bool = False,
    jit: bool = False,
    rows: int = 1024,
    width: int = 128,
    **options: object,
) -> Fit:
    blueprint, batches = reference_batches(rows, width)
    model, monitors = compiled(blueprint, guard, jit, **options), [lg.LeakageMonitor()] * monitored
    return lambda last: model.fit(
        batches, steps_per_epoch=10**9, callbacks=[*monitors, last], shuffle=False, verbose=0
    )
