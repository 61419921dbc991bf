"""Private soft labels from noisy counts of groups of rows. Needs no TensorFlow.

docs/pooled-labels.md has the proof that these modules carry out.
"""

from tf_labelguard.pooling._fit import SoftLabeller
from tf_labelguard.pooling._pool import Pool, pool_labels
from tf_labelguard.pooling._tokens import keyed_tokens
from tf_labelguard.privacy._cost import DELTA, Bounds, bounds

__all__ = ["DELTA", "Bounds", "Pool", "SoftLabeller", "bounds", "keyed_tokens", "pool_labels"]
