"""Keras 2 layers that hand their tensors to a Keras 3 guard, and the monitor that watches them."""

import math
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
import tf_keras

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format
from tf_labelguard.guards import _max_norm, _sum_kl, _yardsticks
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._noise_guard import NoiseGuard
from tf_labelguard.guards._tensors import is_float, joined, split_like
from tf_labelguard.monitor._monitor import Monitor
from tf_labelguard.privacy import PrivacyStatement

register = tf_keras.saving.register_keras_serializable(package="tf_labelguard")

_LAYER_OPTIONS = ("name", "trainable", "dtype", "input_shape", "batch_input_shape", "batch_size")


class GuardLayer(tf_keras.layers.Layer):
    """Takes one tensor, or a list or dict of them, which are guarded together as one row for each example."""

    _guard_class: type[NoiseGuard]

    def __init__(self, **settings: Any) -> None:
        options = {name: settings.pop(name) for name in _LAYER_OPTIONS if name in settings}
        super().__init__(autocast=False, **options)
        self.supports_masking = True
        guard = self._guard_class(name=self.name.replace("/", "_"), **settings)
        self._unsaved = SimpleNamespace(guard=guard)  # Keras 2 must neither track nor save it.

    @property
    def guard(self) -> NoiseGuard:
        """The Keras 3 guard that does the work. It holds the settings, and `last_path`."""
        return self._unsaved.guard

    def check(self) -> None:
        """Raises the error of a step that ran under XLA, which cannot raise. `fit` calls this itself."""
        self.guard.check()

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What this guard guarantees, and on which assumptions."""
        return self.guard.privacy_statement(positive_rate=positive_rate)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = f"lg.keras2.{type(self).__name__}"
        _checks.not_keras_3(
            **{f"The input of {name}": (args, kwargs), f"The model around {name}": _compat.keras_3_caller()}
        )
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Any) -> None:
        shapes = [tf.TensorShape(shape) for shape in tf.nest.flatten(input_shape)]
        widths = [math.prod(size or 1 for size in shape[1:]) for shape in shapes if shape.rank]
        self.guard.build((None, sum(widths)))
        super().build(input_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Any, labels: Any = None, training: Any = None) -> Any:
        # A decorator here would hide the signature, from which Keras 2 decides what to pass.
        return self._guarded(inputs, labels, training)

    @tf.autograph.experimental.do_not_convert
    def _guarded(self, inputs: Any, labels: Any, training: Any) -> Any:
        tensors = tf.nest.flatten(inputs)
        if not tensors or not all(map(is_float, tensors)):
            raise ValueError(f"{type(self).__name__} guards dense float tensors. Pad or cast the cut.")
        if _compat.writing_saved_model():
            # Keras 2 also stores a trace for training. As one for inference it holds no key or custom op,
            # and whoever loads it without this class gets an error in place of an unguarded gradient.
            training = False
        cut = tensors[0] if len(tensors) == 1 else joined(tensors)
        guarded = self.guard.call(cut, labels=labels, training=training)
        while penalties := _compat.own_losses(self.guard):
            self.add_loss(penalties.pop())
        return tf.nest.pack_sequence_as(
            inputs, [guarded] if len(tensors) == 1 else split_like(guarded, tensors)
        )

    def get_config(self) -> dict[str, Any]:
        """It holds the guard's total too, since only the config is in all three kinds of file."""
        totals: dict[str, Any] = {}
        self.guard.save_own_variables(totals)
        stored = {name: float(value) for name, value in totals.items() if math.isfinite(value)}
        return {**self.guard.get_config(), **super().get_config(), "totals": stored}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GuardLayer":
        config = read_format(config)
        totals = config.pop("totals", {})
        layer = cls(**config)
        layer.guard.load_own_variables(totals)
        return layer


@register
class SumKLNoise(GuardLayer):
    """`lg.SumKLNoise` as a Keras 2 layer, with the same keywords.

    Call it on one tensor, or on a list or dict of all the partner's tensors. Labels come from a loss
    wrapped in `lg.keras2.with_labels`, or from the call: `layer(x, labels=y)`.

    Example:
        import tf_keras

        deep, wide = tf_keras.Input([8]), tf_keras.Input([1])
        guarded_deep, guarded_wide = lg.keras2.SumKLNoise(sum_kl=0.16)([deep, wide])
    """

    _guard_class = _sum_kl.SumKLNoise


@register
class MaxNormAlignment(GuardLayer):
    """`lg.MaxNormAlignment` as a Keras 2 layer, with the same keywords.

    Example:
        import tf_keras

        deep, wide = tf_keras.Input([8]), tf_keras.Input([1])
        guarded_deep, guarded_wide = lg.keras2.MaxNormAlignment()([deep, wide])
    """

    _guard_class = _max_norm.MaxNormAlignment


@register
class LeakageTap(GuardLayer):
    """Marks the cut for `lg.keras2.LeakageMonitor`, and protects nothing.

    Example:
        import tf_keras

        deep, wide = tf_keras.Input([8]), tf_keras.Input([1])
        guarded_deep, guarded_wide = lg.keras2.LeakageTap()([deep, wide])
    """

    _guard_class = _yardsticks.LeakageTap


class LeakageMonitor(Monitor, tf_keras.callbacks.Callback):
    """`lg.LeakageMonitor` for Keras 2, with the same arguments, log names and sinks.

    Example:
        import tf_keras

        partner, head = tf_keras.layers.Dense(8, name="cut"), tf_keras.layers.Dense(1, "sigmoid")
        model = tf_keras.Sequential([tf_keras.Input([4]), partner, lg.keras2.LeakageTap(), head])
        model.compile("adam", lg.keras2.with_labels("binary_crossentropy"))
        x = np.random.default_rng(0).normal(size=(512, 4))
        model.fit(x, x[:, 0] > 1, batch_size=256, callbacks=[lg.keras2.LeakageMonitor()])
    """

    def set_model(self, model: tf_keras.Model) -> None:
        _checks.not_keras_3(**{"The model of lg.keras2.LeakageMonitor": model})
        super().set_model(model)

    def _guards_in(self, layer: Any) -> list[Guard]:
        _checks.not_keras_3(**{"The model of lg.keras2.LeakageMonitor": layer})
        return [part.guard for part in _compat.all_layers(layer) if isinstance(part, GuardLayer)]
