"""The built-in attacks by name."""

from collections.abc import Collection

from tf_labelguard.attacks._attack import Attacker
from tf_labelguard.attacks._few_labels import Completion, Neighbour
from tf_labelguard.attacks._geometric import Cluster, Direction, Embedding, Norm, Residual, Spectral
from tf_labelguard.attacks._informed import Informed
from tf_labelguard.attacks._jacobian import Jacobian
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
    "informed": Informed,
}
# Each sums the scores of another attack over one example's sightings. One attacker serves both.
ACCUMULATED_ATTACKS = {
    "accumulated": "spectral",
    "accumulated_jacobian": "jacobian",
    "accumulated_informed": "informed",
}

ATTACKS = (*CATALOGUE, *ACCUMULATED_ATTACKS)
"""The names of the built-in attacks."""

GRADIENT_ATTACKS = ("norm", "direction", "spectral", "residual")
"""The cheap attacks on the gradient, which the monitor runs by default."""

EMBEDDING_ATTACKS = ("embedding", "completion")
INFORMED_ATTACKS = ("informed", "accumulated_informed")


def lacking(attack: str, arrays: Collection[str]) -> list[str]:
    """The optional arrays of a `Batch` that the attack cannot do without, and that are not among these."""
    if attack in ACCUMULATED_ATTACKS:
        return lacking(ACCUMULATED_ATTACKS[attack], arrays) + ([] if "ids" in arrays else ["ids"])
    return [need for need in CATALOGUE.get(attack, Attacker).needs if need not in arrays]
