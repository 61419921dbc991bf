"""The guards, and how labels reach them."""

from tf_labelguard.layers._loss import with_labels
from tf_labelguard.layers._max_norm import MaxNormAlignment
from tf_labelguard.layers._sum_kl import SumKLNoise
from tf_labelguard.layers._tap import LeakageTap

__all__ = ["LeakageTap", "MaxNormAlignment", "SumKLNoise", "with_labels"]
