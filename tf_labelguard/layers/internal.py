"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.layers._guard import Crossing, Guard, NoiseGuard
from tf_labelguard.layers._label_dp._side_doors import check_callbacks

__all__ = ["Crossing", "Guard", "NoiseGuard", "check_callbacks"]
