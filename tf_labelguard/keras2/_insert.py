"""Puts a guard into a finished Keras 2 model, such as one that DeepCTR returns."""

from collections.abc import Sequence

import tensorflow as tf
import tf_keras

from tf_labelguard._base import _checks, _compat
from tf_labelguard.keras2._layers import GuardLayer
from tf_labelguard.split._cut import Cut
from tf_labelguard.split._graph import Call, Graph, as_names, ids_of, listed, replay


def insert_guard(
    model: tf_keras.Model, guard: GuardLayer, *, cut: str | Sequence[str], partner_inputs: Sequence[str] = ()
) -> tf_keras.Model:
    """Returns an uncompiled model on the same layers, with one guard on all the tensors of the cut.

    All that the cut depends on is the partner's. If any of it also reaches an output around the cut, the
    model is refused. `model` itself stays unguarded, and shares the trained weights.

    Args:
        model: A Functional model, or a Sequential one that starts with its input.
        guard: `SumKLNoise`, `MaxNormAlignment` or `LeakageTap`, from `lg.keras2`.
        cut: The names of the layers whose outputs cross.
        partner_inputs: The names of all the inputs that the partner holds. One that misses the cut is then
            refused, where it would otherwise pass for one of yours.

    Example:
        import tf_keras

        partner, head = tf_keras.layers.Dense(8, name="cut"), tf_keras.layers.Dense(1, "sigmoid")
        model = tf_keras.Sequential([tf_keras.Input([4]), partner, head])
        model = lg.keras2.insert_guard(model, lg.keras2.SumKLNoise(), cut="cut")
        model.compile("adam", lg.keras2.with_labels("binary_crossentropy"))
    """
    _checks.not_keras_3(model=model, guard=guard)
    if not isinstance(guard, GuardLayer):
        raise ValueError(f"guard must be a layer such as lg.keras2.SumKLNoise(), but is {guard!r}.")
    found = Cut(_graph_of(model), cut, as_names(partner_inputs))
    theirs = ids_of(weight for call in found.partner_calls for weight in call.operation.trainable_weights)
    ours = [call.operation for call in found.head_calls]
    if sharing := [layer.name for layer in ours if theirs & ids_of(layer.trainable_weights)]:
        raise ValueError(
            f"There is a route around the cut: both sides use the weights of {listed(sharing)}, so true "
            "labels would train them. Give each side a layer of its own."
        )
    floats = [x for x in found.tensors.values() if x.dtype.is_floating]
    guarded = dict(zip(map(id, floats), guard(floats), strict=True))
    return tf_keras.Model(model.input, replay(found.head_calls, guarded, model.output), name=model.name)


def _graph_of(model: tf_keras.Model) -> Graph:
    nodes = _compat.keras_2_nodes(model) if isinstance(model, tf_keras.Model) else None
    if nodes is None:
        raise ValueError(
            "insert_guard takes a Keras 2 model that starts with tf_keras.Input. In a subclassed model, call "
            "the guard on a list of all the partner's tensors."
        )
    calls = [
        Call(node.layer, (node.call_args, node.call_kwargs), node.keras_inputs, tf.nest.flatten(node.outputs))
        for node in nodes
        if not node.is_input
    ]
    graph = Graph(model, dict(zip(model.input_names, model.inputs, strict=True)), calls)
    methods = ("train_step", "compute_loss")
    trains_its_own_way = any(getattr(type(model), m) is not getattr(tf_keras.Model, m) for m in methods)
    has_side_outputs = graph.behind(model.outputs) != calls
    if trains_its_own_way or has_side_outputs or _compat.keras_2_loss_functions(model):
        raise ValueError(
            "The model has a train_step, compute_loss, add_loss or add_metric of its own, which the guarded "
            "model would lose. Call the guard yourself as you build the model."
        )
    return graph
