"""Parsers for the text of table cells.

A parser raises `ValueError` with a message that completes a sentence whose subject is the column name.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo

from dateutil import parser

from fhir_mapping.tables.fields import Field, normalize_name

_BLANK_TOKENS = {"", "na", "nan", "null", "nil"}
_MISSING_TOKENS = _BLANK_TOKENS | {"nd", "unknown", "unk", "missing", "notdone", "notavailable"}
_FLAGS = dict.fromkeys(("yes", "y", "true", "t", "positive", "present", "ja", "oui", "si", "wahr"), 1.0)
_FLAGS |= dict.fromkeys(("no", "n", "false", "f", "negative", "absent", "nein", "non", "falsch"), 0.0)
_VITAL_STATUS = dict.fromkeys(("dead", "died", "death", "deceased", "expired"), 1.0)
_VITAL_STATUS |= dict.fromkeys(("alive", "living", "survived", "censored"), 0.0)
_STAGES = {"i": 1.0, "ii": 2.0, "iii": 3.0, "iv": 4.0}
_SEXES = {"f": "female", "woman": "female", "w": "female", "m": "male", "man": "male"}
_COMPARATORS = {"": None, "=": None, "<": "<", ">": ">"}
_COMPARATORS |= dict.fromkeys(("<=", "=<", "≤"), "<=") | dict.fromkeys((">=", "=>", "≥"), ">=")

_PLAIN_NUMBER_PATTERN = re.compile(r"-?\d{1,15}(\.\d{1,22})?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 and 1.234
_SEPARATOR_PAIRS = ((".", ","), (",", "."))  # the decimal mark, then the thousands separator
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}(\{thousands}\d{{2,3}})*\{thousands}\d{{3}})(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, thousands in _SEPARATOR_PAIRS
}
_STAGE_PATTERN = re.compile(r"(?:stage)?(iv|i{1,3})[abc]?\d?")
_LEGEND_PATTERN = re.compile(r"\b(\d) *[=:-] *([a-z]+)|\b([a-z]+) *[=:] *(\d)\b(?! *[=:-])")
_DAY_AND_MONTH_PATTERN = re.compile(r"(\d{1,2})[ ./-]+(\d{1,2})[ ./-]+\d{4}")
# Such as 1/31/24, which is how Excel saves a date in the US.
_US_SHORT_DATE_PATTERN = re.compile(r"(0?[1-9]|1[0-2])/(\d{1,2})/\d{2}(?!\d)")
_SHORT_YEAR_PATTERN = re.compile(r"(\d{1,2}[ ./-]+\d{1,2}[ ./-]+\d{1,2}|\d{6})(?!\d)")


def is_missing(text: str) -> bool:
    return not text[-1:].isdigit() and normalize_name(text) in _MISSING_TOKENS and text not in ("+", "%")


def is_explicitly_unknown(text: str) -> bool:
    """Return whether `text` states that the value is unknown.

    Unlike a blank cell, this cannot mean that there was nothing to record.
    """
    return is_missing(text) and (normalize_name(text) not in _BLANK_TOKENS or "?" in text)


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the decimal mark that `cells` use, or None if it is ambiguous or inconsistent."""
    marks = []
    for mark, thousands in _SEPARATOR_PAIRS:
        # No other cell can identify the mark, and parsing is slow.
        candidates = (
            cell for cell in cells if mark in cell or cell.count(thousands) > 1 or not cell.isascii()
        )
        number_texts = (_normalize_number_text(cell) for cell in candidates if "e" not in cell.lower())
        if any(_get_valid_decimal_marks(text) == [mark] for text in number_texts):
            marks.append(mark)
    return marks[0] if len(marks) == 1 else None


def parse_number(text: str, field: Field, mark: str | None) -> float:
    """Return the value, or the limit of a censored one such as `<5`."""
    if mark == "." and _PLAIN_NUMBER_PATTERN.fullmatch(text):
        return float(text)
    if field.name == "stage" and (stage := _STAGE_PATTERN.fullmatch(normalize_name(text))):
        return _STAGES[stage[1]]
    if not field.unit and normalize_name(text) in _FLAGS:
        if field.name == "stage":
            raise ValueError("is yes or no. Give the stage as I to IV")
        return _FLAGS[normalize_name(text)]
    number_text = _normalize_number_text(text)
    if not (marks := _get_valid_decimal_marks(number_text)):
        raise ValueError("is not a number")
    if mark is None and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(number_text):
        raise ValueError("could have a decimal mark or a thousands separator. Save numbers ungrouped")
    decimal_separator = mark if mark in marks else marks[0]
    value = float(number_text.replace("," if decimal_separator == "." else ".", "").replace(",", "."))
    if not abs(value) < 1e30:
        raise ValueError("is too large a number")
    return value


