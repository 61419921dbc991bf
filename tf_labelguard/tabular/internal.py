"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.tabular._arrow import table_of
from tf_labelguard.tabular._encoder import BOUND, LARGEST
from tf_labelguard.tabular._inputs import arrow_inputs
from tf_labelguard.tabular._labels import shared_classes
from tf_labelguard.tabular._read import TableSource, open_table
from tf_labelguard.tabular._spellings import PADDING, WHOLE_NUMBER, category_text
from tf_labelguard.tabular._stream_encoder import fit_encoder
from tf_labelguard.tabular._table import listing

__all__ = [
    "BOUND",
    "LARGEST",
    "PADDING",
    "WHOLE_NUMBER",
    "TableSource",
    "arrow_inputs",
    "category_text",
    "fit_encoder",
    "listing",
    "open_table",
    "shared_classes",
    "table_of",
]
