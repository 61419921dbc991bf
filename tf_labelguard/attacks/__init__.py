"""What a partner can learn about labels from the gradients it receives. Needs no TensorFlow."""

from tf_labelguard.attacks._attack import Batch
from tf_labelguard.attacks._catalogue import ATTACKS, GRADIENT_ATTACKS
from tf_labelguard.attacks._crafted import CRAFTED_ATTACKS, crafted_leak
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._own_features import FeatureLeak, feature_leaks
from tf_labelguard.attacks._suite import AttackSuite, leak_report

__all__ = [
    "ATTACKS",
    "CRAFTED_ATTACKS",
    "GRADIENT_ATTACKS",
    "AttackSuite",
    "Batch",
    "FeatureLeak",
    "Leak",
    "crafted_leak",
    "feature_leaks",
    "leak_report",
]
