"""Puts a guard into a finished Keras 2 model, such as one that DeepCTR returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tf_labelguard._base import _checks, _compat
from tf_labelguard.keras2._layers import GuardLayer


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
    nodes = _nodes_of(model)
    crossing = _cut_tensors(nodes, [cut] if isinstance(cut, str) else list(cut))
    partner = _nodes_behind(crossing, nodes)
    head = [node for node in nodes if node not in partner]
    _refuse_routes(model, partner, head, crossing)
    behind_cut = [node.layer.name for node in partner if node.is_input]
    if missing := [name for name in partner_inputs if name not in behind_cut]:
        raise ValueError(
            f"The cut does not read {_listed(missing)} of partner_inputs, only {_listed(behind_cut)}. "
            "Name the partner's last layer on each of its inputs in cut=."
        )

    floats = [x for x in crossing if x.dtype.is_floating]
    if not floats:
        raise ValueError("cut names no layer with a float output. Name the partner's last layers.")
    replaced = dict(zip(map(id, floats), guard(floats), strict=True))

    def after_guard(structure: Any) -> Any:
        return tf.nest.map_structure(lambda x: replaced.get(id(x), x), structure)

    for node in head:
        if _ids(_arguments(node)) & set(replaced):
            outputs = node.layer(*after_guard(node.call_args), **after_guard(node.call_kwargs))
            replaced.update(zip(map(id, _outputs(node)), tf.nest.flatten(outputs), strict=True))
    return tf_keras.Model(model.input, after_guard(model.output), name=model.name)


def _arguments(node: Any) -> list[Any]:
    return list(tf.nest.flatten((node.call_args, node.call_kwargs)))


def _outputs(node: Any) -> list[Any]:
    return list(tf.nest.flatten(node.outputs))


def _ids(values: Iterable[Any]) -> set[int]:
    return {*map(id, values)}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(names))[:40]))


def _nodes_of(model: Any) -> list[Any]:
    nodes = _compat.keras_2_nodes(model) if isinstance(model, tf_keras.Model) else None
    if nodes is None:
        raise ValueError(
            "insert_guard takes a Keras 2 model that starts with tf_keras.Input. In a subclassed model, call "
            "the guard on a list of all the partner's tensors."
        )
    methods = ("train_step", "compute_loss")
    trains_its_own_way = any(getattr(type(model), m) is not getattr(tf_keras.Model, m) for m in methods)
    needed = _nodes_behind(model.outputs, nodes)
    has_side_outputs = any(not node.is_input and node not in needed for node in nodes)
    if trains_its_own_way or has_side_outputs or _compat.keras_2_loss_functions(model):
        raise ValueError(
            "The model has a train_step, compute_loss, add_loss or add_metric of its own, which the guarded "
            "model would lose. Call the guard yourself as you build the model."
        )
    return nodes


def _cut_tensors(nodes: Sequence[Any], names: Sequence[str]) -> list[Any]:
    known = [node.layer.name for node in nodes]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"The model has no layer {_listed(unknown)}. Its layers are {_listed(known)}.")
    named = [node for name in dict.fromkeys(names) for node in nodes if node.layer.name == name]
    return [x for node in named for x in _outputs(node)]


def _nodes_behind(tensors: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
    """The nodes that these tensors depend on."""
    needed, found = _ids(tensors), []
    for node in reversed(nodes):
        if needed & _ids(_outputs(node)):
            found.append(node)
            needed |= _ids(_arguments(node))
    return found


def _refuse_routes(model: Any, partner: Sequence[Any], head: Sequence[Any], crossing: Sequence[Any]) -> None:
    private = _ids(x for node in partner for x in _outputs(node)) - _ids(crossing)
    weights = _ids(weight for node in partner for weight in node.layer.trainable_weights)
    if sharing := [node.layer.name for node in head if weights & _ids(node.layer.trainable_weights)]:
        raise ValueError(
            f"There is a route around the cut: both sides use the weights of {_listed(sharing)}, so true "
            "labels would train them. Give each side a layer of its own."
        )
    if readers := [node.layer.name for node in head if private & _ids(_arguments(node))]:
        raise ValueError(
            f"There is a route around the cut: the partner's side also feeds {_listed(readers)}. Name each "
            "in cut= if it is the partner's. If you hold that feature too, give your copy its own input."
        )
    if private & _ids(model.outputs):
        raise ValueError(
            "There is a route around the cut: an output is on the partner's side. Name its layer in cut=."
        )
