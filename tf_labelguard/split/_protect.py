"""`protect`: finds the two halves in a model's graph, and refuses every route that misses the cut."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.split._graph import input_like, listed, names_of, nodes_behind, replay
from tf_labelguard.split._label_side import WeightKind
from tf_labelguard.split._layers import MaskOf, WithMask
from tf_labelguard.split._model import Names, SplitModel, as_names


def protect(
    model: keras.Model,
    *,
    cut: Any,
    guard: str | Guard = "label-dp:1",
    ids: str | None = None,
    users: str | None = None,
    looks: str | None = None,
    groups: Names | None = None,
    public: Names = (),
    sample_weights: WeightKind | None = None,
    partner_inputs: Names | None = None,
    partner_pretrained: bool = False,
    shadow_inputs: Names = (),
    shadow: keras.layers.Layer | None = None,
    **options: Any,
) -> SplitModel:
    """Takes a Functional or Sequential model apart, and returns a `SplitModel` on the same layers.

    Compile and train the result, and not `model`, which has no guard.

    Args:
        model: Your model, with both halves in one graph.
        cut: The layer or layers whose outputs cross, by name or as objects; or those outputs. What they
            depend on is the partner's, and every other input is your own. Masks cross with their tensors.
        guard: A name from `lg.guards.names()` with its strength, such as "sum-kl:0.16", or a guard object.
        ids, users, looks, groups, public, sample_weights, partner_pretrained, shadow_inputs: As on
            `SplitModel`.
        partner_inputs: All the inputs that the partner holds, so that one which misses the cut is refused.
        shadow: The same model built a second time and untrained, if its head cannot be copied.
        **options: For the guard, such as `key_file`.

    Example:
        ad = keras.Input([], dtype="int64", name="ad")
        model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))

        model = lg.protect(model, cut="tower", guard="label-dp:1", ids="id", key_file="labels.key")
        model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
        ids = np.arange(200)
        model.fit({"ad": ids % 10, "id": ids}, ids % 10 < 2, batch_size=100, epochs=2)
        assert model.privacy_statement().epsilon == 1  # With IDs, further epochs cost nothing.
    """
    graph = _graph_of(model)
    crossing = _cut_tensors(graph, cut)
    partner, head = _halves(graph, crossing, partner_inputs)
    if (second := _compat.graph_of(shadow)) is not None and (twins := _twin_tensors(graph, second)):
        _, shadow = _halves(second, {name: twins[id(x)] for name, x in crossing.items()}, None)
    protected = SplitModel(
        partner,
        head,
        guard=guard,
        ids=ids,
        users=users,
        looks=looks,
        groups=groups,
        public=public,
        sample_weights=sample_weights,
        partner_pretrained=partner_pretrained,
        shadow_inputs=shadow_inputs,
        shadow=shadow,
        input_names=keras.tree.pack_sequence_as(graph.input, names_of(graph.input)),
        **{"name": model.name, "dtype": model.dtype_policy, **options},
    )
    protected._layout.users_inputs = graph.input
    return protected


def _twin_tensors(graph: keras.Model, second: keras.Model) -> dict[int, Any]:
    """Each of `second`'s tensors by the `id` of the same in `graph`. Empty unless they were built alike."""

    def tensors(model: keras.Model) -> list[Any]:
        return [*model.inputs, *(x for node in _compat.nodes_in_order(model) for x in node.output_tensors)]

    ours, theirs = tensors(graph), tensors(second)
    are_alike = [x.shape for x in ours] == [x.shape for x in theirs]
    return dict(zip(map(id, ours), theirs, strict=True)) if are_alike else {}


