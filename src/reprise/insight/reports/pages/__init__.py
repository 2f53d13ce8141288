"""The web pages. Each is one file that loads nothing, and escapes all that it is given."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reprise.insight.reports.wording import counted, listed, visible

_ENVIRONMENT = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "visible": visible,
    "counted": counted,
    "listed": listed,
    "percent": "{:.1%}".format,
    "number": "{:,}".format,
}


def render(name: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(values)
