"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.attacks._auc import auc, auc_with_error, chance_level, true_positive_rate
from tf_labelguard.attacks._catalogue import (
    ACCUMULATED_ATTACKS,
    CATALOGUE,
    EMBEDDING_ATTACKS,
    INFORMED_ATTACKS,
)
from tf_labelguard.attacks._leak import FIGURES, measure
from tf_labelguard.attacks._outliers import OutlierAttack
from tf_labelguard.attacks._pool import Window
from tf_labelguard.attacks._pooling import CLEAR_SIGMAS

__all__ = [
    "ACCUMULATED_ATTACKS",
    "CATALOGUE",
    "CLEAR_SIGMAS",
    "EMBEDDING_ATTACKS",
    "FIGURES",
    "INFORMED_ATTACKS",
    "OutlierAttack",
    "Window",
    "auc",
    "auc_with_error",
    "chance_level",
    "measure",
    "true_positive_rate",
]
