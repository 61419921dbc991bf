"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.monitor._monitor import Monitor

__all__ = ["Monitor"]
