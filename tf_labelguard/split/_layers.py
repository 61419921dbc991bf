"""The small layers that the halves and the shadow need where the user's graph was cut."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base._saving import register


class _MaskLayer(keras.layers.Layer):
    """Leaves its input's type alone, and by default gives its output no mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None


@register
class MaskOf(_MaskLayer):
    """Turns a tensor's mask into a tensor that can cross the cut."""

    def __init__(self, mask_shape: Sequence[int | None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mask_shape = tuple(mask_shape)

    def call(self, inputs: tf.Tensor, mask: Any = None) -> tf.Tensor:
        return tf.identity(tf.cast(mask, tf.bool))

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor((None, *self.mask_shape), "bool")


@register
class WithMask(_MaskLayer):
    """Takes `[tensor, mask]`, and gives the tensor its mask back."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.identity(inputs[0])

    def compute_mask(self, inputs: Sequence[Any], previous_mask: Any) -> Any:
        return inputs[1]


@register
class WithoutMask(_MaskLayer):
    """A tensor as it arrives from a real partner."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)


@register
class StandIn(_MaskLayer):
    """Takes the place, in the shadow, of what the head computes from inputs that the shadow may not see.

    It is the same for every row, and is called on the cut only to learn the batch's size. Floats are learnt
    and start above zero, so that a product with the cut still passes a gradient.
    """

    def __init__(self, row_shape: Sequence[int | None], value_dtype: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.row_shape, self.value_dtype = tuple(row_shape), value_dtype
        if "float" in value_dtype:
            shape = (1, 1, *(size or 1 for size in self.row_shape))
            self.value = self.add_weight(shape=shape, initializer=keras.initializers.RandomUniform(0.1, 0.5))

    def call(self, cut: tf.Tensor) -> tf.Tensor:
        def size(axis: int) -> Any:
            """An open axis follows the cut's, as two sequences of one length would."""
            is_open = axis < cut.shape.rank and cut.shape[axis] is None
            return self.row_shape[axis - 1] or (tf.shape(cut)[axis] if is_open else 1)

        shape = [tf.shape(cut)[0], *map(size, range(1, len(self.row_shape) + 1))]
        if "float" in self.value_dtype:
            values = tf.broadcast_to(tf.cast(self.value, self.value_dtype)[0], shape)
        else:
            values = (tf.ones if self.value_dtype == "bool" else tf.zeros)(shape, self.value_dtype)
        return tf.ensure_shape(values, (None, *self.row_shape))

    def compute_output_spec(self, cut: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, *self.row_shape), self.value_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "row_shape": self.row_shape, "value_dtype": self.value_dtype}
