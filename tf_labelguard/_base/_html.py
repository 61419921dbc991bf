"""HTML pages that need no other file. Every value is escaped."""

import re
from typing import Any

import jinja2

from tf_labelguard._base._svg import data_uri

# Control characters, and those that reverse the direction of the text after them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _visible(value: Any) -> Any:
    if hasattr(value, "__html__"):  # A macro's output, whose values have been through here.
        return value
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], str(value))


def page(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("tf_labelguard", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible
    )
    environment.filters["data_uri"] = data_uri
    return environment.get_template(template).render(**values)