def _halves(
    graph: keras.Model, crossing: Mapping[str, Any], partner_inputs: Names | None
) -> tuple[keras.Model, keras.Model]:
    """The partner's half and the head, on the same layers."""
    inputs = dict(zip(names_of(graph.input), graph.inputs, strict=True))
    partner_nodes = nodes_behind(graph, list(crossing.values()))
    # Older Keras passes a mask on as an argument of its own.
    masks = {name: mask for name, x in crossing.items() if (mask := _compat.mask_of(x)) is not None}
    head_nodes = nodes_behind(graph, graph.outputs, stop_at=[*crossing.values(), *masks.values()])

    theirs = _inputs_read(inputs, partner_nodes, list(crossing.values()))
    _refuse_routes(graph, crossing, masks, partner_nodes, head_nodes, theirs)
    crosses = {*map(id, crossing.values())}
    read_by_head = _inputs_read(inputs, head_nodes, graph.outputs)
    own = {name: x for name, x in read_by_head.items() if id(x) not in crosses}
    if partner_inputs is not None:
        _check_partner_inputs(as_names(partner_inputs), inputs, theirs, own, head_nodes)

    used = {*(id(x) for node in head_nodes for x in node.input_tensors), *map(id, graph.outputs)}
    crossing = {name: x for name, x in crossing.items() if id(x) in used or id(masks.get(name)) in used}
    partner, cut_names = _partner(partner_nodes, theirs, crossing)
    sent = dict(zip(cut_names, partner.outputs, strict=True))
    return partner, _head(graph, head_nodes, crossing, masks, sent, own)


def _graph_of(model: Any) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise ValueError(f"protect takes a Keras 3 model, but this is a {_checks.kind_of(model)}.")
    if (graph := _compat.graph_of(model)) is None:
        raise ValueError(
            f"{model.name!r} has no graph to take apart. Start a Sequential model with keras.Input; or, for "
            "a subclassed model, give its two halves to lg.SplitModel(partner, head)."
        )
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise ValueError(
                f"{type(model).__name__} has its own {method}, which the guarded step cannot run. Protect "
                "keras.Model(model.input, model.output), and give its losses to compile."
            )
    return graph


def _cut_tensors(graph: keras.Model, cut: Any) -> dict[str, Any]:
    """The tensors that cross, named after the layers that make them."""
    made = [(name, x, None) for name, x in zip(names_of(graph.input), graph.inputs, strict=True)]
    for node in _compat.nodes_in_order(graph):
        made += [(node.operation.name, x, node.operation) for x in node.output_tensors]
    found: dict[int, tuple[str, Any]] = {}
    for part in cut if isinstance(cut, list | tuple | set) else [cut]:
        if isinstance(part, str):
            matches = [(name, x) for name, x, _ in made if name == part]
        else:
            matches = [(name, x) for name, x, maker in made if part is x or part is maker]
        if not matches:
            raise ValueError(_not_found(graph, getattr(part, "name", part)))
        found |= {id(x): (name, x) for name, x in matches}
    if not any("float" in x.dtype for _, x in found.values()):
        raise ValueError("cut names no layer with a float output. Name the partner's last layers.")
    counts, seen, tensors = Counter(name for name, _ in found.values()), Counter[str](), {}
    for name, x in found.values():
        if x.sparse or getattr(x, "ragged", False) or not x.shape or x.dtype == "string":
            raise ValueError(
                f"The output of {name!r} must be dense numbers to cross the cut. Pad or pool it."
            )
        tensors[name if counts[name] == 1 else f"{name}_{seen[name]}"] = x
        seen[name] += 1
    return tensors


def _not_found(graph: keras.Model, name: Any) -> str:
    for layer in graph.layers:
        if any(inner.name == name for inner in _compat.all_layers(layer)[1:]):
            return (
                f"The layer {name!r} lies inside {layer.name!r}, which cannot be cut. Name {layer.name!r}, "
                "or call its layers directly when you build the model."
            )
    names = [layer.name for layer in graph.layers]
    return f"The model has no layer {name!r} to cut at. Its layers are {listed(names[:40])}."


