"""The comparison as one HTML page that needs no other file."""

import jinja2

from tf_labelguard._svg import data_uri
from tf_labelguard.attacks import ATTACKS
from tf_labelguard.evaluate import _plots
from tf_labelguard.evaluate._results import Comparison


def render(comparison: Comparison) -> str:
    loader = jinja2.PackageLoader("tf_labelguard.evaluate", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["data_uri"] = data_uri
    return environment.get_template("report.html.j2").render(c=comparison, plots=_plots, attacks=ATTACKS)
