"""A comparison's findings as text, as a page and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tf_labelguard.evaluate import _tables
from tf_labelguard.evaluate._findings import Findings
from tf_labelguard.evaluate._results import Figure, Run

_FORMAT = 1


class Comparison(Findings):
    """The result of `compare`. It prints as one table and the verdict.

    Attributes:
        runs: A `Run` for each guard, with each seed's figures in its `trials`.
        sampled_from: The rows in the file, if only a sample of them was read.
        giveaways: The columns that give the label away by themselves.
    """

    def tables(self, *, details: bool = False) -> list[_tables.TextTable]:
        """The summary table, after a table of every attack's figures if `details`. Each prints as text."""
        return [*(_tables.details(self) if details else ()), _tables.summary(self)]

    def __str__(self) -> str:
        return "\n\n".join(
            [self.description(), *map(str, self.tables()), "\n".join(self.verdict_sentences())]
        )

    def html(self) -> str:
        """One page that needs no other file."""
        from tf_labelguard.evaluate._report import render

        return render(self)

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        best = self.recommended()
        about = ("source", "synthetic", "rows", "sampled_from", "positives")
        columns = ("partner_columns", "own_columns", "shadow_columns")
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
