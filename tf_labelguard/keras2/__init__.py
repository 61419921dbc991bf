"""The noise guards, the monitor and randomised labels for Keras 2 (`tf_keras`).

Each class is a shell around its Keras 3 namesake, so settings, noise and errors are the same.
"""

try:
    import tf_keras  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "tf_keras":
        raise
    raise ModuleNotFoundError(
        "tf_labelguard.keras2 needs Keras 2. Install the tf_keras release with your TensorFlow's first two "
        'version numbers, as in `pip install "tf_keras==2.19.*"`; or let pip choose both with '
        '`pip install "tf_labelguard[keras2]"`.',
        name="tf_keras",
    ) from None

# First, because Keras 3's import loads `split`, which needs the modules below whole.
import keras  # noqa: F401

from tf_labelguard.guards._pipeline import randomize_labels
from tf_labelguard.keras2._insert import insert_guard
from tf_labelguard.keras2._layers import LeakageMonitor, LeakageTap, MaxNormAlignment, SumKLNoise
from tf_labelguard.keras2._losses import DebiasedCrossentropy, with_labels

__all__ = [
    "DebiasedCrossentropy",
    "LeakageMonitor",
    "LeakageTap",
    "MaxNormAlignment",
    "SumKLNoise",
    "insert_guard",
    "randomize_labels",
    "with_labels",
]
