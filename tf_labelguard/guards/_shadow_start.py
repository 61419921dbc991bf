"""Keeps true labels out of the shadow's start, while the shadow stays the same function as the head.

The shadow takes no value from the head: its weights come from the head's code. The one thing that such code
commonly takes from labels is their rate, as an offset, so every offset starts at zero. Scales, temperatures
and tables stay as the code makes them. A fixed weight that was set in another way may or may not hold labels,
so the user is asked.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._shadow import GIVE_A_SHADOW, learnt_weights

_SUMS = ("Add", "AddV2", "AddN", "BiasAdd", "Sub")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
_TRIAL_ROWS = 64


def start_without_labels(
    shadow: keras.Model, copies: Iterable[tuple[keras.layers.Layer | None, keras.layers.Layer]]
) -> None:
    """Sets the start of a shadow that has just been built.

    `copies` pairs each of the head's layers with its copy, or None with a layer that the user gave.
    """
    weights, assigned = [], []
    for layer, copy in copies:
        weights += learnt_weights(copy)
        if layer is not None and layer is not copy:
            assigned += _follow_fixed_weights(layer, copy)
    vectors = [weight for weight in weights if _may_hold_a_rate(weight)]
    offsets = [weight for weight in vectors if weight.name.endswith("bias")]
    unknown = _without([*vectors, *assigned], offsets)
    added, running = _uses(shadow, unknown) if unknown else ([], [])
    added = [weight for weight in _without(added, _without(running, vectors)) if _is_vector(weight)]

    for weight in (*offsets, *added):
        weight.assign(np.zeros(weight.shape))
    if doubtful := _without(assigned, [*offsets, *added, *running]):
        raise ValueError(
            f"The fixed weight {doubtful[0].path!r} was set after it was made, so it may hold what true "
            f"labels taught. {GIVE_A_SHADOW}"
        )
    if added and not all(np.isfinite(np.asarray(x, float)).all() for x in trial_outputs(shadow)):
        raise ValueError(
            f"An offset such as {added[0].path!r} may hold the rate of true labels, and the head gives NaN "
            "if it starts at zero. Keep it in a form that may be zero, such as a logit."
        )


def trial_outputs(shadow: keras.Model, spread: float = 1.0) -> list[tf.Tensor]:
    """What it predicts for made-up inputs whose floats have this `spread`."""
    with tf.init_scope():
        return list(tf.nest.flatten(shadow(_trial_inputs(shadow, spread), training=False)))


def _follow_fixed_weights(layer: keras.layers.Layer, copy: keras.layers.Layer) -> list[keras.Variable]:
    """Freezes in the copy what is frozen by design. Returns the fixed weights whose values it lacks."""
    assigned = []
    for part, its_copy in zip(_weighted_parts(layer), _weighted_parts(copy), strict=False):
        if isinstance(part, keras.layers.Normalization):  # It is adapted to features.
            its_copy.set_weights(part.get_weights())
            its_copy.finalize_state()
            continue
        pairs = zip(_own_weights(part), _own_weights(its_copy), strict=False)
        fixed = [(weight, new) for weight, new in pairs if not weight.trainable]
        if isinstance(part, keras.layers.BatchNormalization):
            fixed = [(weight, new) for weight, new in fixed if new.trainable]
        differing = [new for weight, new in fixed if not np.array_equal(weight.numpy(), new.numpy())]
        constant = [new for new in differing if len(np.unique(new.numpy())) == 1]
        if len(constant) < len(differing):  # The layer starts at random, so the shadow learns its own.
            assigned += [new for new in constant if not new.trainable]
        else:
            assigned += constant
            for _, new in fixed:
                new.trainable = False
    return assigned


def _weighted_parts(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    return [part for part in _compat.all_layers(layer) if _own_weights(part)]


def _own_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    inner = [weight for part in _compat.all_layers(layer)[1:] for weight in part.weights]
    return [weight for weight in _without(layer.weights, inner) if "float" in weight.dtype]


def _without(weights: Iterable[keras.Variable], others: Iterable[keras.Variable]) -> list[keras.Variable]:
    unwanted = {*map(id, others)}
    return list({id(weight): weight for weight in weights if id(weight) not in unwanted}.values())


def _is_vector(weight: keras.Variable) -> bool:
    return sum(size > 1 for size in weight.shape) <= 1


def _may_hold_a_rate(weight: keras.Variable) -> bool:
    """The kernel of a layer with one unit has a vector's shape, but is no offset."""
    is_matrix = weight.name in ("kernel", "embeddings")
    return _is_vector(weight) and not is_matrix and not np.isin(weight.numpy(), (0, 1)).all()


def _uses(
    shadow: keras.Model, weights: Sequence[keras.Variable]
) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """From a trace: the weights that only ever meet a row in a sum, and those that training overwrites."""
    running: list[keras.Variable] = []
    sources: dict[tf.Operation, set[int]] = defaultdict(set)  # Places in `weights`, and -1 for the rows.

    def trace(inputs: Any, values: list[tf.Tensor]) -> Any:
        for x in tf.nest.flatten(inputs, expand_composites=True):
            sources[x.op].add(-1)
        for place, value in enumerate(values):
            sources[value.op].add(place)
        with keras.StatelessScope(list(zip(weights, values, strict=True))) as scope:
            before = [scope.get_current_value(weight) for weight in weights]
            outputs = shadow(inputs, training=True)
        running.extend(
            w for w, old in zip(weights, before, strict=True) if scope.get_current_value(w) is not old
        )
        return outputs

    values = [tf.TensorSpec(weight.shape, weight.dtype) for weight in weights]
    with tf.init_scope():
        graph = tf.function(trace, autograph=False).get_concrete_function(_trial_inputs(shadow), values).graph
    meetings: dict[int, set[str]] = defaultdict(set)
    for op in graph.get_operations():
        reached = [sources[x.op] for x in op.inputs if op.type not in _SHAPES]
        if any(-1 in each for each in reached):
            sources[op].add(-1)
            for place in set().union(*reached):
                meetings[place].add(op.type)
        else:
            sources[op].update(*reached)
    added = [w for place, w in enumerate(weights) if meetings[place] and meetings[place] <= {*_SUMS}]
    return added, running


def _trial_inputs(shadow: keras.Model, spread: float = 1.0) -> Any:
    rng = np.random.default_rng(0)

    def made_up(x: keras.KerasTensor) -> Any:
        shape = (_TRIAL_ROWS, *(2 if size is None else size for size in x.shape[1:]))
        if "float" in x.dtype:
            values = tf.constant(spread * rng.normal(size=shape), x.dtype)
        else:
            values = (tf.ones if x.dtype == "bool" else tf.zeros)(shape, x.dtype)
        if getattr(x, "ragged", False):
            return tf.RaggedTensor.from_tensor(values)
        return tf.sparse.from_dense(values) if x.sparse else values

    return keras.tree.map_structure(made_up, shadow.input)
