"""The mechanisms as functions on tensors. They keep no state; the layers do."""

# First, because Keras's import loads the layers, and they need the modules below whole.
import keras  # noqa: F401

from tf_labelguard.ops._api import max_norm_noise, norm_leak_auc, sum_kl_noise
from tf_labelguard.ops._path import active_path

__all__ = ["active_path", "max_norm_noise", "norm_leak_auc", "sum_kl_noise"]
