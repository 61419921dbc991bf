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
    "accumulated": Spectral,
    "accumulated_jacobian": Jacobian,
    "informed": Informed,
    "accumulated_informed": Informed,
}
# These sum their scores over one example's sightings.
ACCUMULATED_ATTACKS = ("accumulated", "accumulated_jacobian", "accumulated_informed")
# An attacker that fits a model is costly, and gains from every batch, so one serves two attacks.
SHARED_ATTACKER = {"accumulated_jacobian": "jacobian", "accumulated_informed": "informed"}

ATTACKS = tuple(CATALOGUE)
"""The names of the built-in attacks."""

GRADIENT_ATTACKS = ("norm", "direction", "spectral", "residual")
"""The cheap attacks on the gradient, which the monitor runs by default."""

EMBEDDING_ATTACKS = ("embedding", "completion")
INFORMED_ATTACKS = ("informed", "accumulated_informed")


def lacking(attack: str, arrays: Collection[str]) -> list[str]:
    """The optional arrays of a `Batch` that the attack cannot do without, and that are not among these."""
    needs = CATALOGUE.get(attack, Attacker).needs + (("ids",) if attack in ACCUMULATED_ATTACKS else ())
    return [need for need in needs if need not in arrays]
