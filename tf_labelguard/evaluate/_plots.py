"""The report's plots, as SVG text."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_labelguard._svg import svg
from tf_labelguard.evaluate._results import Comparison, Run, worst_attack

# Okabe and Ito's colours, which colour-blind readers can tell apart, each with its own marker.
_STYLES = {
    "none": ("#000000", "*"),
    "max-norm": ("#E69F00", "s"),
    "max-norm-positives": ("#B8A800", "P"),
    "isotropic": ("#56B4E9", "v"),
    "sum-kl": ("#0072B2", "o"),
    "sum-kl-paper": ("#D55E00", "X"),
    "label-dp": ("#009E73", "D"),
}
_LINES = ("-", "--", ":", "-.")


def _families(comparison: Comparison) -> Iterator[tuple[str, list[Run]]]:
    for name in _STYLES:
        if runs := [run for run in comparison.runs if run.spec.name == name]:
            yield name, sorted(runs, key=lambda run: run.spec.strength)


def frontier(comparison: Comparison) -> str:
    """Test AUC against the worst practical attack: on canaries if there are any."""
    canaries = any(run.worst(canaries=True) for run in comparison.runs)
    figure = Figure(figsize=(8.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, runs in _families(comparison):
        points = [(run, worst[1]) for run in runs if (worst := run.worst(canaries=canaries))]
        leaks, aucs = [leak for _, leak in points], [run.utility("test_auc") for run, _ in points]
        x, y = ([f.mean for f in figures] for figures in (leaks, aucs))
        dx, dy = ([f.margin or 0 for f in figures] for figures in (leaks, aucs))
        colour, marker = _STYLES[name]
        axes.errorbar(x, y, dy, dx, fmt="none", ecolor=colour, elinewidth=0.8, alpha=0.35)
        axes.plot(x, y, color=colour, marker=marker, markersize=7, label=name)
        for (run, _), at in zip(points, zip(x, y, strict=True), strict=True):
            if run.spec.strength:
                text = f"{run.spec.strength:g}"
                axes.annotate(text, at, (5, -12), textcoords="offset points", color=colour, fontsize=9)
    if frozen := comparison.named("frozen"):
        axes.axhline(frozen.utility("test_auc").mean, color="grey", linestyle=":", label="partner frozen")
    if limit := comparison.settings.max_leak:
        axes.axvspan(limit, 1.03, color="#000000", alpha=0.05, linewidth=0, label="over the leak limit")
    rows = "canaries" if canaries else "true labels"
    axes.set(xlim=(0.49, 1.03), xlabel=f"Worst leak AUC on {rows} (0.5 is chance)", ylabel="Test AUC")
    figure.legend(loc="outside right center", frameon=False)
    return svg(figure)


def leak_over_training(comparison: Comparison) -> str:
    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, runs in _families(comparison):
        for index, run in enumerate(runs):
            worst = [
                [aucs.get(worst_attack(aucs, canaries=False) or "", math.nan) for aucs in trial.leak_by_epoch]
                for trial in run.trials
            ]
            (colour, marker), line = _STYLES[name], _LINES[index % len(_LINES)]
            epochs = range(1, len(worst[0]) + 1)
            axes.plot(epochs, np.mean(worst, 0), line, color=colour, marker=marker, label=run.spec.text)
    axes.set(ylim=(0.49, 1.02), xlabel="Epoch", ylabel="Worst leak AUC on true labels")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if axes.lines:
        figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=3.5)
    return svg(figure)


def _histogram(axes: Axes, histograms: dict[str, list[float]], stage: str) -> None:
    edges = 10 ** np.array(histograms["log10_edges"])
    for name, colour in (("negative", "#0072B2"), ("positive", "#D55E00")):
        axes.stairs(
            histograms[f"{stage}_{name}"], edges, fill=True, alpha=0.55, color=colour, label=f"{name}s"
        )
    axes.set(xscale="log", yticks=[])
    axes.tick_params(which="minor", labelbottom=False)


def norm_histograms(run: Run) -> str | None:
    histograms = run.trials[0].norm_histograms
    if not histograms or run.spec.name == "frozen":
        return None
    figure = Figure(figsize=(4.2, 1.7), layout="constrained")
    before, after = figure.subplots(1, 2)
    for axes, stage, title in ((before, "clean", "Before the guard"), (after, "sent", "Sent")):
        _histogram(axes, histograms, stage)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=8)
    return svg(figure)
