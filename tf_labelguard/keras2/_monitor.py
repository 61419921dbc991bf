"""The monitor as a Keras 2 callback."""

from typing import Any

import tf_keras

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.keras2._layers import GuardLayer
from tf_labelguard.monitor._monitor import Monitor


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
