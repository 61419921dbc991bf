"""Reading users' files and encoding their features. Nothing here imports TensorFlow."""

from tf_labelguard.tabular._click_log import click_log
from tf_labelguard.tabular._encoder import Encoder, Features
from tf_labelguard.tabular._labels import Labels, binary_labels
from tf_labelguard.tabular._read import read_table
from tf_labelguard.tabular._table import Column, Table, time_order

__all__ = [
    "Column",
    "Encoder",
    "Features",
    "Labels",
    "Table",
    "binary_labels",
    "click_log",
    "read_table",
    "time_order",
]
