"""What each noise mechanism is known to let through, and the notice that says so at run time."""

import functools
import logging

from tf_labelguard.ops._sum_kl import SumKLSettings

MAX_NORM_LEAKS = ("Max-norm stops only the norm attack. A row keeps its line, which other attacks read.",)
_NOISE_LEVEL = (
    "The noise level comes from the batch. A partner who makes every row but one predictable can read that "
    "row's label from it."
)
_NOT_CLIPPED = (
    "With noise_floor given no row is clipped, so a partner who crafts embeddings reads those rows' labels."
)
_NO_FLOOR = "With noise_floor=0 the residual attack reads nearly every label."


def sum_kl_leaks(settings: SumKLSettings) -> tuple[str, ...]:
    if settings.hardened:
        return (_NOISE_LEVEL,)
    return (_NOT_CLIPPED, _NO_FLOOR) if settings.noise_floor == 0 else (_NOT_CLIPPED,)


@functools.cache
def announce_leaks(name: str, leaks: tuple[str, ...]) -> None:
    """Logs once in a process. It is no Python warning, which `-W error` would raise in a correct program."""
    sentences = [
        f"{name} has no proof, and its noise averages away when an example is sent again.",
        *leaks,
        "Where that matters, use a guard with a proof, such as label-dp:1.",
    ]
    logging.getLogger("tf_labelguard.limits").warning(" ".join(sentences))
