"""What a comparison found, which guard that recommends, and why in plain words."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tf_labelguard.evaluate import _report
from tf_labelguard.evaluate._plan import Settings, Task
from tf_labelguard.evaluate._results import Advantage, Figure, Judgement, Run, judge
from tf_labelguard.guards import GuardSpec
from tf_labelguard.tabular import Giveaway

_FORMAT = 1
_NEGLIGIBLE_AUC = 0.005
_WORTHWHILE_AUC = 0.03
_CALIBRATION_TOLERANCE = 1.25  # As a factor, either way.


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as one table and the verdict.

    Attributes:
        runs: A `Run` for each guard, with each seed's figures in its `trials`.
        giveaways: The columns that give the label away by themselves.
        groups: The groups that were chosen for pooled labels, in words.
    """

    source: str
    task: Task = field(repr=False)
    settings: Settings
    runs: list[Run]
    giveaways: Sequence[Giveaway] = ()
    groups: str | None = None
    synthetic: bool = False

    @property
    def rows(self) -> int:
        return self.task.table.rows

    @property
    def positives(self) -> int:
        return int(self.task.labels.sum(dtype=int))

    def __str__(self) -> str:
        return "\n\n".join([self.description(), str(_report.summary(self)), "\n".join(self.sentences())])

    def html(self) -> str:
        """One page that needs no other file."""
        from tf_labelguard._base._html import page

        return page("evaluate/report.html.j2", found=self, report=_report)

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        task, best = self.task, self.recommended()
        return {
            "format": _FORMAT,
            **{name: getattr(self, name) for name in ("source", "synthetic", "rows", "positives")},
            "sampled_from": task.table.sampled_from,
            **{f"{role}_columns": getattr(task, role) for role in ("partner", "own", "shadow")},
            "groups": self.groups,
            "giveaway_columns": [giveaway.column for giveaway in self.giveaways],
            "settings": asdict(self.settings),
            "recommended": best.spec.text if best else None,
            "no_gradient_is_as_good": self.no_gradient_is_as_good(),
            "verdict": self.verdict(),
            "runs": [self._run_document(run) for run in self.runs],
        }

    def _run_document(self, run: Run) -> dict[str, Any]:
        figures = {
            **{name: run.utility(name) for name in ("test_auc", "log_loss", "calibration")},
            "shareable_auc": run.shareable_auc(),
            "gain_kept": self.gain_kept(run),
            "leak_auc": run.leaks(),
            "canary_auc": run.leaks(canaries=True),
        }
        worst = {"worst_leak": run.worst(), "worst_canary_leak": run.worst(canaries=True)}
        judgement = self.judgement(run)
        return {
            "guard": run.spec.text,
            **_part_of(figures | worst, "mean"),
            "judgement": judgement and asdict(judgement),
            "privacy": run.privacy,
            "margins": _part_of(figures, "margin"),
            "trials": [
                {name: value for name, value in asdict(trial).items() if name not in ("scores", "privacy")}
                for trial in run.trials
            ],
        }

    def description(self) -> str:
        table, rate = self.task.table, float(f"{100 * self.positives / self.rows:.3g}")
        sample = f" sampled from {table.sampled_from:,}" if table.sampled_from else ""
        effort = f"Epochs: {self.settings.epochs}, seeds: {len(self.settings.seeds)}"
        return f"{table.rows:,} rows{sample}, {rate:g}% positive. {effort}."

    def named(self, name: str) -> Run | None:
        """The run of the guard with this name, such as "sum-kl" or "sum-kl:0.16", if it ran."""
        return next((run for run in self.runs if name in (run.spec.name, run.spec.text)), None)

    def judgement(self, run: Run) -> Judgement | None:
        """The bound on its leak. None if it has no proof, and there were no canaries to measure it on."""
        return self._judgements.get(run.spec)

    @functools.cached_property
    def _judgements(self) -> dict[GuardSpec, Judgement]:
        return {run.spec: found for run in self.runs if (found := judge(run, self.settings.max_leak))}

    def _bound(self, run: Run) -> float:
        return self._judgements[run.spec].bound

    @property
    def _candidates(self) -> list[Run]:
        return [run for run in self.runs if not run.spec.yardstick]

    def _judged(self, *statuses: str) -> list[Run]:
        return [
            run for run in self._candidates if (found := self.judgement(run)) and found.status in statuses
        ]

    @functools.cached_property
    def _failure(self) -> Advantage | None:
        """If the unguarded model learnt nothing, its lead over chance."""
        none = self.named("none")
        lead = none.advantage(None) if none else None
        return None if lead is None or lead.is_clear else lead

    def gain_kept(self, run: Run) -> Figure | None:
        """`(guarded - frozen) / (none - frozen)`, seed by seed. None unless the partner clearly adds AUC."""
        none, frozen = self.named("none"), self.named("frozen")
        if not none or not frozen or self._failure or not none.advantage(frozen).is_clear:
            return None
        own, top, base = (np.array([t.utility.test_auc for t in r.trials]) for r in (run, none, frozen))
        return Figure.of((own - base) / (top - base)) if (top - base).min() > _NEGLIGIBLE_AUC else None

    def recommended(self) -> Run | None:
        """The guard with the best validation AUC among those whose bound is within the limit.

        Where the validation rows cannot tell guards apart, a proof wins, and then a guard's milder strength.
        So the choice does not follow the noise of a few positives.
        """
        if not (allowed := self._judged("within")):
            return None
        if self._failure:  # Then some other model must have learnt. Many try, so the margin doubles.
            aucs = [auc for run in self.runs for auc in (run.utility("test_auc"), run.shareable_auc()) if auc]
            if max(auc.mean for auc in aucs) <= 0.5 + 2 * self._failure.margin:
                return None
        best = max(allowed, key=lambda run: run.validation_auc)
        tied = [run for run in allowed if not best.advantage(run, "validation").is_clear]

        def preference(run: Run) -> tuple[bool, bool, float]:
            mildest = max(self._bound(other) for other in tied if other.spec.name == run.spec.name)
            return self._judgements[run.spec].proven, self._bound(run) == mildest, run.validation_auc

        return max(tied, key=preference)

    def no_gradient_is_as_good(self) -> bool | None:
        """Whether `frozen` matches the best guard's AUC. None if it did not run, or the data cannot tell."""
        rival, frozen = self._rival_of_frozen(), self.named("frozen")
        if not rival or not frozen or self._failure:
            return None
        lead = rival.advantage(frozen)
        if lead.is_clear and lead.auc > _NEGLIGIBLE_AUC:
            return False
        return True if lead.auc + lead.margin <= _WORTHWHILE_AUC else None

    def _rival_of_frozen(self) -> Run | None:
        return self.recommended() or max(self._candidates, key=lambda run: run.validation_auc, default=None)

    def verdict(self) -> str:
        """The advice in a few sentences."""
        return " ".join(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The verdict, with the most important first."""
        best = self.recommended()
        if self._failure:
            yield (
                "Even with no guard the model learnt nothing that these rows can show (test AUC "
                f"{0.5 + self._failure.auc:.3f} ± {self._failure.margin:.3f}), so what a guard costs is "
                "unknown. Give more rows, features or `epochs`."
            )
            if best:
                yield self._choice(best)
        else:
            yield self._choice(best) if best else self._no_choice()
            yield from self._price_of_pooling(best)
            yield from self._against_no_gradient()
            yield from self._undecided(best)
        for spec, judgement in self._judgements.items():
            if judgement.proof_broken:
                yield f"An attack beat the bound that {spec.text} states, so do not trust its proof."
        yield from _miscalibrated([best] if best else self.runs)
        yield from _own_features_shown([best] if best else self._candidates)
        if self.giveaways:
            names = ", ".join(repr(giveaway.column) for giveaway in self.giveaways)
            yield f"These figures may mislead: the label is given away by {names} alone."

    def _choice(self, best: Run) -> str:
        none, judgement = self.named("none"), self._judgements[best.spec]
        against = f" against {none.utility('test_auc').mean:.3f} unguarded" if none else ""
        if judgement.proven:
            leak = "By its proof, labels that no feature predicts leak"
        elif best.spec.has_proof and not judgement.proof_broken:
            leak = "Its proof covers the labels, and our own features leak"
        else:
            leak = "It has no proof; with 95% confidence, our attacks read"
        return (
            f"Use {best.spec.text}: test AUC {best.utility('test_auc').mean:.3f}{against}. "
            f"{leak} at most {judgement.bound:.3f} (limit {self.settings.max_leak:g})."
        )

    def _no_choice(self) -> str:
        if self.settings.max_leak is None:
            return "Give `max_leak`, such as 0.75, for a recommendation."
        if not self._candidates:
            return "Only yardsticks were tried, and they are never recommended. Add `guards=pooled`."
        if not (judged := self._judged("over", "undecided")):
            return "The canaries hold only one class, so no guard can be judged; raise `canaries`."
        nearest = min(judged, key=self._bound)
        return (
            f"No guard tried is shown to keep the leak within {self.settings.max_leak:g} (the nearest is "
            f"{nearest.spec.text}, at {self._bound(nearest):.3f}); try stronger settings."
        )

    def _price_of_pooling(self, best: Run | None) -> Iterator[str]:
        pooled, none = [run for run in self.runs if run.spec.needs_groups], self.named("none")
        if self.groups and not pooled:
            yield f"Pooled labels were not tried, as no column of the partner's can serve. {self.groups}"
        elif self.groups and none:
            run = best if best and best.spec.needs_groups else pooled[-1]
            price, kept = none.advantage(run), self.gain_kept(run)
            share = f", and keep {kept.mean:.0%} of the partner's gain" if kept else ""
            yield (
                f"Pooled labels ({run.spec.text}) cost {price.auc:.3f} ± {price.margin:.3f} of AUC{share}. "
                f"Their groups were chosen with no look at a label. {self.groups}"
            )

    def _against_no_gradient(self) -> Iterator[str]:
        rival, frozen, as_good = self._rival_of_frozen(), self.named("frozen"), self.no_gradient_is_as_good()
        if not rival or not frozen or as_good is False:
            return
        lead = rival.advantage(frozen)
        gain = f"{rival.spec.text} gains {lead.auc:+.3f} ± {lead.margin:.3f} of AUC over frozen"
        if as_good:
            yield f"Sending no gradient is as good here, and leaks nothing: {gain}."
        else:
            telling_margin = max(lead.auc, _WORTHWHILE_AUC - lead.auc)
            more = self._more_rows(max(math.ceil((lead.margin / telling_margin) ** 2), 2))
            yield f"Sending no gradient may be as good, and leaks nothing: {gain}. Telling takes {more}."

    def _undecided(self, best: Run | None) -> Iterator[str]:
        """Only a guard that might displace the choice is worth more data."""
        rival = max(self._judged("undecided"), key=lambda run: run.validation_auc, default=None)
        if not rival or (best and rival.validation_auc <= best.validation_auc):
            return
        opening = f"The data cannot decide whether {rival.spec.text} is within the limit"
        if (factor := self._judgements[rival.spec].data_needed) is None:
            yield f"{opening}: it reads so near that over 100 times the rows would be needed."
        else:
            seeds = factor * len(rival.trials)
            yield f"{opening}. That would take {self._more_rows(factor)}, or `seeds={seeds}`."

    def _more_rows(self, factor: int) -> str:
        return f"about {int(float(f'{factor * self.rows:.2g}')):,} rows"


def _miscalibrated(runs: Sequence[Run]) -> Iterator[str]:
    """Names the runs that are beyond the tolerance, and beyond what the count of test positives explains."""
    found = []
    for run in runs:
        ratio = run.utility("calibration").mean
        chance = 2 / math.sqrt(run.trials[0].scores["test"].labels.sum(dtype=float))
        if abs(math.log(max(ratio, 1e-300))) > max(math.log(_CALIBRATION_TOLERANCE), chance):
            found.append(f"{ratio:.2g} times under {run.spec.text}")
    if found:
        yield (
            f"Calibration is poor: the mean prediction over the true rate is {', '.join(found)}. "
            "Recalibrate before using the probabilities."
        )


def _own_features_shown(runs: Sequence[Run]) -> Iterator[str]:
    shown = [
        (sum(each.gain for each in found) / len(found), run.spec.text, name, found)
        for run in runs
        for name, found in run.feature_leaks().items()
        if run.own_features_cross and any(each.is_clear for each in found)
    ]
    if shown:
        gain, guard, name, found = max(shown, key=lambda each: each[0])
        auc = sum(each.leak.auc for each in found) / len(found)
        yield (
            f"Under {guard} our own features show in the gradient: the partner reads {name!r} at AUC "
            f"{auc:.2f}, against {auc - gain:.2f} without it."
        )


def _part_of(figures: Mapping[str, Any], part: str) -> dict[str, Any]:
    """The mean or the margin of each figure, in mappings of any depth."""
    return {
        name: _part_of(figure, part) if isinstance(figure, Mapping) else figure and getattr(figure, part)
        for name, figure in figures.items()
    }
