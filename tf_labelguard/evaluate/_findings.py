"""What a comparison found, and the advice that follows."""

import functools
from dataclasses import dataclass, field

import numpy as np

from tf_labelguard.evaluate._advice import Advice
from tf_labelguard.evaluate._judgement import Judgement, judge
from tf_labelguard.evaluate._results import Figure, Run, Settings
from tf_labelguard.tabular import Giveaway

_LEAST_GAIN = 0.005


@dataclass(frozen=True)
class Findings:
    """Every guard's figures on one table.

    Attributes:
        runs: One for each guard, with each seed's figures in its `trials`.
        sampled_from: The rows in the file, if only a sample of them was read.
        giveaways: The columns that give the label away by themselves.
    """

    source: str
    synthetic: bool
    rows: int
    positives: int
    partner_columns: list[str]
    own_columns: list[str]
    settings: Settings
    runs: list[Run]
    shadow_columns: list[str] = field(default_factory=list)
    sampled_from: int | None = None
    giveaways: list[Giveaway] = field(default_factory=list)

    def named(self, name: str) -> Run | None:
        """The run of the guard with this name, such as "sum-kl" or "sum-kl:0.16", if it ran."""
        return next((run for run in self.runs if name in (run.spec.name, run.spec.text)), None)

    def gain_kept(self, run: Run) -> Figure | None:
        """`(guarded - frozen) / (none - frozen)`, seed by seed. None if the partner adds too little."""
        if not (none := self.named("none")) or not (frozen := self.named("frozen")):
            return None
        own, top, base = (np.array([t.utility.test_auc for t in r.trials]) for r in (run, none, frozen))
        return Figure.of((own - base) / (top - base)) if (top - base).min() > _LEAST_GAIN else None

    @functools.cached_property
    def _advice(self) -> Advice:
        limit = self.settings.max_leak
        judgements = {run.spec.text: found for run in self.runs if (found := judge(run, limit))}
        return Advice(self.runs, judgements, limit, self.rows)

    def judgement(self, run: Run) -> Judgement | None:
        """The bound on its leak. None if it has no proof, and there were no canaries to measure it on."""
        return self._advice.judgements.get(run.spec.text)

    def recommended(self) -> Run | None:
        """The guard with the best validation AUC among those whose bound is within the limit."""
        return self._advice.recommended()

    def no_gradient_is_as_good(self) -> bool | None:
        """Whether `frozen` matches the best guard's AUC. None if it did not run, or the data cannot tell."""
        return self._advice.no_gradient_is_as_good()

    def verdict_sentences(self) -> list[str]:
        sentences = list(self._advice.sentences())
        if self.giveaways:
            names = ", ".join(repr(giveaway.column) for giveaway in self.giveaways)
            sentences.append(f"These figures may mislead: the label is given away by {names} alone.")
        return sentences

    def verdict(self) -> str:
        """The advice in a few sentences."""
        return " ".join(self.verdict_sentences())

    def description(self) -> str:
        settings = self.settings
        sample = f" sampled from {self.sampled_from:,}" if self.sampled_from else ""
        rate = float(f"{100 * self.positives / self.rows:.3g}")
        return (
            f"{self.rows:,} rows{sample}, {rate:g}% positive. "
            f"Epochs: {settings.epochs}, seeds: {len(settings.seeds)}."
        )
