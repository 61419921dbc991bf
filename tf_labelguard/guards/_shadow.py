"""Makes the shadow: a second head, which never sees a true label and supplies the partner's gradient.

It is the same function as the head, and takes no value from it: its weights come from the head's code. The
one thing that such code commonly takes from labels is their rate, as an offset, so every offset starts at
zero. Scales, temperatures and tables stay as the code makes them. A fixed weight that was set in another way
may or may not hold labels, so the user is asked.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat

GIVE_A_SHADOW = (
    "Build your model a second time, with nothing in it that labels taught, and pass that too: "
    "lg.protect(build(), ..., shadow=build()). SplitModel and LabelDP take a second head."
)
SHARES_A_LAYER = (
    "The head and its shadow share a layer, through which true labels would reach the partner. "
    + GIVE_A_SHADOW
)

# Their state comes from the features, so both heads may use the same one.
_FEATURE_LAYERS = (
    keras.layers.Normalization,
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    keras.layers.Discretization,
    keras.layers.TextVectorization,
    keras.layers.Lambda,
)
_SUMS = ("Add", "AddV2", "AddN", "BiasAdd", "Sub")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
_TRIAL_ROWS = 64


def _without_constants(config: Any) -> Any:
    """Drops each Constant initialiser, since it may hold the label rate or a target encoding.

    A frozen layer keeps those of one number, which it could not learn again.
    """
    if isinstance(config, list | tuple):
        return type(config)(map(_without_constants, config))
    if not isinstance(config, dict):
        return config

    def is_dropped(value: Any) -> bool:
        if not isinstance(value, dict) or value.get("class_name") != "Constant":
            return False
        return config.get("trainable", True) or np.size(keras.initializers.get(value).value) > 1

    return {name: _without_constants(value) for name, value in config.items() if not is_dropped(value)}


def _fresh_layer(layer: keras.layers.Layer) -> keras.layers.Layer:
    if isinstance(layer, _FEATURE_LAYERS):
        return layer
    try:
        return type(layer).from_config(_without_constants(layer.get_config()))
    except Exception:
        if layer.built and not layer.weights:
            return layer  # It has nothing to learn, so it can serve both heads.
        raise


def fresh_copy(head: keras.layers.Layer, *, suffix: str = "_shadow") -> keras.layers.Layer:
    """The same architecture with new weights: the head's own may remember true labels."""
    try:
        if isinstance(head, keras.Sequential | keras.Function):
            shadow = keras.models.clone_model(head, clone_function=_fresh_layer, recursive=True)
        else:
            shadow = _fresh_layer(head)
    except Exception as error:
        raise ValueError(
            f"The shadow head needs a copy of {head.name!r}, which its config does not give "
            f"({type(error).__name__}). {GIVE_A_SHADOW}"
        ) from error
    if shadow is not head:
        shadow.name = f"{head.name}{suffix}"
        shadow.trainable = True
    return shadow


def learnt_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    parts = _compat.all_layers(layer)
    fixed = {id(weight) for part in parts if isinstance(part, _FEATURE_LAYERS) for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in fixed and "float" in weight.dtype]


def require_apart(head: keras.layers.Layer, shadow: keras.layers.Layer) -> None:
    if {*map(id, learnt_weights(head))} & {*map(id, learnt_weights(shadow))} or (
        head is shadow and not head.built
    ):
        raise ValueError(SHARES_A_LAYER)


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
