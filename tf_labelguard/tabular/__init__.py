"""Reading users' files and encoding their features. Nothing here imports TensorFlow."""

from tf_labelguard.tabular._click_log import click_log
from tf_labelguard.tabular._encoder import Encoder, Features
from tf_labelguard.tabular._giveaways import Giveaway, find_giveaways
from tf_labelguard.tabular._inputs import InputSpec, model_inputs
from tf_labelguard.tabular._labels import Labels, binary_labels, class_labels
from tf_labelguard.tabular._read import read_table
from tf_labelguard.tabular._table import Column, Table, raw_columns, split_rows, time_order

__all__ = [
    "Column",
    "Encoder",
    "Features",
    "Giveaway",
    "InputSpec",
    "Labels",
    "Table",
    "binary_labels",
    "class_labels",
    "click_log",
    "find_giveaways",
    "model_inputs",
    "raw_columns",
    "read_table",
    "split_rows",
    "time_order",
]
