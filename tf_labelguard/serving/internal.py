"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.serving._table_inputs import TableInputs

__all__ = ["TableInputs"]
