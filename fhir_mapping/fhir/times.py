"""Parsing of FHIR dates to timezone-aware datetimes."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from operator import attrgetter

# These sort before and after every real record.
MIN_DATETIME = datetime(1800, 1, 1, tzinfo=UTC)
MAX_DATETIME = datetime(3001, 1, 1, tzinfo=UTC)

_get_tzinfo = attrgetter("tzinfo")


def parse_start_time(text: str, zone: tzinfo) -> datetime | None:
    """Return the first instant of a full or partial FHIR date, or None if `text` is not a date.

    `zone` applies if `text` has no UTC offset.
    """
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text if len(text) > 7 else text + "-01-01"[len(text) - 4 :])
    except ValueError:
        return None
    # Systems write year 1 or 9999 for "no date", and arithmetic on those overflows.
    if not 1800 < time.year < 3000:
        return None
    return time if time.tzinfo else time.replace(tzinfo=zone)


def parse_start_times(texts: Sequence[str], zone: tzinfo) -> list[datetime | None]:
    """Return `parse_start_time` of each of `texts`.

    A fast path applies if all are complete timestamps with a UTC offset.
    """
    with suppress(ValueError):
        times = list(map(datetime.fromisoformat, texts))
        if all(map(_get_tzinfo, times)) and min(texts) >= "1801" and max(texts) < "2999":
            return list(times)
    return [parse_start_time(text, zone) for text in texts]


def parse_end_time(text: str, zone: tzinfo) -> datetime | None:
    """Return the last second of a full or partial FHIR date, or None if `text` is not a date.

    A period that ends on a date includes that whole day. A timestamp is returned unchanged.
    """
    start = parse_start_time(text, zone)
    if start is None or len(text) > 10:
        return start
    if len(text) == 4:
        next_start = start.replace(year=start.year + 1)
    elif len(text) == 7:
        next_start = (start + timedelta(days=31)).replace(day=1)
    else:
        next_start = start + timedelta(days=1)
    return next_start - timedelta(seconds=1)


def compute_age_years(birth_time: datetime, time: datetime) -> float:
    """Return the fractional age in years at `time`, which is a whole number on each birthday."""
    birth_date = birth_time.date()
    current_date = time.date()
    years = current_date.year - birth_date.year
    if (current_date.month, current_date.day) < (birth_date.month, birth_date.day):
        years -= 1
    # Counting from the first of the month lets 29 February fall on 1 March.
    last_birthday, next_birthday = (
        birth_date.replace(year=birth_date.year + age, day=1) + timedelta(days=birth_date.day - 1)
        for age in (years, years + 1)
    )
    return years + (current_date - last_birthday) / (next_birthday - last_birthday)
