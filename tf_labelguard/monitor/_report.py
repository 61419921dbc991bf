"""What the monitor tells its sinks: aggregates only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tf_labelguard.attacks import Leak

_FORMAT = 1
_WORSE_WHEN_LOWER = ("noise_power", "includes_features")


@dataclass(frozen=True, kw_only=True)
class Report:
    """The leak over the monitor's window. A figure that could not be measured is absent or None.

    Attributes:
        step: Training steps so far.
        leaks: Each attack on the gradient that was sent. `embedding` and `completion` use no gradient.
        clean_norm_auc: The norm attack on the gradient before the guard.
        noise_power: The noise's power as a multiple of the clean gradient's.
        sum_kl: The sumKL that the guard reached in one pass.
        fallback_batches: Batches so far, over all replicas, that were guarded from running statistics.
        crafted_batches: Batches so far, over all replicas, whose embeddings singled out a few rows.
        batches: All batches so far, over all replicas.
        path: "native" or "portable".
        budget: The monitor's limit on the AUC.
        over_budget: Whether an attack has stayed above any limit of the budget. Under a guard with a proof,
            whether that proof allows more than the budget.
        includes_features: True under a guard with a proof. The attacks score true labels, so their figures
            include what the partner's features predict. They are then no leak, and nothing is judged by them.
        proven_auc, epsilon: The proof's bound on any attack, and the epsilon spent so far.
        total_sum_kl: The sumKL spent so far, if the guard keeps a total.
    """

    step: int
    leaks: dict[str, Leak]
    clean_norm_auc: float | None
    noise_power: float | None
    sum_kl: float | None
    fallback_batches: int
    batches: int
    path: str
    budget: float | None = None
    over_budget: bool = False
    crafted_batches: int = 0
    includes_features: bool = False
    proven_auc: float | None = None
    epsilon: float | None = None
    total_sum_kl: float | None = None

    def scalars(self) -> dict[str, float]:
        """The figures under the names that Keras's logs and TensorBoard use."""
        figures = {
            **{f"leak_auc/{name}": leak.auc for name, leak in self.leaks.items()},
            "clean_auc/norm": self.clean_norm_auc,
            "guard/noise_power": self.noise_power,
            "guard/sum_kl": self.sum_kl,
            "guard/total_sum_kl": self.total_sum_kl,
            "guard/proven_auc": self.proven_auc,
            "guard/leaks_include_features": self.includes_features or None,
            "guard/fallback_batches": self.fallback_batches,
            "guard/crafted_batches": self.crafted_batches,
            "guard/native_path": self.path == "native",
        }
        return {name: float(value) for name, value in figures.items() if value is not None}

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        leaks = {name: leak.document() for name, leak in self.leaks.items()}
        return {"format": _FORMAT, **vars(self), "leaks": leaks}


def worst_of(reports: Sequence[Report]) -> Report:
    """One report for several cuts, with each figure from the cut where it is worst."""
    leaks: dict[str, Leak] = {}
    for name, leak in (item for report in reports for item in report.leaks.items()):
        if name not in leaks or leak.auc > leaks[name].auc:
            leaks[name] = leak
    worst: dict[str, Any] = {"leaks": leaks}
    for name in vars(reports[0]).keys() - {"leaks"}:
        known = [value for report in reports if (value := getattr(report, name)) is not None]
        worst[name] = (min if name in _WORSE_WHEN_LOWER else max)(known, default=None)
    return Report(**worst)
