"""HTML pages that need no other file. Every value is escaped."""

from typing import Any

import jinja2

from tf_labelguard._svg import data_uri


def page(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("tf_labelguard", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["data_uri"] = data_uri
    return environment.get_template(template).render(**values)
