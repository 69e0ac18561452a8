"""Formatting of numbers, units and dates for display."""

import re
from datetime import datetime, tzinfo
from functools import lru_cache

_UNIT_LABELS = {
    "10*3/uL": "×10³/µL",
    "10*6/uL": "×10⁶/µL",
    "kg/m2": "kg/m²",
    "m[IU]/L": "mIU/L",
    "[IU]/L": "IU/L",
    "Cel": "°C",
    "mm[Hg]": "mmHg",
    "ug/dL": "µg/dL",
    "{score}": "",
    "1": "",
}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def format_percent(probability: float) -> str:
    if probability < 0.005:
        return "<1%"
    if probability > 0.995:
        return ">99%"
    return f"{probability:.0%}"


def format_percent_range(low: float, high: float) -> str:
    return f"{format_percent(low).removesuffix('%')}–{format_percent(high)}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@lru_cache(4096)
def format_date(text: str) -> str:
    """Return a FHIR date for display at its original precision, or "" if it is invalid."""
    match = re.match(r"(\d{4})(?:-(0[1-9]|1[0-2])(?:-(\d\d))?)?", text)
    if not match:
        return ""
    year, month, day = match.groups()
    return " ".join(filter(None, [day and str(int(day)), month and _MONTHS[int(month) - 1], year]))


def format_local_date(time: datetime, zone: tzinfo) -> str:
    return format_date(time.astimezone(zone).date().isoformat())


def format_unit(ucum: str | None) -> str:
    return _UNIT_LABELS.get(ucum or "", ucum or "")


def append_date(text: str, date: str | None) -> str:
    """Return `text` followed by the FHIR `date` in parentheses, if there is a valid one."""
    display_date = format_date(date[:10]) if date else ""
    return f"{text} ({display_date})" if display_date else text
