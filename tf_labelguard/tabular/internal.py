"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.tabular._encoder import BOUND
from tf_labelguard.tabular._labels import shared_classes
from tf_labelguard.tabular._table import listing

__all__ = ["BOUND", "listing", "shared_classes"]
