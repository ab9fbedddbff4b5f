"""Fill the Jinja templates in templates/. An HTML page holds no script and fetches nothing.

A plain string is escaped in HTML, and its control characters are made visible everywhere. A `Markup` passes as it is.
"""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup, escape

from batchwright.reports.terminal import printable


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def text(value: object) -> Markup:
    return escape(_visible(value))


def _visible(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment
