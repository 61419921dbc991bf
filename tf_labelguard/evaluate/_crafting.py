"""Plays a partner who crafts its embeddings, from the start of training, when that gains most."""

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.attacks import CRAFTED_ATTACKS, Leak, crafted_leak
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._task import Split
from tf_labelguard.evaluate._trainer import Trainer
from tf_labelguard.guards._guard import Guard
from tf_labelguard.split import SplitModel

_TARGET_SHARE, _LEAST_TARGET_RATE = 0.02, 0.05  # As `crafted_leak` has them, at the least.
_WANTED_POSITIVE_TARGETS = 200
_LEAST_STEPS, _MOST_STEPS = 30, 200
_DISTINCT_BATCHES = 16


def crafted_leaks(
    blueprint: Blueprint, guard: Guard, split: Split, batch_size: int, seed: int
) -> dict[str, Leak]:
    """Each attack starts from a new head. `guard` must be new too."""
    keras.utils.set_random_seed(seed)
    model = blueprint.assemble(guard="none")
    inputs = [keras.Input(spec.shape[1:], dtype=spec.dtype.name) for spec in model.cut_specs.values()]
    outputs = [keras.layers.Identity(dtype=tensor.dtype)(tensor) for tensor in inputs]
    dishonest = keras.Model(inputs, outputs if len(outputs) > 1 else outputs[0])
    trainer = Trainer(SplitModel(dishonest, model.head, guard=guard), blueprint.optimizer(), watched=True)

    def send(embeddings: np.ndarray, labels: np.ndarray, cut: list[np.ndarray], own: list[np.ndarray]) -> Any:
        traffic = trainer.step(
            dict(zip(trainer.names, [*_replaced(cut, embeddings), *own], strict=True)), labels
        )
        assert traffic is not None
        return traffic.sent

    size = min(batch_size, len(split.train))
    count = min(len(split.train) // size, _DISTINCT_BATCHES)
    chosen = np.random.default_rng([seed, 4]).choice(split.train, (count, size), replace=False)
    batches = [_honest_batch(model, blueprint, split, rows) for rows in chosen]
    positives_a_step = (
        size * _TARGET_SHARE * max(min(split.positive_rate, 1 - split.positive_rate), _LEAST_TARGET_RATE)
    )
    steps = min(max(math.ceil(_WANTED_POSITIVE_TARGETS / positives_a_step), _LEAST_STEPS), _MOST_STEPS)
    weights, leaks = model.head.get_weights(), {}
    for attack in CRAFTED_ATTACKS:
        leaks[attack] = crafted_leak(
            attack, send, itertools.islice(itertools.cycle(batches), steps), seed=seed
        )
        model.head.set_weights(weights)
    return {attack: leak for attack, leak in leaks.items() if leak is not None}


def _honest_batch(model: SplitModel, blueprint: Blueprint, split: Split, rows: np.ndarray) -> tuple[Any, ...]:
    arrays, count = (
        [blueprint.inputs[name][rows] for name in (*model.partner_inputs, *model.own_inputs)],
        len(model.partner_inputs),
    )
    theirs = keras.tree.pack_sequence_as(model.partner.input, [*map(tf.constant, arrays[:count])])
    cut = [
        np.asarray(tf.cast(tensor, spec.dtype))
        for tensor, spec in zip(tf.nest.flatten(model.partner(theirs)), model.cut_specs.values(), strict=True)
    ]
    embeddings = np.hstack([tensor.reshape(len(rows), -1) for tensor in cut if _is_float(tensor)])
    return embeddings, split.labels[rows], cut, arrays[count:]


def _replaced(cut: list[np.ndarray], embeddings: np.ndarray) -> list[np.ndarray]:
    """The cut with its float tensors taken from the joined `embeddings`. Masks stay."""
    tensors, start = [], 0
    for tensor in cut:
        if _is_float(tensor):
            width = tensor[0].size
            tensor = embeddings[:, start : start + width].reshape(tensor.shape).astype(tensor.dtype)
            start += width
        tensors.append(tensor)
    return tensors


def _is_float(tensor: np.ndarray) -> bool:
    return tensor.dtype.kind == "f"
