"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.serving._versions import versions

__all__ = ["Loaded", "TableInputs", "versions"]