def parse_comparator(text: str) -> str | None:
    """Return the FHIR comparator of a censored value such as `<5`, or None for an exact one."""
    symbols = "".join(re.findall("^[<>≤≥=]+", unicodedata.normalize("NFKC", text)))
    if symbols not in _COMPARATORS:
        raise ValueError("has a comparator other than <, <=, > or >=")
    return _COMPARATORS[symbols]


def parse_flag(text: str, field: Field, header: str) -> float:
    """Return 1.0 for yes and 0.0 for no.

    `header` may define its codes, as in "Death (0 = dead)", and is rejected unless 1 means yes. A "Vital
    status" header must define them.
    """
    is_death_field = bool({"death", "died"} & set(field.spellings))
    if is_death_field and normalize_name(text) in _VITAL_STATUS:
        return _VITAL_STATUS[normalize_name(text)]
    values_by_token = _FLAGS | _VITAL_STATUS if is_death_field else _FLAGS
    pairs = [
        pair
        for legend_match in _LEGEND_PATTERN.findall(header.lower())
        for pair in (legend_match[:2], legend_match[:1:-1])
    ]
    legend = {float(code): values_by_token[token] for code, token in pairs if token in values_by_token}
    if any(code != meaning for code, meaning in legend.items()):
        raise ValueError("has other codes than 1 for yes and 0 for no. Recode it, and its header")
    if normalize_name(header).startswith("vitalstatus") and not legend:
        raise ValueError("could mean dead or alive. Write those words, or name the column died")
    if normalize_name(text) in _FLAGS:
        return _FLAGS[normalize_name(text)]
    if digit := re.fullmatch(r"([01])([.,]0*)?(e\+?0+)?", text.lower()):
        return float(digit[1])
    raise ValueError("is neither yes nor no (1 or 0)")


def parse_category(text: str, field: Field) -> str:
    """Return the level of `field` that `text` names.

    Any other non-numeric text is returned in lower case, for the model's population criteria to evaluate.
    """
    token = normalize_name(text)
    if field.name == "sex":
        token = _SEXES.get(token, token)
    level = next((level for level in field.levels if normalize_name(level) == token), None)
    if level is None and token.isdigit():
        raise ValueError(f"is a code, where a word such as {field.levels[0]} is needed")
    return level or text.casefold()


def detect_day_first(cells: Iterable[str]) -> bool | None:
    """Return whether the dates in `cells` have the day before the month, or None if ambiguous."""
    date_matches = (
        _DAY_AND_MONTH_PATTERN.match(cell) or _US_SHORT_DATE_PATTERN.match(cell) for cell in cells
    )
    pairs = [(int(date_match[1]), int(date_match[2])) for date_match in date_matches if date_match]
    is_first_over_12 = any(first > 12 for first, _ in pairs)
    is_second_over_12 = any(second > 12 for _, second in pairs)
    return is_first_over_12 if is_first_over_12 != is_second_over_12 else None


def parse_datetime(text: str, day_first: bool | None, zone: tzinfo) -> datetime:
    """Return the UTC time in `text`. `zone` applies if the text has no time zone."""
    if re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):
        excel_epoch = datetime(1899, 12, 30, tzinfo=zone)
        return (excel_epoch + timedelta(float(text.replace(",", ".")))).astimezone(UTC)
    if _SHORT_YEAR_PATTERN.match(text) and not (day_first is False and _US_SHORT_DATE_PATTERN.match(text)):
        raise ValueError("is ambiguous, since its year could come first or last. Write dates as 2024-01-31")
    day_month_match = _DAY_AND_MONTH_PATTERN.match(text)
    if day_month_match and day_first is None and int(day_month_match[1]) != int(day_month_match[2]):
        raise ValueError("could have the day or the month first. Write dates as 2024-01-31")
    try:
        first_parse, second_parse = (
            parser.parse(
                text[:60],
                default=datetime(default_part + 2000, default_part, default_part, tzinfo=zone),
                dayfirst=bool(day_month_match and day_first),
            )
            for default_part in (1, 2)
        )
    except ValueError, OverflowError:
        raise ValueError("is not a date") from None
    if first_parse != second_parse:
        raise ValueError("is not a whole date")
    return first_parse.astimezone(UTC)


def _normalize_number_text(text: str) -> str:
    """Return `text` without its comparator, percent sign, quotes and digit-grouping spaces."""
    normalized_text = unicodedata.normalize("NFKC", text).lower().replace("−", "-")
    return re.sub(r"^[<>≤≥=]+|%$|(?<=\d)[ '’](?=\d{3})", "", normalized_text).strip(" '\"")


def _get_valid_decimal_marks(number_text: str) -> list[str]:
    """Return the decimal marks with which `number_text` is a valid number."""
    if len(number_text) > 40 or not re.match(r"[+-]?[.,]?\d", number_text):
        return []
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(number_text)]
