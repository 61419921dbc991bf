"""The comparison as an HTML page."""

from tf_labelguard._html import page
from tf_labelguard.attacks import ATTACKS
from tf_labelguard.evaluate import _plots
from tf_labelguard.evaluate._results import Comparison


def render(comparison: Comparison) -> str:
    return page("evaluate/report.html.j2", c=comparison, plots=_plots, attacks=ATTACKS)
