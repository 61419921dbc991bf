"""The report's plots, as SVG text. Each has a narrow form for phones."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_labelguard._base._svg import svg
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS
from tf_labelguard.evaluate._results import Run, by_name

if TYPE_CHECKING:
    from tf_labelguard.evaluate._comparison import Comparison

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A800")
_MARKERS = "*soD^vXP<>ph"


def _styled_runs(comparison: "Comparison") -> Iterator[list[tuple[Run, dict[str, Any]]]]:
    """Each guard's runs by strength, in one colour and with a marker each. Frozen is left out."""
    guards = by_name({run.spec.name: run} for run in comparison.runs if run.spec.name != "frozen")
    markers = itertools.cycle(_MARKERS)
    for runs, colour in zip(guards.values(), itertools.cycle(_COLOURS)):
        runs.sort(key=lambda run: run.spec.strength)
        yield [(run, {"color": colour, "marker": next(markers), "label": run.spec.text}) for run in runs]


def _canvas(narrow: bool) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 5.6) if narrow else (8.5, 4.4), layout="constrained")
    return figure, figure.subplots()


def _with_legend(figure: Figure, narrow: bool) -> str:
    place: Any = "outside lower center" if narrow else "outside right center"
    figure.legend(loc=place, ncols=2 if narrow else 1, frameon=False, fontsize=9)
    return svg(figure)


def frontier(comparison: "Comparison", *, narrow: bool = False) -> str:
    """Test AUC against the bound on the leak, or without canaries against the worst attack on true labels."""
    bounded = bool(comparison.settings.canary_share)

    def leak(run: Run) -> float:
        judgement, worst = comparison.judgement(run), run.worst()
        if bounded:
            return judgement.bound if judgement else math.nan
        return worst.mean if worst else math.nan

    figure, axes = _canvas(narrow)
    for styled in _styled_runs(comparison):
        points = [(leak(run), run.utility("test_auc").mean) for run, _ in styled]
        for (x, y), (run, style) in zip(points, styled, strict=True):
            axes.errorbar(x, y, run.utility("test_auc").margin, markersize=7, elinewidth=0.8, **style)
        axes.plot(*np.transpose(points), color=style["color"])
    if frozen := comparison.named("frozen"):
        axes.axhline(frozen.utility("test_auc").mean, color="grey", linestyle=":", label="partner frozen")
    if limit := comparison.settings.max_leak:
        axes.axvspan(limit, 1.06, color="#000000", alpha=0.05, linewidth=0, label="over the leak limit")
    meaning = "Leak AUC at most" if bounded else "Worst leak AUC on true labels"
    axes.set(xlim=(0.49, 1.06), xlabel=f"{meaning} (0.5 is chance)", ylabel="Test AUC", ymargin=0.1)
    return _with_legend(figure, narrow)


def leak_over_training(comparison: "Comparison", *, narrow: bool = False) -> str:
    def worst(aucs: dict[str, float]) -> float:
        return max((auc for name, auc in aucs.items() if name not in EMBEDDING_ATTACKS), default=math.nan)

    figure, axes = _canvas(narrow)
    for run, style in itertools.chain(*_styled_runs(comparison)):
        means = np.mean([[worst(aucs) for aucs in trial.leak_by_epoch] for trial in run.trials], axis=0)
        axes.plot(range(1, len(means) + 1), means, **style)
    axes.set(ylim=(0.49, 1.02), xlabel="Epoch", ylabel="Worst leak AUC on true labels")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    return _with_legend(figure, narrow)
