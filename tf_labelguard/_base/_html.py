"""HTML pages that need no other file, and their plots. Every value is escaped."""

import base64
import io
import re
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

# Control characters, and those that reverse the direction of the text after them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _visible(value: Any) -> Any:
    if hasattr(value, "__html__"):  # A macro's output, whose values have been through here.
        return value
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], str(value))


def svg(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "labelguard"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()


def _data_uri(image: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image.encode()).decode()


def page(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("tf_labelguard", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible
    )
    environment.filters["data_uri"] = _data_uri
    return environment.get_template(template).render(**values)
