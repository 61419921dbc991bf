"""Decides when a leak has stayed above its budget, and says what to do about it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tf_labelguard._base import _checks
from tf_labelguard.attacks import Leak
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS
from tf_labelguard.attacks._history import Window
from tf_labelguard.attacks._leak import FIGURES
from tf_labelguard.monitor._cut import Cut
from tf_labelguard.monitor._report import Report
from tf_labelguard.privacy._statement import PrivacyStatement

_MOST_PER_CLASS, _MOST_ROWS = 8192, 262_144
_PROOF = "proof"
_PROOF_REMEDY = "Give the guard a stronger setting and a lower max_epsilon, or raise the budget."
_EMBEDDING_REMEDY = "The embedding predicts the label, and no noise hides that. Try distance_correlation=."


@dataclass(frozen=True)
class Breach:
    """The worst attack that has stayed above the budget.

    Attributes:
        attack: Its name, or "proof" if a guard's proof allows more than the budget.
        auc: The attack's AUC, whichever figure is over.
        budget: The limit on `figure`.
        figure: The field of `Leak` that is over its limit.
        value: That field's value, if it is not the AUC.
    """

    step: int
    attack: str
    auc: float
    budget: float
    remedy: str
    figure: str = "auc"
    value: float | None = None

    def __str__(self) -> str:
        reading = f"AUC {self.auc:.3f}" if self.value is None else f"{self.figure} {self.value:.3f}"
        source = "the guard's proof allows" if self.attack == _PROOF else f"the {self.attack} attack reads"
        return (
            f"Label leak over budget at step {self.step}: {source} {reading}, "
            f"and the budget is {self.budget:g}. {self.remedy}"
        )


class LeakBudgetExceeded(RuntimeError):
    """Raised by `LeakageMonitor.step` when `on_breach="stop"`, to end a custom loop."""


class Budget:
    """An attack is above a limit only beyond sampling error, and only after `patience` reports in a row.

    Attributes:
        is_doubtful: In the latest report a figure was above its limit, perhaps within sampling error.
        streaks: For how many reports each cut, attack and figure has been clearly above.
    """

    def __init__(self, budget: float | Mapping[str, float], attacks: Collection[str], patience: int) -> None:
        limits = budget if isinstance(budget, Mapping) else {"auc": budget}
        if not limits or not set(limits) <= set(FIGURES):
            raise ValueError(f"budget must be an AUC, or map some of {', '.join(FIGURES)} to their limits.")
        for figure, limit in limits.items():
            name = f"budget[{figure!r}]" if isinstance(budget, Mapping) else "budget"
            _checks.number(name, limit, below=math.inf if figure == "epsilon_lower" else 1)
            if figure == "auc" and limit <= 0.5:
                raise ValueError(f"{name} is an AUC, so it must be above 0.5, but is {limit!r}.")
        self.limits = {figure: float(limit) for figure, limit in limits.items()}
        self._attacks, self._patience = attacks, patience
        self.streaks: dict[tuple[Cut, str, str], int] = {}
        self.is_doubtful = False

    def widened(self, window: Window) -> Window:
        """A window in which a leak half way from each limit to certainty is beyond sampling error."""
        rows, per_class = window
        for figure, limit in self.limits.items():
            if figure == "epsilon_lower":
                # With no false alarm among n rows, the bound is about log(n / 20).
                rows = max(rows, math.ceil(min(80 * math.exp(min(limit, 20)), _MOST_ROWS)))
                continue
            while per_class < _MOST_PER_CLASS and not _would_show(figure, limit, per_class, _MOST_ROWS):
                per_class = math.ceil(1.25 * per_class)
            while rows < _MOST_ROWS and figure != "auc" and not _would_show(figure, limit, rows, rows):
                rows *= 2
        return Window(rows, per_class)

    def check(self, reports: Mapping[Cut, Report]) -> Breach | None:
        """A cut whose guard has a proof is judged by that proof, and any other by the attacks."""
        proven = [cut for cut, report in reports.items() if report.includes_features]
        by_attacks = self._check_attacks({cut: reports[cut] for cut in reports if cut not in proven})
        by_proofs = (self._check_proof(cut.guard.privacy_statement(), reports[cut].step) for cut in proven)
        return by_attacks or next(filter(None, by_proofs), None)

    def _check_proof(self, proof: PrivacyStatement, step: int) -> Breach | None:
        epsilon = math.inf if proof.epsilon is None else proof.epsilon
        strict_tpr = min(0.001 * math.exp(min(epsilon, 20)) + proof.delta, proof.max_tpr_at_1pct_fpr)
        allowed = Leak(proof.max_auc, proof.max_tpr_at_1pct_fpr, 1.0, 0, 0, strict_tpr, epsilon_lower=epsilon)
        for figure, limit in self.limits.items():
            if getattr(allowed, figure) > limit:
                return self._breach(step, _PROOF, allowed, figure, _PROOF_REMEDY)
        return None

    def _check_attacks(self, reports: Mapping[Cut, Report]) -> Breach | None:
        leaks = {
            (cut, name, figure): leak
            for cut, report in reports.items()
            for figure in self.limits
            for name, leak in (report.leaks if figure == "auc" else cut.sampled).items()
            if name in self._attacks and getattr(leak, figure) > self.limits[figure]
        }
        self.is_doubtful = bool(leaks)
        above = [key for key, leak in leaks.items() if leak.exceeds(self.limits[key[2]], key[2])]
        self.streaks = {key: self.streaks.get(key, 0) + 1 for key in above}
        lasting = [key for key, streak in self.streaks.items() if streak >= self._patience]
        if not lasting:
            return None
        cut, name, figure = worst = max(lasting, key=lambda key: leaks[key].auc)
        remedy = _EMBEDDING_REMEDY if name in EMBEDDING_ATTACKS else cut.guard.remedy(name)
        return self._breach(reports[cut].step, name, leaks[worst], figure, remedy)

    def _breach(self, step: int, attack: str, leak: Leak, figure: str, remedy: str) -> Breach:
        value = None if figure == "auc" else getattr(leak, figure)
        return Breach(step, attack, leak.auc, self.limits[figure], remedy, figure, value)


def _would_show(figure: str, limit: float, positives: int, negatives: int) -> bool:
    value = (1 + limit) / 2
    return Leak(value, value, 1.0, positives, negatives, tpr_at_0_1pct_fpr=value).exceeds(limit, figure)
