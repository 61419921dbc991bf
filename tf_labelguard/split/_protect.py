"""`protect`: builds the two halves of a whole model, on the same layers."""

from typing import TYPE_CHECKING, Any, TypedDict

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.privacy._opening import PathLike
from tf_labelguard.split._cut import Cut
from tf_labelguard.split._graph import Graph, as_names, input_like, listed, replay
from tf_labelguard.split._label_side import WeightKind
from tf_labelguard.split._layers import MaskOf, WithMask
from tf_labelguard.split._model import Names, SplitModel

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """What `protect` passes on to `SplitModel`, and that to a guard which is given by name."""

    ids: str | None
    users: str | None
    looks: str | None
    groups: Names | None
    public: Names
    sample_weights: WeightKind | None
    partner_pretrained: bool
    shadow_inputs: Names
    key_file: PathLike | None
    account_dir: PathLike | None
    max_epsilon: float | None
    task: str
    revision: int
    rows_per_user: int
    from_logits: bool | list[bool] | None
    multi_label: bool | None
    passes: int | None
    seed: int | None


def protect(
    model: keras.Model,
    *,
    cut: Any,
    guard: str | Guard = "label-dp:1",
    partner_inputs: Names | None = None,
    shadow: keras.layers.Layer | None = None,
    **options: "Unpack[Options]",
) -> SplitModel:
    """Takes a Functional or Sequential model apart, and returns a `SplitModel` on the same layers.

    Compile and train the result, and not `model`, which has no guard.

    Args:
        model: Your model, with both halves in one graph.
        cut: The layer or layers whose outputs cross, by name or as objects; or those outputs. What they
            depend on is the partner's, and every other input is your own. Masks cross with their tensors.
        guard: A name from `lg.guards.names()` with its strength, such as "sum-kl:0.16", or a guard object.
        partner_inputs: All the inputs that the partner holds, so that one which misses the cut is refused.
        shadow: The same model built a second time and untrained, if its head cannot be copied.
        **options: `ids`, `users`, `looks`, `groups`, `public`, `sample_weights`, `partner_pretrained` and
            `shadow_inputs`, as on `SplitModel`. All others go to the guard, such as `key_file`.

    Example:
        ad = keras.Input([], dtype="int64", name="ad")
        model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))

        model = lg.protect(model, cut="tower", guard="label-dp:1", ids="id", key_file="labels.key")
        model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
        ids = np.arange(200)
        model.fit({"ad": ids % 10, "id": ids}, ids % 10 < 2, batch_size=100, epochs=2)
        assert model.privacy_statement().epsilon == 1  # With IDs, further epochs cost nothing.
    """
    graph, named = _graph_of(model), as_names(partner_inputs or ())
    found = Cut(graph, cut, named)
    if partner_inputs is not None and (unnamed := [n for n in found.partner_inputs if n not in named]):
        raise ValueError(
            f"The cut depends on {listed(unnamed)}, which partner_inputs leaves out. Name it there, or cut "
            "before the layer that reads it."
        )
    if (second := _compat.graph_of(shadow)) is not None and (twin := _same_cut_in(Graph.of(second), found)):
        _, shadow = _halves(twin)
    names = keras.tree.pack_sequence_as(graph.model.input, list(graph.inputs))
    settings = {"name": model.name, "dtype": model.dtype_policy, **options}
    protected = SplitModel(*_halves(found), guard=guard, shadow=shadow, input_names=names, **settings)
    protected._owners.users_inputs = graph.model.input
    return protected


def _graph_of(model: Any) -> Graph:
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
    return Graph.of(graph)


def _same_cut_in(second: Graph, cut: Cut) -> Cut | None:
    """None unless `second` was built like the graph of `cut`."""

    def tensors(graph: Graph) -> list[keras.KerasTensor]:
        return [*graph.inputs.values(), *(x for call in graph.calls for x in call.outputs)]

    ours, theirs = tensors(cut.graph), tensors(second)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return None
    twins = dict(zip(map(id, ours), theirs, strict=True))
    return Cut(second, [twins[id(x)] for x in cut.tensors.values()])


def _halves(cut: Cut) -> tuple[keras.Model, keras.Model]:
    """The partner's half and the head. Between them go the tensors that the head reads, then their masks."""
    read = cut.read_by_head
    crossing = {name: x for name, x in cut.tensors.items() if {id(x), id(cut.masks.get(name))} & read}
    theirs = {id(x): input_like(x, name) for name, x in cut.partner_inputs.items()}
    sent = dict(zip(crossing, replay(cut.partner_calls, theirs, list(crossing.values())), strict=True))
    shapes = _mask_shapes(keras.Model(list(theirs.values()), sent))
    masks = {name: MaskOf(shapes[name], name=f"{name}_mask")(x) for name, x in sent.items() if name in shapes}
    outputs = _one_or_list(*sent.values(), *masks.values())
    partner = keras.Model(_one_or_list(*theirs.values()), outputs, name="partner")

    received = {id(crossing[name]): input_like(x, name) for name, x in sent.items()}
    received_masks = {name: input_like(mask, f"{name}_mask") for name, mask in masks.items()}
    own = {id(x): input_like(x, name) for name, x in cut.own_inputs.items()}
    given = {**received, **own}
    for name, mask in received_masks.items():
        given[id(crossing[name])] = WithMask(name=f"{name}_masked")([received[id(crossing[name])], mask])
        if name in cut.masks:
            given[id(cut.masks[name])] = mask
    inputs = _one_or_list(*received.values(), *received_masks.values(), *own.values())
    return partner, keras.Model(inputs, replay(cut.head_calls, given, cut.graph.model.output), name="head")


def _mask_shapes(partner: keras.Model) -> dict[str, tuple[int | None, ...]]:
    """A row's shape in each output's mask. It takes a trace, since a nested model shows masks only then."""
    shapes = {}

    def trace(inputs: list[tf.Tensor]) -> None:
        for name, x in partner(inputs, training=False).items():
            if (mask := _compat.mask_of(x)) is not None:
                shapes[name] = tuple(mask.shape[1:])

    def spec(x: keras.KerasTensor) -> tf.TypeSpec:
        kind = tf.SparseTensorSpec if x.sparse else tf.RaggedTensorSpec if x.ragged else tf.TensorSpec
        return kind(x.shape, x.dtype)

    if any(_may_make_mask(layer) for layer in _compat.all_layers(partner)[1:]):
        tf.function(trace, autograph=False).get_concrete_function([spec(x) for x in partner.inputs])
    return shapes


def _may_make_mask(layer: keras.layers.Layer) -> bool:
    if isinstance(layer, keras.layers.Embedding):
        return bool(layer.mask_zero)
    passes_masks_on = type(layer).__module__.startswith("keras.")
    return not passes_masks_on or isinstance(layer, keras.layers.Masking | keras.layers.Lambda)


def _one_or_list(*tensors: keras.KerasTensor) -> Any:
    return list(tensors) if len(tensors) > 1 else tensors[0]
