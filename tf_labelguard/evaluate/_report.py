"""The comparison as an HTML page."""

from tf_labelguard._base._html import page
from tf_labelguard.evaluate import _plots, _tables
from tf_labelguard.evaluate._findings import Findings


def render(findings: Findings) -> str:
    return page("evaluate/report.html.j2", found=findings, plots=_plots, tables=_tables)
