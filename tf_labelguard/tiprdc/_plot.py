"""The trade-off over lambda."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from tf_labelguard._base._svg import svg


def trade_off(result: Mapping[str, Any]) -> str:
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes, sweep = figure.subplots(), result["sweep"]
    leaks, aucs = ([point[name] for point in sweep] for name in ("attacker_auc", "task_auc"))
    if result["recipe"].get("name") != "transport":
        axes.plot(leaks, aucs, "o-", color="#0072B2", label="by lambda, on validation rows")
        for point, at in zip(sweep, zip(leaks, aucs, strict=True), strict=True):
            axes.annotate(f"{point['budget']:g}", at, (5, -12), textcoords="offset points", color="#0072B2")
    for point, marker, colour, label in (
        (result, "D", "#D55E00", "chosen, on test rows"),
        (result["rival"], "s", "#009E73", "raw columns without the most telling"),
        (result["raw"], "*", "black", "raw features"),
    ):
        if point is not None:
            axes.plot(
                point["attacker_auc"], point["task_auc"], marker, color=colour, markersize=9, label=label
            )
    axes.set(xlim=(0.49, 1.01), xlabel="Best fresh attacker's AUC (0.5 is chance)", ylabel="Task AUC")
    axes.legend(frameon=False, loc="lower right")
    return svg(figure)
