"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.parties._cut import CutSpec, CutTensor
from tf_labelguard.parties._data import Files
from tf_labelguard.parties._halves import EncodedGroup, TableHalf

__all__ = ["CutSpec", "CutTensor", "EncodedGroup", "Files", "TableHalf"]
