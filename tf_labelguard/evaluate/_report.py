"""The comparison as one HTML page that needs no other file."""

import base64

import jinja2

from tf_labelguard.attacks import ATTACKS
from tf_labelguard.evaluate import _plots
from tf_labelguard.evaluate._results import Comparison


def _data_uri(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def render(comparison: Comparison) -> str:
    loader = jinja2.PackageLoader("tf_labelguard.evaluate", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["data_uri"] = _data_uri
    return environment.get_template("report.html.j2").render(c=comparison, plots=_plots, attacks=ATTACKS)
