"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.privacy._account import Account, Cost
from tf_labelguard.privacy._accountant import Accountant, read, write
from tf_labelguard.privacy._keyring import Keyring
from tf_labelguard.privacy._pipeline import (
    DebiasedCrossentropy,
    Ids,
    check_negative_rate,
    downsample,
    randomize_labels,
)
from tf_labelguard.privacy._pooled import open_pool
from tf_labelguard.privacy._randomized_response import RandomizedResponse
from tf_labelguard.privacy._randomizer import Mechanism, fingerprint
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask, widened

__all__ = [
    "Account",
    "Accountant",
    "Cost",
    "DebiasedCrossentropy",
    "Ids",
    "Keyring",
    "LabelTask",
    "Mechanism",
    "PrivacyStatement",
    "RandomizedResponse",
    "check_negative_rate",
    "downsample",
    "fingerprint",
    "open_pool",
    "randomize_labels",
    "read",
    "widened",
    "write",
]
