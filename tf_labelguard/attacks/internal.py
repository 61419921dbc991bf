"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.attacks._catalogue import CATALOGUE, EMBEDDING_ATTACKS
from tf_labelguard.attacks._leak import chance_level

__all__ = ["CATALOGUE", "EMBEDDING_ATTACKS", "chance_level"]
