"""Chooses a guard, and says why in plain words."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tf_labelguard.evaluate._judgement import Advantage, Judgement
from tf_labelguard.evaluate._results import Figure, Run

_NEGLIGIBLE_AUC = 0.005
_WORTHWHILE_AUC = 0.03
_CALIBRATION_TOLERANCE = 1.25  # As a factor, either way.


@dataclass(frozen=True)
class Advice:
    """`judgements` has the guards that could be judged, by their text. Yardsticks are never chosen."""

    runs: Sequence[Run]
    judgements: dict[str, Judgement]
    limit: float | None
    rows: int
    groups: str | None  # What was chosen for pooled labels, in words.

    def _named(self, name: str) -> Run | None:
        return next((run for run in self.runs if run.spec.name == name), None)

    def _judged(self, *statuses: str) -> list[Run]:
        candidates = (run for run in self.runs if not run.spec.yardstick and run.spec.text in self.judgements)
        return [run for run in candidates if self.judgements[run.spec.text].status in statuses]

    @functools.cached_property
    def _unguarded(self) -> Advantage | None:
        """How far the model with no guard is above chance."""
        none = self._named("none")
        return Advantage.of(none, None, "test") if none else None

    @property
    def _nothing_was_learnt(self) -> bool:
        return self._unguarded is not None and not self._unguarded.is_clear

    def _can_be_ranked(self) -> bool:
        """If the unguarded model learnt nothing, some other must have. Many try, so the margin doubles."""
        if self._unguarded is None or self._unguarded.is_clear:
            return True
        aucs = [
            figure.mean
            for run in self.runs
            for figure in (run.utility("test_auc"), run.shareable_auc())
            if figure
        ]
        return max(aucs) > 0.5 + 2 * self._unguarded.margin

    def gain_kept(self, run: Run) -> Figure | None:
        none, frozen = self._named("none"), self._named("frozen")
        if (
            not none
            or not frozen
            or self._nothing_was_learnt
            or not Advantage.of(none, frozen, "test").is_clear
        ):
            return None
        own, top, base = (np.array([t.utility.test_auc for t in r.trials]) for r in (run, none, frozen))
        return Figure.of((own - base) / (top - base)) if (top - base).min() > _NEGLIGIBLE_AUC else None

    def recommended(self) -> Run | None:
        """The best on the validation rows, of those within the limit.

        Where those rows cannot tell guards apart, a proof wins, and then a guard's milder strength. So
        the choice does not follow the noise of a few positives.
        """
        allowed = self._judged("within")
        if not allowed or not self._can_be_ranked():
            return None
        best = max(allowed, key=_validation_auc)
        tied = [run for run in allowed if not Advantage.of(best, run, "validation").is_clear]

        def preference(run: Run) -> tuple[bool, bool, float]:
            judgement = self.judgements[run.spec.text]
            bounds = [
                self.judgements[other.spec.text].bound for other in tied if other.spec.name == run.spec.name
            ]
            return judgement.proven, judgement.bound == max(bounds), _validation_auc(run)

        return max(tied, key=preference)

    def no_gradient_is_as_good(self) -> bool | None:
        """Against the recommended guard, or else against them all. None if the data cannot tell."""
        found = self._over_frozen()
        if found is None or self._nothing_was_learnt:
            return None
        advantage = found[1]
        if advantage.is_clear and advantage.auc > _NEGLIGIBLE_AUC:
            return False
        return True if advantage.auc + advantage.margin <= _WORTHWHILE_AUC else None

    def _over_frozen(self) -> tuple[Run, Advantage] | None:
        frozen = self._named("frozen")
        guards = [run for run in self.runs if not run.spec.yardstick and run.trials[0].scores]
        rival = self.recommended() or max(guards, key=_validation_auc, default=None)
        return (rival, Advantage.of(rival, frozen, "test")) if rival and frozen else None

    def sentences(self) -> Iterator[str]:
        best = self.recommended()
        if self._unguarded is not None and self._nothing_was_learnt:
            yield (
                "Even with no guard the model learnt nothing that these rows can show (test AUC "
                f"{0.5 + self._unguarded.auc:.3f} ± {self._unguarded.margin:.3f}), so what a guard costs is "
                "unknown. Give more rows, features or `epochs`."
            )
            if best:
                yield self._choice(best)
        else:
            yield self._choice(best) if best else self._no_choice()
            yield from self._price_of_pooling(best)
            yield from self._against_no_gradient()
            yield from self._undecided(best)
        for run in self.runs:
            judgement = self.judgements.get(run.spec.text)
            if judgement and judgement.proof_broken:
                yield f"An attack beat the bound that {run.spec.text} states, so do not trust its proof."
        yield from _miscalibrated([best] if best else self.runs)
        yield from _own_features_shown([best] if best else [r for r in self.runs if not r.spec.yardstick])

    def _choice(self, best: Run) -> str:
        none, judgement = self._named("none"), self.judgements[best.spec.text]
        against = f" against {none.utility('test_auc').mean:.3f} unguarded" if none else ""
        if judgement.proven:
            leak = f"By its proof, labels that no feature predicts leak at most {judgement.bound:.3f}"
        elif best.proven_auc is not None and not judgement.proof_broken:
            leak = f"Its proof covers the labels, and our own features leak at most {judgement.bound:.3f}"
        else:
            leak = f"It has no proof; with 95% confidence, our attacks read at most {judgement.bound:.3f}"
        auc = best.utility("test_auc").mean
        return f"Use {best.spec.text}: test AUC {auc:.3f}{against}. {leak} (limit {self.limit:g})."

    def _price_of_pooling(self, best: Run | None) -> Iterator[str]:
        if self.groups is None:
            return
        pooled = [run for run in self.runs if run.spec.needs_groups]
        if not pooled:
            yield f"Pooled labels were not tried, as no column of the partner's can serve. {self.groups}"
        elif none := self._named("none"):
            run = best if best and best.spec.needs_groups else pooled[-1]
            price, kept = Advantage.of(none, run, "test"), self.gain_kept(run)
            share = f", and keep {kept.mean:.0%} of the partner's gain" if kept else ""
            yield (
                f"Pooled labels ({run.spec.text}) cost {price.auc:.3f} ± {price.margin:.3f} of AUC{share}. "
                f"Their groups were chosen with no look at a label. {self.groups}"
            )

    def _no_choice(self) -> str:
        if self.limit is None:
            return "Give `max_leak`, such as 0.75, for a recommendation."
        judged = self._judged("over", "undecided")
        if not judged and any(not run.spec.yardstick for run in self.runs):
            return "The canaries hold only one class, so no guard can be judged; raise `canaries`."
        if not judged:
            return "Only yardsticks were tried, and they are never recommended. Add `guards=pooled`."
        nearest = min(judged, key=lambda run: self.judgements[run.spec.text].bound)
        return (
            f"No guard tried is shown to keep the leak within {self.limit:g} (the nearest is "
            f"{nearest.spec.text}, at {self.judgements[nearest.spec.text].bound:.3f}); try stronger settings."
        )

    def _against_no_gradient(self) -> Iterator[str]:
        found, as_good = self._over_frozen(), self.no_gradient_is_as_good()
        if found is None or as_good is False:
            return
        rival, advantage = found
        gain = f"{rival.spec.text} gains {advantage.auc:+.3f} ± {advantage.margin:.3f} of AUC over frozen"
        if as_good:
            yield f"Sending no gradient is as good here, and leaks nothing: {gain}."
        else:
            telling_margin = max(advantage.auc, _WORTHWHILE_AUC - advantage.auc)
            more = self._more_rows(max(math.ceil((advantage.margin / telling_margin) ** 2), 2))
            yield f"Sending no gradient may be as good, and leaks nothing: {gain}. Telling takes {more}."

    def _undecided(self, best: Run | None) -> Iterator[str]:
        """Only a guard that might displace the choice is worth more data."""
        rivals = [
            r for r in self._judged("undecided") if not best or _validation_auc(r) > _validation_auc(best)
        ]
        if not rivals:
            return
        rival = max(rivals, key=_validation_auc)
        judgement = self.judgements[rival.spec.text]
        opening = f"The data cannot decide whether {rival.spec.text} is within the limit"
        if judgement.data_needed is None:
            yield f"{opening}: it reads so near that over 100 times the rows would be needed."
        else:
            seeds = judgement.data_needed * len(rival.trials)
            yield f"{opening}. That would take {self._more_rows(judgement.data_needed)}, or `seeds={seeds}`."

    def _more_rows(self, factor: int) -> str:
        return f"about {int(float(f'{factor * self.rows:.2g}')):,} rows"


def _validation_auc(run: Run) -> float:
    return sum(trial.utility.validation_auc or 0 for trial in run.trials) / len(run.trials)


def _miscalibrated(runs: Sequence[Run]) -> Iterator[str]:
    found = [
        f"{run.utility('calibration').mean:.2g} times under {run.spec.text}" for run in runs if _is_off(run)
    ]
    if found:
        yield (
            f"Calibration is poor: the mean prediction over the true rate is {', '.join(found)}. "
            "Recalibrate before using the probabilities."
        )


def _is_off(run: Run) -> bool:
    """Beyond the tolerance, and beyond what the count of test positives explains."""
    if "test" not in run.trials[0].scores:
        return False
    chance = 2 / math.sqrt(run.trials[0].scores["test"].labels.sum(dtype=float))
    error = abs(math.log(max(run.utility("calibration").mean, 1e-300)))
    return error > max(math.log(_CALIBRATION_TOLERANCE), chance)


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
