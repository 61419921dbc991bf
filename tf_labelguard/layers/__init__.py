"""The guards, and how labels reach them."""

from tf_labelguard.layers._label_dp import DebiasedCrossentropy, LabelDP, randomize_labels
from tf_labelguard.layers._loss import with_labels
from tf_labelguard.layers._max_norm import MaxNormAlignment
from tf_labelguard.layers._sum_kl import SumKLNoise
from tf_labelguard.layers._tap import LeakageTap

__all__ = [
    "DebiasedCrossentropy",
    "LabelDP",
    "LeakageTap",
    "MaxNormAlignment",
    "SumKLNoise",
    "randomize_labels",
    "with_labels",
]
