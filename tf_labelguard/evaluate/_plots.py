"""The report's plots, as SVG text. Each has a narrow form for phones."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from tf_labelguard._base._svg import svg
from tf_labelguard.evaluate._results import Run, counted_attacks

if TYPE_CHECKING:
    from tf_labelguard.evaluate._comparison import Comparison

# Okabe and Ito's colours, which colour-blind readers can tell apart, each with its own marker.
_STYLES = {
    "none": ("#000000", "*"),
    "max-norm": ("#E69F00", "s"),
    "max-norm-positives": ("#B8A800", "P"),
    "isotropic": ("#56B4E9", "v"),
    "sum-kl": ("#0072B2", "o"),
    "sum-kl-paper": ("#D55E00", "X"),
    "label-dp": ("#009E73", "D"),
    "pooled": ("#CC79A7", "^"),
}
_FURTHER_STYLES = (("#666666", "p"), ("#882255", "<"), ("#332288", ">"))
_LINES = ("-", "--", ":", "-.")
_DIRECTIONS = ((1, -1), (-1, 1), (1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_DISTANCES = (5, 14, 24, 36)  # Of a label from its point, in typographic points.


def _families(comparison: "Comparison") -> Iterator[tuple[str, tuple[str, str], list[Run]]]:
    """The runs of each guard, by strength, with its colour and marker. Frozen is drawn as a line."""
    further = itertools.cycle(_FURTHER_STYLES)
    for name in dict.fromkeys(run.spec.name for run in comparison.runs if run.spec.name != "frozen"):
        runs = sorted(
            (run for run in comparison.runs if run.spec.name == name), key=lambda run: run.spec.strength
        )
        yield name, _STYLES.get(name) or next(further), runs


def _canvas(narrow: bool, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, height + 0.6) if narrow else (8.5, height), layout="constrained")
    return figure, figure.subplots()


def _legend(figure: Figure, narrow: bool) -> None:
    if figure.axes[0].get_legend_handles_labels()[0]:
        place: Any = "outside lower center" if narrow else "outside right center"
        figure.legend(loc=place, ncols=1 + narrow, frameon=False, fontsize=9, handlelength=3)


def frontier(comparison: "Comparison", *, narrow: bool = False) -> str:
    """Test AUC against the bound on the leak, or without canaries against the worst attack on true labels."""
    bounded = bool(comparison.settings.canary_share)

    def leak(run: Run) -> float:
        judgement, worst = comparison.judgement(run), run.worst()
        if bounded:
            return judgement.bound if judgement else math.nan
        return worst[1].mean if worst else math.nan

    figure, axes = _canvas(narrow, 4.6)
    points = []
    for name, (colour, marker), runs in _families(comparison):
        aucs = [run.utility("test_auc") for run in runs]
        x, y = [leak(run) for run in runs], [auc.mean for auc in aucs]
        axes.errorbar(
            x, y, [auc.margin or 0 for auc in aucs], fmt="none", ecolor=colour, elinewidth=0.8, alpha=0.35
        )
        axes.plot(x, y, color=colour, marker=marker, markersize=7, label=name)
        labels = (f"{run.spec.strength:g}" if run.spec.strength else "" for run in runs)
        points += [
            (at, label, colour) for *at, label in zip(x, y, labels, strict=True) if not math.isnan(at[0])
        ]
    if frozen := comparison.named("frozen"):
        axes.axhline(frozen.utility("test_auc").mean, color="grey", linestyle=":", label="partner frozen")
    if limit := comparison.settings.max_leak:
        axes.axvspan(limit, 1.06, color="#000000", alpha=0.05, linewidth=0, label="over the leak limit")
    meaning = "Leak AUC at most" if bounded else "Worst leak AUC on true labels"
    axes.set(xlim=(0.49, 1.06), xlabel=f"{meaning} (0.5 is chance)", ylabel="Test AUC")
    axes.margins(y=0.1)
    _legend(figure, narrow)
    _label_points(figure, axes, points)
    return svg(figure)


def _label_points(figure: Figure, axes: Axes, points: list[tuple[list[float], str, str]]) -> None:
    """Puts each label in the nearest place where it covers no marker and no other label."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    pixels = figure.dpi / 72
    taken = [Bbox([axes.transData.transform(at)] * 2).padded(4 * pixels) for at, _, _ in points]
    for (x, y), text, colour in (point for point in points if point[1]):
        label = axes.annotate(text, (x, y), (0, 0), textcoords="offset points", color=colour, fontsize=9)
        for distance, (across, up) in itertools.product(_DISTANCES, _DIRECTIONS):
            label.set_position((across * distance, up * distance))
            label.set(ha=("center", "left", "right")[across], va=("center", "bottom", "top")[up])
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.count_contains(box.corners()) == 4:
                break
        taken.append(box.padded(pixels))
        if distance > _DISTANCES[0]:
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 4}
            axes.annotate("", (x, y), label.get_position(), textcoords="offset points", arrowprops=line)


def leak_over_training(comparison: "Comparison", *, narrow: bool = False) -> str:
    def worst(aucs: dict[str, float]) -> float:
        return max((aucs[name] for name in counted_attacks(aucs, canaries=False)), default=math.nan)

    figure, axes = _canvas(narrow, 4.0)
    for _, (colour, marker), runs in _families(comparison):
        for run, line in zip(runs, itertools.cycle(_LINES)):
            means = np.mean([[worst(aucs) for aucs in trial.leak_by_epoch] for trial in run.trials], axis=0)
            axes.plot(range(1, len(means) + 1), means, line, color=colour, marker=marker, label=run.spec.text)
    axes.set(ylim=(0.49, 1.02), xlabel="Epoch", ylabel="Worst leak AUC on true labels")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    _legend(figure, narrow)
    return svg(figure)
