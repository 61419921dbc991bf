"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.tiprdc._plot import trade_off
from tf_labelguard.tiprdc._table_recipes import Plan
from tf_labelguard.tiprdc._tables import Job

__all__ = ["Job", "Plan", "trade_off"]
