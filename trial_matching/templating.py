"""Lazy loading of the Jinja templates for the report and the worklist."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Environment, Template


@cache
def _get_environment() -> Environment:
    from immune_cds_core.html.templating import create_environment

    return create_environment("trial_matching")


def get_template(name: str) -> Template:
    return _get_environment().get_template(name)


def preload_writers() -> None:
    """Import XlsxWriter and compile the templates. This runs while the workers screen patients."""
    import xlsxwriter  # noqa: F401

    for name in ("frame.html", "parts.html", "report.html", "worklist.html"):
        get_template(name)
