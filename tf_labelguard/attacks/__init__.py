"""What a partner can learn about labels from the gradients it receives. Needs no TensorFlow."""

from tf_labelguard.attacks._batch import Batch
from tf_labelguard.attacks._catalogue import ATTACKS, GRADIENT_ATTACKS
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._report import leak_report
from tf_labelguard.attacks._suite import AttackSuite

__all__ = ["ATTACKS", "GRADIENT_ATTACKS", "AttackSuite", "Batch", "Leak", "leak_report"]
