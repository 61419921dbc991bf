"""A cut with no guard, for the monitor to watch."""

from typing import Any

from tf_labelguard._base._saving import register
from tf_labelguard.guards._noise_guard import NoiseGuard


@register
class LeakageTap(NoiseGuard):
    """Marks the cut for `LeakageMonitor`, and protects nothing: gradients pass through unchanged.

    Example:
        partner, head = keras.layers.Dense(8), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.LeakageTap(), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
    """

    def __init__(self, *, path: str = "auto", **kwargs: Any) -> None:
        super().__init__(enabled=False, path=path, seed=None, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_config().items() if name != "enabled"}
