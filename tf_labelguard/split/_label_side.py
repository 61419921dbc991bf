"""The label holder's training step. `fit`, the comparison, the audits and a real party all take this one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import keras
import tensorflow as tf

from tf_labelguard import guards
from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._keyed_guard import KeyedGuard
from tf_labelguard.guards._step_parts import Boundary, HeadPass, RowNames, Target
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


class Batch(NamedTuple):
    """What the label holder has of some rows. Labels and weights may have any form that Keras takes."""

    features: Mapping[str, Any]
    labels: Any
    weights: Any = None
    by_class: bool = False  # The weights come from `class_weight`, so they are private.
    row_names: RowNames = {}  # noqa: RUF012
    admitted: Any = None  # What `Guard.admit` returned.
    passed: tf.Tensor | None = None  # It is there once the checks of `LabelSide.admit` have passed.


class Answer(NamedTuple):
    sent: list[tf.Tensor]  # The partner's, for each float tensor of the cut. The rest stays here.
    predictions: Any
    loss: tf.Tensor
    private_loss: tf.Tensor | None
    gradients: list[Any]
    variables: list[keras.Variable]
    variables_read: Sequence[tf.Variable]
    checks: list[tf.Operation | tf.Tensor]  # They must pass before anything is learnt.


def require_layers(**halves: Any) -> None:
    for role, half in halves.items():
        if not isinstance(half, keras.layers.Layer):
            raise ValueError(f"{role} must be a Keras 3 layer or model, but is a {_checks.kind_of(half)}.")


def make_guard(guard: str | guards.GuardSpec | Guard | None, options: Mapping[str, Any]) -> Guard:
    """A guard with no use for a seed or a key ignores them, so that only its name has to change."""
    if isinstance(guard, str | guards.GuardSpec):
        shared = {name: options[name] for name in ("seed", "key_file", "account_dir") if name in options}
        return guards.make(guard, shared, **{name: options[name] for name in options if name not in shared})
    _checks.not_keras_2(guard=guard)
    if not isinstance(guard, Guard):
        raise ValueError(f'guard must be a guard or a name such as "label-dp:1", but is {guard!r}.')
    if options:
        raise ValueError(f"A guard object has its settings already. Give {listed(options)} to it, not here.")
    return guard


@dataclass(eq=False)
class LabelSide:
    """A head and its guard. A step is `admit`, on the host, and then `answer`.

    The head takes the cut, or a list of the cut's tensors and our own inputs. A Functional head may take a
    dict instead. Once it is wired, the cut may come in any structure.

    Attributes:
        shadow_inputs: Those of `own_inputs` that the shadow reads. With `shadow_reads_all` it reads all.
        shadow: The user's own copy of the head, if they gave one.
        loss: As `compile` takes it.
        compiled_loss: Keras's own sum over the outputs, if a compiled model gave the loss.
        cut_specs: Empty until `connect`.
        wiring: The head's argument, with a place in the cut or an own input's name for each tensor.
    """

    head: keras.layers.Layer
    guard: Guard
    own_inputs: Sequence[str] = ()
    shadow_inputs: Sequence[str] = ()
    public: Sequence[str] = ()
    shadow: keras.layers.Layer | None = None
    sample_weights: WeightKind | None = None
    shadow_reads_all: bool = False
    loss: Any = None
    compiled_loss: Callable[[Any, Any, Any], tf.Tensor] | None = None
    cut_specs: dict[str, tf.TensorSpec] = field(default_factory=dict)
    wiring: Any = None

    def __post_init__(self) -> None:
        if self.sample_weights is not None:
            _checks.choice("sample_weights", self.sample_weights, get_args(WeightKind))
        if getattr(self.guard, "head", None) not in (None, self.head):
            raise ValueError("This guard wraps another head. Make it with none: lg.LabelDP(epsilon=1).")
        self.graph = _compat.graph_of(self.head)

    @property
    def proof(self) -> KeyedGuard | None:
        """The guard, if it has a proof."""
        return self.guard if isinstance(self.guard, KeyedGuard) and self.guard.enabled else None

    def wire(self, cut: Any) -> None:
        """Works out which of the head's inputs `cut` fills. Those left of a Functional head's are our own."""
        places = list(range(len(tf.nest.flatten(cut))))
        if self.graph is None:
            wired = tf.nest.pack_sequence_as(cut, places)
            first = wired if isinstance(cut, list | tuple) else [wired]
            self.wiring = [*first, *self.own_inputs] if self.own_inputs else wired
            return
        names = names_of(self.graph.input)
        crossing = names[: len(places)]
        if isinstance(cut, Mapping) and set(cut) <= set(names):
            crossing = sorted(cut)
        elif isinstance(self.graph.input, Mapping):
            crossing = [str(key) for key in self.graph.input if key not in self.own_inputs][: len(places)]
        own = [name for name in names if name not in crossing]
        self.own_inputs = self.own_inputs or own
        if len(names) != len(places) + len(self.own_inputs):
            raise ValueError(
                f"The head's inputs are {listed(names)}. They must be the {len(places)} tensors of the cut, "
                "and then your own inputs."
            )
        given = own if set(own) == set(self.own_inputs) else self.own_inputs  # Other names go by position.
        sources = dict(zip([*crossing, *own], [*places, *given], strict=True))
        self.wiring = keras.tree.pack_sequence_as(self.graph.input, [sources[name] for name in names])

    def received(self, cut: Any) -> list[tf.Tensor]:
        """The cut's tensors. Where masks cross as tensors of their own, the others arrive without them."""
        masks_cross = any(isinstance(layer, WithMask) for layer in getattr(self.graph, "layers", ()))
        return [WithoutMask()(x) if masks_cross else x for x in tf.nest.flatten(cut)]

    def argument(self, cut: Any, features: Mapping[str, Any]) -> Any:
        """What the head is called on."""
        sources = dict([*enumerate(tf.nest.flatten(cut)), *features.items()])
        return keras.tree.map_structure(sources.__getitem__, self.wiring)

    def predict(self, cut: Any, features: Mapping[str, Any], training: bool = False) -> Any:
        return self.head(self.argument(self.received(cut), features), training=training)

    def connect(
        self,
        cut: Any,
        features: Mapping[str, Any],
        partner_inputs: Sequence[str] = (),
        row_names: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Tells the guard where it stands, and returns our own inputs as symbolic tensors.

        Of `cut` and `features` only shapes and types are read, and only for a subclassed head.
        """
        self.wire(cut)
        shown = self.shadow_inputs = self.own_inputs if self.shadow_reads_all else self.shadow_inputs
        if unknown := [name for name in shown if name not in self.own_inputs]:
            raise ValueError(
                f"shadow_inputs names {listed(unknown)}, but your own inputs are {listed(self.own_inputs)}."
            )
        if self.graph is None:
            crossing = input_like(tf.nest.flatten(cut))
            own = {name: input_like(features[name], name) for name in self.own_inputs}
        else:
            inputs = dict(zip(keras.tree.flatten(self.wiring), self.graph.inputs, strict=True))
            own = {name: inputs.pop(name) for name in self.own_inputs}
            crossing = [inputs[place] for place in sorted(inputs)]
        graph = self.graph
        if graph is None or self.shadow is not None:  # The shadow then replaces the head as one layer.
            graph = keras.Model(keras.tree.flatten([crossing, own]), self.head(self.argument(crossing, own)))
        self.outputs = Outputs(graph.output, getattr(self.graph, "output_names", None), self.public)

        names = sorted(cut) if isinstance(cut, Mapping) else _cut_names(crossing)
        specs = {name: _crossing_spec(x) for name, x in zip(names, crossing, strict=True)}
        visible = [*crossing, *(own[name] for name in shown)]
        self.guard.connect(
            Boundary(
                tensors=specs,
                partner_inputs=tuple(partner_inputs),
                own_inputs=tuple(own),
                shadow_inputs=tuple(shown),
                public=tuple(self.outputs.public),
                row_names=tuple(row_names),
                make_shadow=lambda: build_shadow(self.head, graph, visible, self.shadow),
            )
        )
        self.cut_specs = specs
        return own

    def _has_public_weights(self, batch: Batch) -> bool:
        return self.sample_weights == "public" and not batch.by_class

    def targets(self, batch: Batch) -> list[Target]:
        """What the guard sees of the labels. It raises if the guard cannot protect them."""
        targets = self.outputs.targets(
            self.loss, batch.labels, batch.weights, self._has_public_weights(batch)
        )
        is_unsaid = self.sample_weights is None and not batch.by_class
        if self.guard.has_proof and is_unsaid and any(target.weighted for target in targets):
            raise ValueError(_WHOSE_WEIGHTS)
        self.guard.check_targets(targets)
        return targets

    def served_labels(self, batch: Batch) -> Any:
        """For the head's loss and metrics: 0 where a row of public weight 0 has no label."""
        if not self._has_public_weights(batch):
            return batch.labels
        return self.outputs.filled_in(self.loss, batch.labels, batch.weights)

    def prepare(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """Shows all training rows to a guard that must see them before a step."""
        self.guard.prepare(lambda: ((self.targets(batch), batch.row_names) for batch in batches()))

    def admit(self, batch: Batch) -> Batch:
        """Has the guard check the labels and pay for them. Forward passes need not wait for that."""
        with self.guard.collecting_errors() as checks:
            targets = self.targets(batch)
            with tf.control_dependencies(list(checks)):
                admitted = self.guard.admit(targets, batch.row_names)
        with tf.control_dependencies(checks):
            admitted, passed = tf.nest.map_structure(tf.identity, (admitted, True))
        return batch._replace(
            row_names={}, admitted=admitted, passed=passed
        )  # XLA takes no IDs that are text.

    def served_loss(self, batch: Batch, predictions: Any) -> tf.Tensor:
        """The loss on true labels, with the head's own penalties. Like Keras's, it is one replica's share."""
        labels = self.served_labels(batch)
        if self.compiled_loss is not None:
            terms = [self.compiled_loss(labels, predictions, batch.weights)]
        else:
            flat, targets = tf.nest.flatten(predictions), self.outputs.targets(self.loss, labels)
            weights = self.outputs.each(batch.weights, [target.index for target in targets])
            terms = [each.loss.value(each.labels, flat[each.index], weights[each.index]) for each in targets]
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        terms += [tf.reduce_sum(tf.cast(term, tf.float32)) / replicas for term in self.head.losses]
        return tf.add_n([tf.cast(term, tf.float32) for term in terms])

    def answer(self, cut: Any, batch: Batch, optimizer: SplitOptimizer) -> Answer:
        """Runs the head on an admitted batch, and has the guard reply. It changes no trainable weight."""
        cut = detached(self.received(cut))  # No gradient reaches the partner through this graph.
        floats, variables = [*filter(is_float, cut)], self.head.trainable_variables
        with tf.GradientTape() as tape:
            tape.watch(floats)
            predictions = self.head(self.argument(cut, batch.features), training=True)
            loss = self.served_loss(batch, predictions)
            scaled = optimizer.head.scale_loss(loss)
        read = tape.watched_variables()
        of_cut, gradients = tape.gradient(scaled, [floats, variables])

        def clean() -> list[tf.Tensor]:
            parts = [dense(gradient, x) for gradient, x in zip(of_cut, floats, strict=True)]
            if tf.is_tensor(scale := optimizer.head.scale_loss(1.0)) or scale != 1:
                return [part / tf.cast(scale, part.dtype) for part in parts]
            return parts

        with self.guard.collecting_errors() as checks:
            reply = self.guard.reply(
                HeadPass(
                    cut=cut,
                    own=batch.features,
                    predictions=tf.nest.flatten(predictions),
                    targets=self.targets(batch),
                    clean=clean,
                    admitted=batch.admitted,
                    scale_loss=optimizer.shadow.scale_loss,
                    head_variables=variables,
                )
            )
        if reply.gradients:
            gradients, variables = [*gradients, *reply.gradients], [*variables, *self.guard_variables()]
        checks = [batch.passed, *checks]
        return Answer(reply.sent, predictions, loss, reply.private_loss, gradients, variables, read, checks)

    def private_loss(self, cut: Any, batch: Batch) -> tf.Tensor:
        """The shadow's loss on an admitted batch, without training."""
        if self.proof is None:
            raise ValueError("Only a guard with a proof has a private loss. Use predict, and your own loss.")
        return self.proof.private_loss(
            self.received(cut), batch.features, self.targets(batch), batch.admitted
        )

    def guard_variables(self) -> list[keras.Variable]:
        """What the guard trains for itself."""
        shadow = self.guard.shareable_head
        return [] if shadow is None else list(shadow.trainable_variables)


def _cut_names(tensors: Sequence[keras.KerasTensor]) -> list[str]:
    """Keras numbers unnamed inputs anew in each process, so their names cannot serve."""
    if any(x.name.startswith(("keras_tensor", "input_layer")) for x in tensors):
        return ["cut"] if len(tensors) == 1 else [f"cut_{index}" for index in range(len(tensors))]
    return [x.name for x in tensors]


def _crossing_spec(tensor: keras.KerasTensor) -> tf.TensorSpec:
    dtype = "float32" if tensor.dtype in ("float16", "bfloat16") else tensor.dtype
    return tf.TensorSpec((None, *tensor.shape[1:]), dtype)
