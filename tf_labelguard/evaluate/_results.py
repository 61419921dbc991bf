"""What a comparison found, and its JSON form."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from tf_labelguard import _core
from tf_labelguard._errors import InputError
from tf_labelguard.attacks import Leak
from tf_labelguard.attacks.internal import EMBEDDING_ATTACKS, INFORMED_ATTACKS
from tf_labelguard.evaluate._guard_specs import GuardSpec

_FORMAT = 1
_YARDSTICKS = ("none", "frozen", "isotropic")


@dataclass(frozen=True)
class Settings:
    epochs: int
    batch_size: int
    seeds: tuple[int, ...]
    canary_share: float = 0.0
    max_leak: float | None = None
    attacked_rows: int = 75_000


@dataclass(frozen=True)
class Utility:
    """Test figures of the epoch that did best on the validation rows."""

    test_auc: float
    log_loss: float
    calibration: float  # The mean prediction over the true rate.
    validation_auc: float | None
    best_epoch: int

    @classmethod
    def of(
        cls,
        guard: GuardSpec,
        logits: np.ndarray,
        labels: np.ndarray,
        validation_auc: float | None,
        epoch: int,
    ) -> "Utility":
        if (test_auc := auc(logits := logits.astype(np.float64), labels)) is None:
            raise InputError(f"Training diverged under {guard.text}. Choose a milder strength.")
        log_loss = float(np.mean(np.logaddexp(0, logits) - labels * logits))
        return cls(
            test_auc, log_loss, float(special.expit(logits).mean() / labels.mean()), validation_auc, epoch
        )


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    wins, pairs = _core.count_pairs(scores, labels)
    return wins / pairs if pairs else None


@dataclass(frozen=True)
class Trial:
    """One guard, one seed."""

    seed: int
    utility: Utility
    leaks: dict[str, Leak]
    canary_leaks: dict[str, Leak]
    leak_by_epoch: list[dict[str, float]]
    norm_histograms: dict[str, list[float]]


class Figure(NamedTuple):
    mean: float
    margin: float | None  # Half of the 95% Student interval over seeds; None with one seed.

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        sample = list(values)
        margin = float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)) if len(sample) > 1 else None
        return cls(float(np.mean(sample)), margin)

    def text(self, form: str = ".3f") -> str:
        return f"{self.mean:{form}}" + ("" if self.margin is None else f" ± {self.margin:{form}}")


def worst_attack(aucs: Mapping[str, float], *, canaries: bool) -> str | None:
    """The strongest practical attack. On true labels the embedding's own skill is no leak of the guard's."""
    apart = (*INFORMED_ATTACKS, *(() if canaries else EMBEDDING_ATTACKS))
    return max((name for name in aucs if name not in apart), key=aucs.__getitem__, default=None)


@dataclass(frozen=True)
class Run:
    """One guard, over all seeds."""

    spec: GuardSpec
    trials: list[Trial]

    def utility(self, name: str) -> Figure:
        return Figure.of(getattr(trial.utility, name) for trial in self.trials)

    def leaks(self, *, canaries: bool = False, field: str = "auc") -> dict[str, Figure]:
        tables = [trial.canary_leaks if canaries else trial.leaks for trial in self.trials]
        names = dict.fromkeys(name for table in tables for name in table)
        return {n: Figure.of(getattr(table[n], field) for table in tables if n in table) for n in names}

    def worst(self, *, canaries: bool = False) -> tuple[str, Figure] | None:
        leaks = self.leaks(canaries=canaries)
        name = worst_attack(_means(leaks), canaries=canaries)
        return None if name is None else (name, leaks[name])


@dataclass(frozen=True)
class Comparison:
    source: str
    synthetic: bool
    rows: int
    positives: int
    partner_columns: list[str]
    own_columns: list[str]
    settings: Settings
    runs: list[Run]

    def named(self, name: str) -> Run | None:
        return next((run for run in self.runs if run.spec.name == name), None)

    def gain_kept(self, run: Run) -> Figure | None:
        """`(guarded - frozen) / (none - frozen)`, seed by seed. None if the partner adds too little."""
        if not (none := self.named("none")) or not (frozen := self.named("frozen")):
            return None
        own, top, base = (np.array([t.utility.test_auc for t in r.trials]) for r in (run, none, frozen))
        return Figure.of((own - base) / (top - base)) if (top - base).min() > 0.005 else None

    def _candidates(self) -> list[tuple[Run, float]]:
        """The guards that could be recommended, each with its worst leak on canaries."""
        guards = (run for run in self.runs if run.spec.name not in _YARDSTICKS)
        return [(run, worst[1].mean) for run in guards if (worst := run.worst(canaries=True))]

    def recommended(self) -> Run | None:
        """The guard with the best validation AUC among those whose leak on canaries is within the limit."""
        limit = self.settings.max_leak
        allowed = [run for run, leak in self._candidates() if limit is not None and leak <= limit]
        return max(allowed, key=lambda r: sum(t.utility.validation_auc or 0 for t in r.trials), default=None)

    def verdict(self) -> str:
        limit, best = self.settings.max_leak, self.recommended()
        if limit is None:
            return "Give --max-leak, such as 0.75, for a recommendation."
        if not any(run.worst(canaries=True) for run in self.runs):
            return "The canaries hold only one class, so no guard can be judged; raise --canaries."
        if not best or not (canary := best.worst(canaries=True)) or not (true := best.worst()):
            nearest = min(self._candidates(), key=lambda pair: pair[1], default=None)
            hint = f" (the nearest is {nearest[0].spec.text}, at {nearest[1]:.3f})" if nearest else ""
            return f"No guard tried keeps the leak on canaries within {limit:g}{hint}; try stronger settings."
        none = self.named("none")
        against = f" against {none.utility('test_auc').mean:.3f} unguarded" if none else ""
        return (
            f"Use {best.spec.text}: test AUC {best.utility('test_auc').mean:.3f}{against}, while the worst "
            f"practical attack reads {canary[1].mean:.2f} on canaries (limit {limit:g}) and "
            f"{true[1].mean:.2f} on true labels."
        )

    def document(self) -> dict[str, Any]:
        best = self.recommended()
        about = ("source", "synthetic", "rows", "positives", "partner_columns", "own_columns")
        return {
            "format": _FORMAT,
            **{name: getattr(self, name) for name in about},
            "settings": asdict(self.settings),
            "recommended": best.spec.text if best else None,
            "runs": [self._run_document(run) for run in self.runs],
        }

    def _run_document(self, run: Run) -> dict[str, Any]:
        figures = {name: run.utility(name) for name in ("test_auc", "log_loss", "calibration")}
        tables = {"leak_auc": run.leaks(), "canary_auc": run.leaks(canaries=True)}
        gain, true, canary = self.gain_kept(run), run.worst(), run.worst(canaries=True)
        return {
            "guard": run.spec.text,
            **_means(figures),
            "gain_kept": gain and gain.mean,
            **{name: _means(table) for name, table in tables.items()},
            "worst_leak": true and true[1].mean,
            "worst_canary_leak": canary and canary[1].mean,
            "margins": {
                **_margins(figures),
                "gain_kept": gain and gain.margin,
                **{name: _margins(table) for name, table in tables.items()},
            },
            "trials": [asdict(trial) for trial in run.trials],
        }


def _means(figures: Mapping[str, Figure]) -> dict[str, float]:
    return {name: figure.mean for name, figure in figures.items()}


def _margins(figures: Mapping[str, Figure]) -> dict[str, float | None]:
    return {name: figure.margin for name, figure in figures.items()}
