"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.layers._guard import PRIVATE_FIGURES, FitWatch, Guard, refuse_keras_2_call
from tf_labelguard.layers._handoff import guard_has_run
from tf_labelguard.layers._label_dp import LabelDP
from tf_labelguard.layers._loss import LossWrapper, WithLabels
from tf_labelguard.layers._max_norm import MaxNormAlignment
from tf_labelguard.layers._noise_guard import NoiseGuard
from tf_labelguard.layers._pooled import PooledLabels
from tf_labelguard.layers._routes import is_gate, weights_beside
from tf_labelguard.layers._shadow import fresh_copy, learnt_weights, require_apart
from tf_labelguard.layers._step_parts import Boundary, Crossing, HeadPass, Reply, Target
from tf_labelguard.layers._sum_kl import SumKLNoise
from tf_labelguard.layers._supervisor import backup_dir_of, may_repeat
from tf_labelguard.layers._tap import LeakageTap
from tf_labelguard.layers._tensors import dense, detached, is_float, joined, split_like
from tf_labelguard.layers._yardsticks import IsotropicNoise, SendZeros

__all__ = [
    "PRIVATE_FIGURES",
    "Boundary",
    "Crossing",
    "FitWatch",
    "Guard",
    "HeadPass",
    "IsotropicNoise",
    "LabelDP",
    "LeakageTap",
    "LossWrapper",
    "MaxNormAlignment",
    "NoiseGuard",
    "PooledLabels",
    "Reply",
    "SendZeros",
    "SumKLNoise",
    "Target",
    "WithLabels",
    "backup_dir_of",
    "dense",
    "detached",
    "fresh_copy",
    "guard_has_run",
    "is_float",
    "is_gate",
    "joined",
    "learnt_weights",
    "may_repeat",
    "refuse_keras_2_call",
    "require_apart",
    "split_like",
    "weights_beside",
]
