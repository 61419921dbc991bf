"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.serving._categories import CategoryLookup
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._seeds import SEED_INPUT, UNSET_SEED, is_unset, parse_seeds, seeds_as_text
from tf_labelguard.serving._server import address
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.serving._versions import versions

__all__ = [
    "SEED_INPUT",
    "UNSET_SEED",
    "CategoryLookup",
    "Loaded",
    "TableInputs",
    "address",
    "is_unset",
    "parse_seeds",
    "seeds_as_text",
    "versions",
]