def _inputs_read(inputs: Mapping[str, Any], nodes: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
    read = {*(id(x) for node in nodes for x in node.input_tensors), *map(id, outputs)}
    return {name: x for name, x in inputs.items() if id(x) in read}


def _refuse_routes(
    graph: keras.Model,
    crossing: Mapping[str, Any],
    masks: Mapping[str, Any],
    partner_nodes: Sequence[Any],
    head_nodes: Sequence[Any],
    theirs: Mapping[str, Any],
) -> None:
    allowed = {*map(id, crossing.values()), *map(id, masks.values())}
    below = {id(x): f"the input {name!r}" for name, x in theirs.items()}
    below |= {id(x): f"the layer {n.operation.name!r}" for n in partner_nodes for x in n.output_tensors}
    readers = [(n.operation.name, x) for n in head_nodes if n not in partner_nodes for x in n.input_tensors]
    for reader, x in [*readers, *(("the model's output", x) for x in graph.outputs)]:
        if id(x) in below and id(x) not in allowed:
            raise ValueError(
                f"There is a route around the cut: {reader!r} reads {below[id(x)]}, which is the partner's. "
                f"If the partner runs {reader!r}, add it, or the last layer of its branch, to cut=. If you "
                "hold that feature too, give your copy an input of its own."
            )


def _check_partner_inputs(
    named: Sequence[str],
    inputs: Mapping[str, Any],
    theirs: Mapping[str, Any],
    own: Mapping[str, Any],
    head_nodes: Sequence[Any],
) -> None:
    if unknown := [name for name in named if name not in inputs]:
        raise ValueError(f"partner_inputs names {listed(unknown)}, but the inputs are {listed(inputs)}.")
    for name in named:
        if name in own:
            readers = (n.operation.name for n in head_nodes if any(x is own[name] for x in n.input_tensors))
            raise ValueError(
                f"There is a route around the cut: the partner's input {name!r} reaches the loss through "
                f"{next(readers, 'the output')!r}. Add the last layer of that branch to cut=."
            )
    if unnamed := [name for name in theirs if name not in named]:
        raise ValueError(
            f"The cut depends on {listed(unnamed)}, which partner_inputs leaves out. Name it there, or cut "
            "before the layer that reads it."
        )


def _partner(
    nodes: Sequence[Any], theirs: Mapping[str, Any], crossing: Mapping[str, Any]
) -> tuple[keras.Model, list[str]]:
    """The partner's half, and the names of its outputs: the cut, and then its masks."""
    inputs = {name: input_like(x, name) for name, x in theirs.items()}
    given = {id(x): inputs[name] for name, x in theirs.items()}
    outputs = dict(zip(crossing, replay(nodes, given, list(crossing.values())), strict=True))
    shapes = _mask_shapes(keras.Model(list(inputs.values()), list(outputs.values())))
    for (name, x), shape in zip(list(outputs.items()), shapes, strict=True):
        if shape is not None:
            outputs[f"{name}_mask"] = MaskOf(shape[1:], name=f"{name}_mask")(x)
    return keras.Model(_one_or_list(inputs), _one_or_list(outputs), name="partner"), list(outputs)


def _mask_shapes(partner: keras.Model) -> list[Any]:
    """From a trace, since a nested model shows its masks only when it runs."""
    if not any(_may_make_mask(layer) for layer in _compat.all_layers(partner)[1:]):
        return [None] * len(partner.outputs)
    shapes: list[Any] = []

    def trace(inputs: list[tf.Tensor]) -> None:
        masks = map(_compat.mask_of, keras.tree.flatten(partner(inputs, training=False)))
        shapes[:] = [None if mask is None else tuple(mask.shape) for mask in masks]

    def spec(x: Any) -> Any:
        ragged = getattr(x, "ragged", False)
        kind = tf.SparseTensorSpec if x.sparse else tf.RaggedTensorSpec if ragged else tf.TensorSpec
        return kind(x.shape, x.dtype)

    tf.function(trace, autograph=False).get_concrete_function([spec(x) for x in partner.inputs])
    return shapes


def _may_make_mask(layer: keras.layers.Layer) -> bool:
    if isinstance(layer, keras.layers.Embedding):
        return bool(layer.mask_zero)
    passes_masks_on = type(layer).__module__.startswith("keras.")
    return not passes_masks_on or isinstance(layer, keras.layers.Masking | keras.layers.Lambda)


def _head(
    graph: keras.Model,
    nodes: Sequence[Any],
    crossing: Mapping[str, Any],
    masks: Mapping[str, Any],
    sent: Mapping[str, Any],
    own: Mapping[str, Any],
) -> keras.Model:
    inputs = {name: input_like(x, name) for name, x in {**sent, **own}.items()}
    given = {id(x): inputs[name] for name, x in own.items()}
    for name, x in crossing.items():
        mask = inputs[f"{name}_mask"] if f"{name}_mask" in sent.keys() - crossing.keys() else None
        given[id(x)] = inputs[name] if mask is None else WithMask(name=f"{name}_masked")([inputs[name], mask])
        if mask is not None and name in masks:
            given[id(masks[name])] = mask
    outputs = keras.tree.pack_sequence_as(graph.output, replay(nodes, given, graph.outputs))
    return keras.Model(_one_or_list(inputs), outputs, name="head")


def _one_or_list(tensors: Mapping[str, Any]) -> Any:
    return list(tensors.values()) if len(tensors) > 1 else next(iter(tensors.values()))
