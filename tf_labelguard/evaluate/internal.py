"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.evaluate._results import Comparison, Run, Settings, Trial, Utility

__all__ = ["Comparison", "Run", "Settings", "Trial", "Utility"]
