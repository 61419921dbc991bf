"""The label holder's training step. `fit`, the comparison, the audits and a real party all take this one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._shadow_guard import ShadowGuard, labelled_rows
from tf_labelguard.guards._step_parts import Boundary, HeadPass, Target
from tf_labelguard.guards._tensors import dense, detached, is_float
from tf_labelguard.split._graph import input_like, listed, names_of
from tf_labelguard.split._layers import WithMask, WithoutMask
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._outputs import Outputs
from tf_labelguard.split._shadow_graph import build_shadow

WeightKind = Literal["public", "private"]
_WHOSE_WEIGHTS = (
    'Say whether the partner knows these weights. With sample_weights="public", as for a click mask, they '
    'also shape its gradient. With sample_weights="private", as for weights that follow from labels, only '
    "your head uses them."
)


class Labels(NamedTuple):
    """A batch's true labels and their weights, in any of the forms that Keras takes."""

    values: Any
    weights: Any = None
    by_class: bool = False  # The weights come from `class_weight`, so they are private.


class Answer(NamedTuple):
    sent: list[tf.Tensor]  # The partner's, for each float tensor of the cut. The rest stays here.
    predictions: Any
    loss: tf.Tensor
    private_loss: tf.Tensor | None
    gradients: list[Any]
    variables: list[keras.Variable]
    variables_read: Sequence[tf.Variable]


