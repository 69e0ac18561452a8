"""The Jinja environment and page layout that served pages and reports share.

    environment = create_environment("cds_service")  # also finds cds_service/templates/
    environment.get_template("model.html").render(stylesheet_url="/static/style.css", ...)

A template extends `frame.html`, fills the blocks `title` and `content` (and `head`, `header` or `footer`),
and may import `table`, `facts` and `scores` from `parts.html`. With `stylesheet_url`, the page links to that
URL, which must serve `load_stylesheet()`, and needs no inline style. Without it, the page is self-contained.
"""

import math
from functools import cache
from importlib.resources import files
from numbers import Integral, Real

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

_HEADINGS = {"n": "n", "auroc": "AUROC", "o_e": "O/E", "brier": "Brier score"}


@cache
def load_stylesheet() -> str:
    return (files("immune_cds_core.html") / "style.css").read_text(encoding="utf-8")


def create_environment(*packages: str) -> Environment:
    """Return an environment that loads the `templates` directories of `packages` and of this package."""
    jinja_environment = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "immune_cds_core.html")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    jinja_environment.globals |= {"load_stylesheet": load_stylesheet, "get_table_columns": get_table_columns}
    jinja_environment.filters |= {"cell": format_cell, "heading": format_heading}
    return jinja_environment


def get_table_columns(rows: list[dict[str, object]]) -> list[str]:
    """Return the keys of `rows` in order of appearance.

    `x_low` and `x_high` are omitted, because they are displayed with `x`.
    """
    keys = dict.fromkeys(key for row in rows for key in row)
    bound_keys = {f"{key}_{suffix}" for key in keys for suffix in ("low", "high")}
    return [key for key in keys if key not in bound_keys]


def format_heading(key: str) -> str:
    text = " ".join(_HEADINGS.get(token, token) for token in _HEADINGS.get(key, key).split("_"))
    return text if key == "n" else text[:1].upper() + text[1:]


def format_cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if isinstance(value, Real):
        return f"{float(value):z,.{3 if abs(float(value)) < 1 else 2}f}".replace("-", "−")
    return value
