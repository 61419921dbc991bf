"""The partner's training step, for `fit` and for a real partner alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._tensors import is_float
from tf_labelguard.split._graph import listed, names_of

WHOLE = "features"  # The name of all the features together, where they come with no names.


class PartnerSide:
    """The partner's half, and the features that it reads.

    Attributes:
        names: Those features. A Functional half names its own. With None it gets all but the `withheld`.
    """

    def __init__(
        self, layer: keras.Layer, names: list[str] | None = None, withheld: Iterable[Any] = ()
    ) -> None:
        self.layer, self.graph = layer, _compat.graph_of(layer)
        self.names, self.withheld = names, set(withheld)
        if self.graph is not None:
            inputs = names_of(self.graph.input)
            if names is None or set(names) == set(inputs):
                self.names = inputs
            elif len(names) != len(inputs):
                raise ValueError(
                    f"partner_inputs names {listed(names)}, but the partner's half takes {listed(inputs)}."
                )

    def __call__(self, features: Mapping[str, Any], training: bool = False) -> Any:
        return self.layer(self.argument(features), training=training)

    def read(self, features: Mapping[str, Any]) -> dict[str, Any]:
        if self.names is None:
            return {name: x for name, x in features.items() if name not in self.withheld}
        return {name: features[name] for name in self.names}

    def argument(self, features: Mapping[str, Any]) -> Any:
        """What the half is called on."""
        theirs = self.read(features)
        if self.graph is not None:
            return keras.tree.pack_sequence_as(self.graph.input, list(theirs.values()))
        return theirs[WHOLE] if list(theirs) == [WHOLE] else theirs

    def run(self, argument: Any, *, training: bool) -> tuple[Any, tf.Tensor]:
        """The cut, with no float narrower than float32, and the sum of the partner's own penalties."""

        def widen(x: tf.Tensor) -> tf.Tensor:
            narrow = x.dtype in (tf.float16, tf.bfloat16)
            return _compat.with_mask(tf.cast(x, tf.float32), _compat.mask_of(x)) if narrow else x

        cut = tf.nest.map_structure(widen, self.layer(argument, training=training))
        penalties = (tf.reduce_sum(tf.cast(term, tf.float32)) for term in self.layer.losses)
        return cut, sum(penalties, tf.zeros([]))

    def gradients(
        self, tape: tf.GradientTape, ran: Any, received: Sequence[tf.Tensor], optimizer: keras.Optimizer
    ) -> list[Any]:
        """Those of the half's weights, with the optimizer's own loss scale.

        Args:
            ran: What `run` returned under `tape`.
            received: The gradient of each float tensor of the cut.
        """
        outputs = [*filter(is_float, tf.nest.flatten(ran))]
        upstream = [*received, tf.constant(1 / tf.distribute.get_strategy().num_replicas_in_sync)]
        if tf.is_tensor(scale := optimizer.scale_loss(1.0)) or scale != 1:
            upstream = [part * tf.cast(scale, part.dtype) for part in upstream]
        upstream = [tf.cast(part, output.dtype) for part, output in zip(upstream, outputs, strict=True)]
        return list(tape.gradient(outputs, self.layer.trainable_variables, upstream))
