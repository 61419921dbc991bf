"""Keys, the account, private labels, and the statement of what they guarantee.

docs/label-dp.md has the proof that these modules carry out.
"""

# First, because Keras's import loads the layers, and they need the modules below whole.
import keras  # noqa: F401

from tf_labelguard.privacy._pipeline import DebiasedCrossentropy, randomize_labels
from tf_labelguard.privacy._pooled import pool_labels
from tf_labelguard.privacy._statement import PrivacyStatement

__all__ = ["DebiasedCrossentropy", "PrivacyStatement", "pool_labels", "randomize_labels"]
