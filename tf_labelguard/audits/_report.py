"""An audit as tables of text, and as an HTML page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from tf_labelguard._base._html import page
from tf_labelguard._base._svg import svg

if TYPE_CHECKING:
    from tf_labelguard.audits._result import Finding, Rows


def _text(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def text_tables(findings: Mapping[str, Finding], further: Mapping[str, Rows]) -> dict[str, list[list[str]]]:
    """Each starts with its row of headings."""
    attacks = [
        {
            "attack": name,
            "AUC": found.auc,
            "interval": "{:.2f}-{:.2f}".format(*found.interval),
            "advantage": found.advantage,
            "TPR at 1%": found.tpr_at_1pct_fpr,
            **{metric: getattr(found, metric) for metric in ("accuracy", "precision", "recall")},
        }
        for name, found in findings.items()
    ]
    tables = {"Attacks": attacks, **further}.items()
    return {
        title: [[*rows[0]], *([*map(_text, row.values())] for row in rows)] for title, rows in tables if rows
    }


def _roc(findings: Mapping[str, Finding]) -> str:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    for index, (name, found) in enumerate(findings.items()):
        line = ("-", "--", "-.")[index % 3]
        axes.plot(*zip(*found.roc, strict=True), line, label=f"{name.replace('$', '')} ({found.auc:.2f})")
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    figure.legend(loc="outside right center", frameon=False)
    return svg(figure)


def render(audit: object, findings: Mapping[str, Finding], further: Mapping[str, Rows]) -> str:
    return page(
        "audits/report.html.j2", audit=audit, tables=text_tables(findings, further), roc=_roc(findings)
    )
