"""A comparison's figures: as tables of text, for the terminal and the page alike, and as a plot."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_labelguard.evaluate._results import Figure, Run, by_name
from tf_labelguard.tabular._table import printable

if TYPE_CHECKING:
    from tf_labelguard.evaluate._comparison import Comparison

_GUARDS_ACROSS = 6
_WIDTH = 80
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A800")
_MARKERS = "o^sDv"

_Row = dict[str, str | None]


@dataclass(frozen=True)
class TextTable:
    """Each row has its cells by heading, and the first names the row. A heading may have two lines."""

    title: str
    rows: Sequence[_Row]
    note: str = ""

    def cells(self) -> list[list[str]]:
        """The headings, and then the rows. Columns with no figure at all are left out."""
        headings = [heading for heading in self.rows[0] if any(row[heading] for row in self.rows)]
        return [headings, *([row[heading] or "-" for heading in headings] for row in self.rows)]

    def __str__(self) -> str:
        headings, *rows = self.cells()
        split = [["", *heading.split("\n")][-2:] for heading in headings]
        lines = [line for line in (*zip(*split, strict=True), *rows) if any(line)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  ".join([name.ljust(widths[0]), *map(str.rjust, row, widths[1:])]) for name, *row in lines]
        return "\n".join(filter(None, [self.title, *body, textwrap.fill(self.note, _WIDTH)]))


def _cell(figure: Figure | None, form: str) -> str | None:
    if figure is None:
        return None
    return f"{figure.mean:{form}}" + ("" if figure.margin is None else f" ± {figure.margin:{form}}")


def summary(comparison: "Comparison", *, with_basis: bool = False) -> TextTable:
    def row(run: Run) -> _Row:
        judgement = comparison.judgement(run)
        proven = "proven " if judgement and judgement.proven else ""
        return {
            "guard": run.spec.text,
            "test\nAUC": _cell(run.utility("test_auc"), ".3f"),
            "worst\nattack": None if comparison.settings.canary_share else _cell(run.worst(), ".2f"),
            "leak\nat most": f"{proven}{judgement.bound:.3f}" if judgement else None,
            "bound\nset by": printable(judgement.basis) if judgement and with_basis else None,
            "limit": judgement.status if judgement else None,
            "shareable\nAUC": _cell(run.shareable_auc(), ".3f"),
            "gain\nkept": _cell(comparison.gain_kept(run), ".0%"),
            "calibration": _cell(run.utility("calibration"), ".2f"),
        }

    note = (
        "A leak of AUC 0.5 is chance, and 1 is every label. frozen sends no gradient, so it shows the floor "
        "of each figure. Shareable is the model that the partner may keep. Gain kept is the share of the "
        "partner's contribution to AUC that survives. Calibration is the mean prediction over the true rate."
    )
    return TextTable("", [row(run) for run in comparison.runs], note)


def own_features(runs: Sequence[Run]) -> TextTable:
    gains = [
        {name: f"{np.mean([x.gain for x in found]):+.2f}" for name, found in run.feature_leaks().items()}
        for run in runs
    ]
    note = (
        "What the gradients add to the AUC at which the partner reads each feature from its embeddings. "
        "(the label) is the true label of canaries, which only our own features can have carried."
    )
    return TextTable("Our own features", _guards_across("feature", runs, gains), note)


def every_attack(runs: Sequence[Run], *, canaries: bool) -> TextTable:
    aucs = [{name: f"{x.mean:.2f}" for name, x in run.leaks(canaries=canaries).items()} for run in runs]
    rows = _guards_across("attack", runs, aucs)
    if not canaries:
        return TextTable("Leak AUC on true labels", rows)
    note = (
        "Canaries are labels replaced by random draws: no feature predicts them, so whatever an attack finds "
        "there came through training. A low figure shows that these attacks fail, not that all do."
    )
    return TextTable("Leak AUC on canaries", rows, note)


def _guards_across(first: str, runs: Sequence[Run], cells: list[dict[str, str]]) -> list[_Row]:
    """Turns each run's cells by name into a row for each name."""
    columns = {run.spec.text.replace(":", "\n"): column for run, column in zip(runs, cells, strict=True)}
    return [
        {first: printable(name), **{heading: column.get(name) for heading, column in columns.items()}}
        for name in dict.fromkeys(name for column in cells for name in column)
    ]


def details(comparison: "Comparison") -> list[TextTable]:
    """Every attack, and then the summary. Wide tables come in parts, to fit a terminal."""
    runs = comparison.runs
    parts = [runs[start : start + _GUARDS_ACROSS] for start in range(0, len(runs), _GUARDS_ACROSS)]
    tables = [every_attack(part, canaries=canaries) for canaries in (True, False) for part in parts]
    tables += [*map(own_features, parts), summary(comparison, with_basis=True)]
    return [table for table in tables if table.rows]


def frontier(comparison: "Comparison", *, narrow: bool = False) -> str:
    """Test AUC against the bound on the leak, or without canaries against the worst attack on true labels.

    Each guard has a colour, and each of its strengths a marker. The `narrow` form is for phones.
    """
    import matplotlib.figure  # It is slow to load.

    from tf_labelguard._base._html import svg

    bounded = bool(comparison.settings.canary_share)

    def leak(run: Run) -> float:
        judgement, worst = comparison.judgement(run), run.worst()
        if bounded:
            return judgement.bound if judgement else math.nan
        return worst.mean if worst else math.nan

    figure = matplotlib.figure.Figure(figsize=(4.2, 5.6) if narrow else (8.5, 4.6), layout="constrained")
    axes = figure.subplots()
    guards = by_name({run.spec.name: run} for run in comparison.runs if run.spec.name != "frozen")
    for runs, colour in zip(guards.values(), itertools.cycle(_COLOURS)):
        runs.sort(key=lambda run: run.spec.strength)
        axes.plot([leak(run) for run in runs], [run.utility("test_auc").mean for run in runs], color=colour)
        for run, marker in zip(runs, itertools.cycle(_MARKERS)):
            auc, margin = run.utility("test_auc")
            axes.errorbar(leak(run), auc, margin, fmt=marker, color=colour, lw=0.8, label=run.spec.text)
    if frozen := comparison.named("frozen"):
        axes.axhline(frozen.utility("test_auc").mean, color="grey", linestyle=":", label="partner frozen")
    if limit := comparison.settings.max_leak:
        axes.axvspan(limit, 1.06, color="#000000", alpha=0.05, linewidth=0, label="over the leak limit")
    meaning = "Leak AUC at most" if bounded else "Worst leak AUC on true labels"
    axes.set(xlim=(0.49, 1.06), xlabel=f"{meaning} (0.5 is chance)", ylabel="Test AUC")
    axes.margins(y=0.1)
    place: Any = "outside lower center" if narrow else "outside right center"
    figure.legend(loc=place, ncols=2 if narrow else 1, frameon=False, fontsize=9)
    return svg(figure)