class LabelSide:
    """A head and its guard. The head takes the cut, or a list of the cut's tensors and our own inputs.

    A Functional head may take a dict instead. A step is `admit`, on the host, and then `answer`.

    Attributes:
        loss: As `compile` takes it.
        compiled_loss: Keras's own sum over the outputs, if a compiled model gave the loss.
    """

    def __init__(
        self,
        head: keras.layers.Layer,
        guard: Guard,
        *,
        own_inputs: Sequence[str] | None = None,
        shadow_inputs: Sequence[str] = (),
        public: Sequence[str] = (),
        shadow: keras.layers.Layer | None = None,
        sample_weights: WeightKind | None = None,
    ) -> None:
        if sample_weights is not None:
            _checks.choice("sample_weights", sample_weights, get_args(WeightKind))
        self.head, self.guard, self.graph = head, guard, _compat.graph_of(head)
        self.own_inputs = None if own_inputs is None else list(own_inputs)
        self.shadow_inputs, self._public, self.given_shadow = list(shadow_inputs), list(public), shadow
        self.sample_weights, self.shadow_reads_all = sample_weights, False
        self.loss: Any = None
        self.compiled_loss: Callable[[Any, Any, Any], tf.Tensor] | None = None
        self._places: list[int] = []  # Where each input of `graph` is in `[*cut, *own]`.
        self.cut_specs: dict[str, tf.TensorSpec] = {}

    @property
    def connected(self) -> bool:
        return bool(self.cut_specs)

    @property
    def proof(self) -> ShadowGuard | None:
        """The guard, if it has a proof."""
        return self.guard if isinstance(self.guard, ShadowGuard) and self.guard.enabled else None

    def name_own_inputs(self, cut: Any) -> list[str]:
        """Reads them from a Functional head, which `cut` fills first."""
        if self.graph is None:
            return self.own_inputs or []
        names, count = names_of(self.graph.input), len(tf.nest.flatten(cut))
        crossing = names[:count]
        if isinstance(cut, Mapping) and set(cut) <= set(names):
            crossing = sorted(cut)
        elif isinstance(self.graph.input, Mapping):
            crossing = [str(key) for key in self.graph.input if key not in (self.own_inputs or ())][:count]
        own = [name for name in names if name not in crossing]
        if len(names) < count or (self.own_inputs is not None and len(self.own_inputs) != len(own)):
            raise ValueError(
                f"The head's inputs are {listed(names)}. They must be the {count} tensors of the cut, and "
                "then your own inputs."
            )
        if self.own_inputs is not None and set(self.own_inputs) == set(own):
            own = self.own_inputs
        self._places = [[*crossing, *own].index(name) for name in names]
        return self.own_inputs or own

    def as_received(self, cut: Any) -> Any:
        """Where masks cross as tensors of their own, the others arrive without them."""
        if not any(isinstance(layer, WithMask) for layer in getattr(self.graph, "layers", ())):
            return cut
        return tf.nest.map_structure(lambda x: WithoutMask()(x), cut)

    def argument(self, cut: Any, own: Mapping[str, Any]) -> Any:
        """What the head is called on."""
        features = [own[name] for name in self.own_inputs or ()]
        if self.graph is not None:
            flat = [*tf.nest.flatten(cut), *features]
            return keras.tree.pack_sequence_as(self.graph.input, [flat[place] for place in self._places])
        if not features:
            return cut
        return [*cut, *features] if isinstance(cut, list | tuple) else [cut, *features]

    def connect(
        self,
        cut: Any,
        own: Mapping[str, Any],
        *,
        partner_inputs: Sequence[str] = (),
        row_names: Sequence[str] = (),
    ) -> None:
        """Tells the guard where it stands. Of `cut` and `own` only shapes and types are read."""
        self.own_inputs = self.name_own_inputs(cut)
        if self.shadow_reads_all:
            self.shadow_inputs = list(self.own_inputs)
        if unknown := [name for name in self.shadow_inputs if name not in self.own_inputs]:
            raise ValueError(
                f"shadow_inputs names {listed(unknown)}, but your own inputs are {listed(self.own_inputs)}."
            )
        count = len(tf.nest.flatten(cut))
        graph, flat = self._whole_graph(cut, own)
        names = sorted(cut) if isinstance(cut, Mapping) else self._cut_names(flat[:count])
        self.outputs = Outputs(graph.output, getattr(self.graph, "output_names", None), self._public)
        self.own_tensors = own_tensors = dict(zip(self.own_inputs, flat[count:], strict=True))
        visible = [*flat[:count], *(own_tensors[name] for name in self.shadow_inputs)]

        def make_shadow() -> keras.Model:
            return build_shadow(self.head, graph, visible, self.given_shadow)

        specs = {name: _crossing_spec(x) for name, x in zip(names, flat, strict=False)}
        self.guard.connect(
            Boundary(
                tensors=specs,
                partner_inputs=tuple(partner_inputs),
                own_inputs=tuple(self.own_inputs),
                shadow_inputs=tuple(self.shadow_inputs),
                public=tuple(self.outputs.public),
                row_names=tuple(row_names),
                make_shadow=make_shadow,
            )
        )
        self.cut_specs = specs

    def _cut_names(self, tensors: Sequence[Any]) -> list[str]:
        if self.graph is None or any(x.name.startswith(("keras_tensor", "input_layer")) for x in tensors):
            return ["cut"] if len(tensors) == 1 else [f"cut_{index}" for index in range(len(tensors))]
        return [x.name for x in tensors]

    def _whole_graph(self, cut: Any, own: Mapping[str, Any]) -> tuple[keras.Model, list[Any]]:
        """The head as a Functional model, and its inputs in the order `[*cut, *own]`."""
        if self.graph is not None:
            by_place = dict(zip(self._places, self.graph.inputs, strict=True))
            flat = [by_place[place] for place in sorted(by_place)]
            if self.given_shadow is None:
                return self.graph, flat
            count = len(tf.nest.flatten(cut))
            cut, own = flat[:count], dict(zip(self.own_inputs or (), flat[count:], strict=True))
        cut = tf.nest.map_structure(input_like, cut)
        own = {name: tf.nest.map_structure(input_like, part) for name, part in own.items()}
        flat = [*tf.nest.flatten(cut), *own.values()]
        return keras.Model(keras.tree.flatten(flat), self.head(self.argument(cut, own))), flat

    def _has_public_weights(self, labels: Labels) -> bool:
        return self.sample_weights == "public" and not labels.by_class

    def targets(self, labels: Labels) -> list[Target]:
        """What the guard sees of the labels. It raises if the guard cannot protect them."""
        are_public = self._has_public_weights(labels)
        targets = self.outputs.targets(self.loss, labels.values, labels.weights, are_public)
        is_unsaid = self.sample_weights is None and not labels.by_class
        if self.guard.has_proof and is_unsaid and any(target.weighted for target in targets):
            raise ValueError(_WHOSE_WEIGHTS)
        self.guard.check_targets(targets)
        return targets

    def filled_in(self, labels: Labels) -> Labels:
        """For the head's loss and metrics: 0 where a row of public weight 0 has no label."""
        if not self._has_public_weights(labels):
            return labels
        return labels._replace(values=self.outputs.filled_in(self.loss, labels.values, labels.weights))

    def prepare(self, batches: Callable[[], Iterable[tuple[Labels, Mapping[str, Any]]]]) -> None:
        """Shows all training rows, with their row names, to a guard that must see them before a step."""
        self.guard.prepare(
            lambda: (labelled_rows(self.targets(labels), names) for labels, names in batches())
        )

    def admit(self, labels: Labels, row_names: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        """What the guard admits of a batch, and the checks that must pass before anything learns from it."""
        with self.guard.collecting_errors() as checks:
            targets = self.targets(labels)
            with tf.control_dependencies(list(checks)):
                admit = self.guard.admit if self.proof is None else self.proof.admit_labelled
                return admit(targets, row_names), checks

    def served_loss(self, labels: Labels, predictions: Any) -> tf.Tensor:
        """The loss on true labels, with the head's own penalties. Like Keras's, it is one replica's share."""
        labels = self.filled_in(labels)
        if self.compiled_loss is not None:
            terms = [self.compiled_loss(labels.values, predictions, labels.weights)]
        else:
            flat, targets = tf.nest.flatten(predictions), self.outputs.targets(self.loss, labels.values)
            weights = self.outputs.each(labels.weights, [target.index for target in targets])
            terms = [each.loss.value(each.labels, flat[each.index], weights[each.index]) for each in targets]
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        terms += [tf.reduce_sum(tf.cast(term, tf.float32)) / replicas for term in self.head.losses]
        return tf.add_n([tf.cast(term, tf.float32) for term in terms])

    def answer(
        self, cut: Any, own: Mapping[str, Any], labels: Labels, admitted: Any, optimizer: SplitOptimizer
    ) -> Answer:
        cut = detached(self.as_received(cut))  # No gradient reaches the partner through this graph.
        argument, floats = self.argument(cut, own), [*filter(is_float, tf.nest.flatten(cut))]
        variables = self.head.trainable_variables
        with tf.GradientTape() as tape:
            tape.watch(floats)
            predictions = self.head(argument, training=True)
            loss = self.served_loss(labels, predictions)
            scaled = optimizer.head.scale_loss(loss)
        variables_read = tape.watched_variables()
        of_cut, gradients = tape.gradient(scaled, [floats, variables])

        def clean() -> list[tf.Tensor]:
            parts = [dense(gradient, x) for gradient, x in zip(of_cut, floats, strict=True)]
            if tf.is_tensor(scale := optimizer.head.scale_loss(1.0)) or scale != 1:
                return [part / tf.cast(scale, part.dtype) for part in parts]
            return parts

        reply = self.guard.reply(
            HeadPass(
                cut=tf.nest.flatten(cut),
                own=own,
                predictions=tf.nest.flatten(predictions),
                targets=self.targets(labels),
                clean=clean,
                admitted=admitted,
                scale_loss=optimizer.shadow.scale_loss,
                head_variables=variables,
            )
        )
        if reply.gradients:
            gradients, variables = [*gradients, *reply.gradients], [*variables, *self.guard_variables]
        return Answer(reply.sent, predictions, loss, reply.private_loss, gradients, variables, variables_read)

    def private_loss(self, cut: Any, own: Mapping[str, Any], labels: Labels, admitted: Any) -> tf.Tensor:
        """The shadow's loss, without training."""
        if self.proof is None:
            raise ValueError("Only a guard with a proof has a private loss. Use predict, and your own loss.")
        flat = tf.nest.flatten(self.as_received(cut))
        return self.proof.private_loss(flat, own, self.targets(labels), admitted)

    @property
    def guard_variables(self) -> list[keras.Variable]:
        """What the guard trains for itself."""
        shadow = self.guard.shareable_head
        return [] if shadow is None else list(shadow.trainable_variables)


def _crossing_spec(tensor: Any) -> tf.TensorSpec:
    dtype = "float32" if tensor.dtype in ("float16", "bfloat16") else tensor.dtype
    return tf.TensorSpec((None, *tensor.shape[1:]), dtype)
