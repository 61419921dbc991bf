"""The built-in attacks by name."""

from tf_labelguard.attacks._attack import Attack
from tf_labelguard.attacks._geometric import Direction, Embedding, Norm, Spectral
from tf_labelguard.attacks._residual import Residual

CATALOGUE: dict[str, type[Attack]] = {
    "norm": Norm,
    "direction": Direction,
    "spectral": Spectral,
    "residual": Residual,
    "embedding": Embedding,
}

ATTACKS = tuple(CATALOGUE)
GRADIENT_ATTACKS = ("norm", "direction", "spectral", "residual")
