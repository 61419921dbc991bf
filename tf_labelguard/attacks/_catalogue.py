"""The built-in attacks by name."""

from tf_labelguard.attacks._attack import Attack
from tf_labelguard.attacks._few_labels import Completion, Neighbour
from tf_labelguard.attacks._geometric import Accumulated, Cluster, Direction, Embedding, Norm, Spectral
from tf_labelguard.attacks._informed import Informed
from tf_labelguard.attacks._probe import Probe
from tf_labelguard.attacks._residual import Residual

CATALOGUE: dict[str, type[Attack]] = {
    "norm": Norm,
    "direction": Direction,
    "spectral": Spectral,
    "residual": Residual,
    "embedding": Embedding,
    "neighbour": Neighbour,
    "cluster": Cluster,
    "completion": Completion,
    "probe": Probe,
    "accumulated": Accumulated,
    "informed": Informed,
}

ATTACKS = tuple(CATALOGUE)
GRADIENT_ATTACKS = ("norm", "direction", "spectral", "residual")
EMBEDDING_ATTACKS = ("embedding", "completion")
