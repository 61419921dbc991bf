"""What a comparison found, and the advice that follows: as text, as a page and as JSON."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tf_labelguard.evaluate import _tables
from tf_labelguard.evaluate._advice import Advice
from tf_labelguard.evaluate._judgement import Judgement, judge
from tf_labelguard.evaluate._results import Figure, Run, Settings
from tf_labelguard.tabular import Giveaway

_FORMAT = 1


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as one table and the verdict.

    Attributes:
        runs: A `Run` for each guard, with each seed's figures in its `trials`.
        sampled_from: The rows in the file, if only a sample of them was read.
        giveaways: The columns that give the label away by themselves.
        groups: The groups that were chosen for pooled labels, in words.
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
    groups: str | None = None

    def named(self, name: str) -> Run | None:
        """The run of the guard with this name, such as "sum-kl" or "sum-kl:0.16", if it ran."""
        return next((run for run in self.runs if name in (run.spec.name, run.spec.text)), None)

    def gain_kept(self, run: Run) -> Figure | None:
        """`(guarded - frozen) / (none - frozen)`, seed by seed. None unless the partner clearly adds AUC."""
        return self._advice.gain_kept(run)

    @functools.cached_property
    def _advice(self) -> Advice:
        limit = self.settings.max_leak
        judgements = {run.spec.text: found for run in self.runs if (found := judge(run, limit))}
        return Advice(self.runs, judgements, limit, self.rows, self.groups)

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

    def tables(self, *, details: bool = False) -> list[_tables.TextTable]:
        """The summary table, after a table of every attack's figures if `details`. Each prints as text."""
        return [*(_tables.details(self) if details else ()), _tables.summary(self)]

    def __str__(self) -> str:
        return "\n\n".join(
            [self.description(), *map(str, self.tables()), "\n".join(self.verdict_sentences())]
        )

    def html(self) -> str:
        """One page that needs no other file."""
        from tf_labelguard._base._html import page
        from tf_labelguard.evaluate import _plots  # Matplotlib is slow to load.

        return page("evaluate/report.html.j2", found=self, plots=_plots, tables=_tables)

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        best = self.recommended()
        about = ("source", "synthetic", "rows", "sampled_from", "positives")
        columns = ("partner_columns", "own_columns", "shadow_columns", "groups")
        return {
            "format": _FORMAT,
            **{name: getattr(self, name) for name in (*about, *columns)},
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
        }
        tables = {"leak_auc": run.leaks(), "canary_auc": run.leaks(canaries=True)}
        true, canary, judgement = run.worst(), run.worst(canaries=True), self.judgement(run)
        return {
            "guard": run.spec.text,
            **_means(figures),
            **{name: _means(table) for name, table in tables.items()},
            "worst_leak": true and true[1].mean,
            "worst_canary_leak": canary and canary[1].mean,
            "judgement": judgement and asdict(judgement),
            "privacy": run.privacy,
            "margins": {**_margins(figures), **{name: _margins(table) for name, table in tables.items()}},
            "trials": [trial.document() for trial in run.trials],
        }


def _means(figures: Mapping[str, Figure | None]) -> dict[str, float | None]:
    return {name: figure.mean if figure else None for name, figure in figures.items()}


def _margins(figures: Mapping[str, Figure | None]) -> dict[str, float | None]:
    return {name: figure.margin if figure else None for name, figure in figures.items()}
