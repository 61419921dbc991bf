"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.parties._cut import Cut, CutTensor
from tf_labelguard.parties._data import Files
from tf_labelguard.parties._halves import EncodedGroup, TableModel

__all__ = ["Cut", "CutTensor", "EncodedGroup", "Files", "TableModel"]
