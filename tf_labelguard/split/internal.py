"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.split._graph import names_of
from tf_labelguard.split._label_side import LabelSide
from tf_labelguard.split._model import SplitModel, make_guard
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import partner_gradients, run_partner

__all__ = [
    "LabelSide",
    "SplitModel",
    "SplitOptimizer",
    "make_guard",
    "names_of",
    "partner_gradients",
    "run_partner",
]
