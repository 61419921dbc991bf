"""Compares guards on your own model and data. Importing this does not import TensorFlow."""

from tf_labelguard.evaluate._compare import compare
from tf_labelguard.evaluate._comparison import Comparison
from tf_labelguard.evaluate._plan import Split, Task
from tf_labelguard.evaluate._results import Judgement, Run
from tf_labelguard.evaluate._table_model import EncodedColumns, TableModel

__all__ = ["Comparison", "EncodedColumns", "Judgement", "Run", "Split", "TableModel", "Task", "compare"]
