"""Attacks during training, a leak budget, and the places that reports go."""

# First, because Keras's import loads `split`, which needs the modules below whole.
import keras  # noqa: F401

from tf_labelguard.monitor._budget import Breach, LeakBudgetExceeded
from tf_labelguard.monitor._monitor import LeakageMonitor
from tf_labelguard.monitor._report import Report
from tf_labelguard.monitor._sinks import JsonLinesSink, PrometheusSink, TensorBoardSink

__all__ = [
    "Breach",
    "JsonLinesSink",
    "LeakBudgetExceeded",
    "LeakageMonitor",
    "PrometheusSink",
    "Report",
    "TensorBoardSink",
]
