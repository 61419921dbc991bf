"""Guard names as the command line takes them: NAME or NAME:STRENGTH."""

import math
from dataclasses import dataclass

from tf_labelguard._errors import InputError

# The default strength of each guard that has one.
_STRENGTHS = {
    "none": None,
    "frozen": None,
    "max-norm": None,
    "max-norm-positives": None,
    "isotropic": 25.0,
    "sum-kl": 0.16,
    "sum-kl-paper": 0.16,
    "label-dp": 1.0,
}
DEFAULT_GUARDS = ("none", "frozen", "max-norm", "sum-kl-paper:0.16", "sum-kl:0.16", "label-dp:1")
SWEEP = (
    *("none", "frozen", "max-norm", "sum-kl-paper:0.16"),
    *(f"isotropic:{power}" for power in (25, 250, 2500)),
    *(f"sum-kl:{target}" for target in (0.64, 0.16, 0.04)),
    *(f"label-dp:{epsilon}" for epsilon in (0.4, 1, 2)),
)


@dataclass(frozen=True)
class GuardSpec:
    text: str  # As the user wrote it.
    name: str
    strength: float


def parse_guard(text: str) -> GuardSpec:
    name, colon, given = text.partition(":")
    if name not in _STRENGTHS:
        raise InputError(f"There is no guard named {name!r}. Choose from {', '.join(_STRENGTHS)}.")
    default = _STRENGTHS[name]
    if not colon:
        return GuardSpec(text, name, default or 0.0)
    if default is None:
        raise InputError(f"The guard {name} takes no strength. Write --guard {name}.")
    try:
        strength = float(given)
    except ValueError:
        strength = math.nan
    if not 0 < strength < math.inf:
        raise InputError(f"The strength in {text!r} must be a number above 0, as in {name}:{default:g}.")
    return GuardSpec(text, name, strength)
