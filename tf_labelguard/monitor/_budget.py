"""Decides when a leak has stayed above its budget, and says what to do about it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tf_labelguard.layers import LabelDP, MaxNormAlignment, SumKLNoise
from tf_labelguard.layers.internal import Guard
from tf_labelguard.monitor._report import Report


@dataclass(frozen=True, kw_only=True)
class Breach:
    """The worst attack that has stayed above the budget."""

    step: int
    attack: str
    auc: float
    budget: float
    remedy: str

    def __str__(self) -> str:
        return (
            f"Label leak over budget at step {self.step}: the {self.attack} attack reads AUC {self.auc:.3f}, "
            f"and the budget is {self.budget:g}. {self.remedy}"
        )


class LeakBudgetExceeded(RuntimeError):
    """Raised by `LeakageMonitor.step` when `on_breach="stop"`, to end a custom loop."""


def _remedy(attack: str, guard: Guard) -> str:
    if attack in ("embedding", "completion"):
        return "The embedding itself predicts the label, and no noise hides that. Try distance_correlation=."
    if not guard.enabled:
        return "This cut has no guard. Put SumKLNoise() or LabelDP there."
    if isinstance(guard, MaxNormAlignment):
        return "Max-norm stops only the norm attack. Use SumKLNoise() or LabelDP."
    if isinstance(guard, SumKLNoise) and attack in ("residual", "probe"):
        return "Raise noise_floor to its default (leave it out) or above."
    return "Lower epsilon." if isinstance(guard, LabelDP) else "Lower sum_kl, or use LabelDP."


class Budget:
    def __init__(self, limit: float, attacks: Collection[str], patience: int) -> None:
        self.limit, self._attacks, self._patience = limit, attacks, patience
        self._streaks: dict[tuple[int, str], int] = {}

    def check(self, cuts: Sequence[tuple[Guard, Report]]) -> Breach | None:
        """An attack is above only beyond sampling error, and only after `patience` reports in a row."""
        above = {
            (index, name): leak.auc
            for index, (_, report) in enumerate(cuts)
            for name, leak in report.leaks.items()
            if name in self._attacks and leak.exceeds(self.limit)
        }
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in above}
        lasting = [key for key, streak in self._streaks.items() if streak >= self._patience]
        if not lasting:
            return None
        index, name = worst = max(lasting, key=above.__getitem__)
        guard, report = cuts[index]
        remedy = _remedy(name, guard)
        return Breach(step=report.step, attack=name, auc=above[worst], budget=self.limit, remedy=remedy)
