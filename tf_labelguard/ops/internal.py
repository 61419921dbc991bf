"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.ops._auc import norm_pairs
from tf_labelguard.ops._batch import Guarded, double
from tf_labelguard.ops._cell import Cell, PerReplica, replica_id
from tf_labelguard.ops._chacha import ELEMENTS, normals, normals_by_row
from tf_labelguard.ops._class_memory import memory_size as class_memory_size
from tf_labelguard.ops._distance_correlation import penalty as distance_correlation_penalty
from tf_labelguard.ops._errors import StepErrors
from tf_labelguard.ops._inputs import (
    as_rows,
    as_tensor,
    binary_labels,
    nan_unless,
    per_row,
    require,
    shaped_like,
)
from tf_labelguard.ops._keys import KeyStream, check_seed, secret_key, seeded_words
from tf_labelguard.ops._known_leaks import MAX_NORM_LEAKS, announce_leaks, sum_kl_leaks
from tf_labelguard.ops._max_norm import ALIGNMENTS
from tf_labelguard.ops._max_norm import MEMORY_SIZE as MAX_NORM_MEMORY_SIZE
from tf_labelguard.ops._max_norm import guard as guard_max_norm
from tf_labelguard.ops._path import PATHS, active_path, under_xla
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.ops._replicas import summed as sum_over_replicas
from tf_labelguard.ops._response import epsilon_from, keyed_draws, respond, warn_if_weak
from tf_labelguard.ops._response import loss as response_loss
from tf_labelguard.ops._sum_kl import SumKLSettings
from tf_labelguard.ops._sum_kl import guard as guard_sum_kl

__all__ = [
    "ALIGNMENTS",
    "ELEMENTS",
    "MAX_NORM_LEAKS",
    "MAX_NORM_MEMORY_SIZE",
    "PATHS",
    "Cell",
    "Guarded",
    "KeyStream",
    "PerReplica",
    "StepErrors",
    "SumKLSettings",
    "active_path",
    "announce_leaks",
    "as_rows",
    "as_tensor",
    "binary_labels",
    "check_seed",
    "class_memory_size",
    "distance_correlation_penalty",
    "double",
    "epsilon_from",
    "guard_max_norm",
    "guard_sum_kl",
    "keyed_draws",
    "nan_unless",
    "norm_pairs",
    "normals",
    "normals_by_row",
    "per_row",
    "replica_count",
    "replica_id",
    "require",
    "respond",
    "response_loss",
    "secret_key",
    "seeded_words",
    "shaped_like",
    "sum_kl_leaks",
    "sum_over_replicas",
    "under_xla",
    "warn_if_weak",
]
