"""The monitor as a Keras 2 callback."""

from typing import Any

import tf_keras

from tf_labelguard import _checks, _compat
from tf_labelguard.keras2._layers import GuardLayer
from tf_labelguard.layers import Guard
from tf_labelguard.monitor.internal import Monitor


class LeakageMonitor(Monitor, tf_keras.callbacks.Callback):
    """`lg.LeakageMonitor` for Keras 2, with the same arguments, log names and sinks.

    Example:
        model.fit(x, y, callbacks=[lg.keras2.LeakageMonitor(budget=0.7, on_breach="stop")])
    """

    def set_model(self, model: tf_keras.Model) -> None:
        _checks.not_keras_3(**{"The model of lg.keras2.LeakageMonitor": model})
        super().set_model(model)

    def _guards_in(self, layer: Any) -> list[Guard]:
        _checks.not_keras_3(**{"The model of lg.keras2.LeakageMonitor": layer})
        return [part.guard for part in _compat.all_layers(layer) if isinstance(part, GuardLayer)]
