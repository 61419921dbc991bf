"""The built-in attacks by name."""

from tf_labelguard.attacks._attack import Attacker
from tf_labelguard.attacks._few_labels import Completion, Neighbour
from tf_labelguard.attacks._geometric import (
    Accumulated,
    Cluster,
    Direction,
    Embedding,
    Norm,
    Residual,
    Spectral,
)
from tf_labelguard.attacks._informed import AccumulatedInformed, Informed
from tf_labelguard.attacks._jacobian import AccumulatedJacobian, Jacobian
from tf_labelguard.attacks._probe import Probe

CATALOGUE: dict[str, type[Attacker]] = {
    "norm": Norm,
    "direction": Direction,
    "spectral": Spectral,
    "residual": Residual,
    "embedding": Embedding,
    "neighbour": Neighbour,
    "cluster": Cluster,
    "completion": Completion,
    "probe": Probe,
    "jacobian": Jacobian,
    "accumulated": Accumulated,
    "accumulated_jacobian": AccumulatedJacobian,
    "informed": Informed,
    "accumulated_informed": AccumulatedInformed,
}

ATTACKS = tuple(CATALOGUE)
"""The names of the built-in attacks."""

GRADIENT_ATTACKS = ("norm", "direction", "spectral", "residual")
"""The cheap attacks on the gradient, which the monitor runs by default."""

EMBEDDING_ATTACKS = ("embedding", "completion")
INFORMED_ATTACKS = ("informed", "accumulated_informed")
ACCUMULATED_ATTACKS = tuple(name for name, attack in CATALOGUE.items() if attack.per_example)
