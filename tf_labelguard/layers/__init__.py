"""The guards behind one interface, and how labels reach them as bare layers."""

# First, because Keras's import loads `split`, which needs the modules below whole.
import keras  # noqa: F401

from tf_labelguard.layers._guard import Guard
from tf_labelguard.layers._label_dp import LabelDP
from tf_labelguard.layers._loss import with_labels
from tf_labelguard.layers._max_norm import MaxNormAlignment
from tf_labelguard.layers._noise_guard import NoiseGuard
from tf_labelguard.layers._pooled import PooledLabels
from tf_labelguard.layers._step_parts import Crossing
from tf_labelguard.layers._sum_kl import SumKLNoise
from tf_labelguard.layers._tap import LeakageTap
from tf_labelguard.privacy.internal import DebiasedCrossentropy, randomize_labels

__all__ = [
    "Crossing",
    "DebiasedCrossentropy",
    "Guard",
    "LabelDP",
    "LeakageTap",
    "MaxNormAlignment",
    "NoiseGuard",
    "PooledLabels",
    "SumKLNoise",
    "randomize_labels",
    "with_labels",
]
