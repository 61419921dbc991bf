"""What a guard and the training step hand to each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_labelguard.guards._loss import WithLabels


class Crossing(NamedTuple):
    """What crossed the cut in one step, with a row for each example. Only observers see it.

    A cut of several tensors is flattened and joined.
    """

    embeddings: tf.Tensor
    clean: tf.Tensor
    sent: tf.Tensor
    labels: tf.Tensor
    report: tf.Tensor  # Noise power over the clean gradient's, the sumKL reached, 1 for a fallback.
    path: str
    use: int  # Which call of the layer this is, within one step.
    # The rows that each label would have sent, before any noise: [if negative, if positive].
    candidates: Callable[[], list[tf.Tensor]] | None = None


@dataclass(frozen=True)
class Boundary:
    """The cut that a guard stands at.

    Attributes:
        tensors: What crosses, by name.
        partner_inputs, own_inputs: Each side's inputs, by name.
        shadow_inputs: Those of `own_inputs` that a shadow head may read.
        public: The outputs whose labels the partner has.
        row_names: Which of "ids", "users", "looks" and "groups" each batch will have.
        make_shadow: Makes an untrained head from `[*cut, *shadow_inputs]` to outputs like the head's.
    """

    tensors: Mapping[str, tf.TensorSpec]
    partner_inputs: Sequence[str] = ()
    own_inputs: Sequence[str] = ()
    shadow_inputs: Sequence[str] = ()
    public: Sequence[str] = ()
    row_names: Sequence[str] = ()
    make_shadow: Callable[[], keras.layers.Layer] | None = None


@dataclass(frozen=True)
class Target:
    """One output that has a loss, with this batch's true labels."""

    name: str
    index: int  # Among the head's outputs.
    shape: tf.TensorShape
    labels: Any
    loss: WithLabels  # It knows what the predictions mean.
    public: bool = False
    weighted: bool = False
    weights: tf.Tensor | None = None  # One for each row, and only if the partner knows them.


# A batch's "ids", "users", "looks" and "groups", where the user named them, and the partner's "features".
RowNames = Mapping[str, Any]
# Each call starts one pass over the training rows.
Batches = Callable[[], Iterable[tuple[Sequence[Target], RowNames]]]


@dataclass(frozen=True)
class HeadPass:
    """The served head's pass over one batch.

    Attributes:
        cut: The partner's tensors, flat.
        own: The label holder's own inputs, by name.
        predictions: The head's outputs, flat.
        clean: Gives the true gradient of each float tensor of the cut, with no loss scale.
        admitted: What `Guard.admit` returned for this batch.
        scale_loss: Applies the loss scale of the optimizer that trains the guard's own weights.
        head_variables: The served head's trainable variables.
    """

    cut: Sequence[tf.Tensor]
    own: Mapping[str, Any]
    predictions: Sequence[tf.Tensor]
    targets: Sequence[Target]
    clean: Callable[[], list[tf.Tensor]]
    admitted: Any
    scale_loss: Callable[[tf.Tensor], tf.Tensor]
    head_variables: Sequence[keras.Variable]


@dataclass(frozen=True)
class Reply:
    """A guard's answer to one batch.

    Attributes:
        sent: The gradient of each float tensor of the cut. The partner receives this and nothing else.
        gradients: Those of the guard's own trainable variables, with their loss scale.
        private_loss: A loss that no true label enters, if the guard has one.
    """

    sent: list[tf.Tensor]
    gradients: list[Any] = field(default_factory=list)
    private_loss: tf.Tensor | None = None
