"""The patient's identity and the start time in a recording's header."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta

import msgspec

from eeg_features.edf import EdfFile

PLACEHOLDER_PATTERN = re.compile(
    r"[x0\W]*|no ?name|none|n/?a|unknown|anon(ymous|ymi[sz]ed)?|de-?identified", re.I
)
PATIENT_SUBFIELDS_PATTERN = re.compile(r"(\S+) +[MFX] +(?:X|\d\d-\w{3}-\d{4}) +(\S+).*", re.I)


class RecordingIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """Header fields, each of which is None if it is blank or holds a placeholder."""

    patient_id: str | None = None
    name: str | None = None
    birth_date: date | None = None
    free_text: str | None = None  # a patient field that does not follow the EDF+ layout
    start: datetime | None = None  # of the first record, in the recorder's local time: EDF has no zone


def read_identity(file: EdfFile) -> RecordingIdentity:
    first_record = file.first_record
    start = _parse_or_none(lambda: _read_start_time(file))
    field = first_record.local_patient_identification.strip()
    match = PATIENT_SUBFIELDS_PATTERN.fullmatch(field)
    if match is None:
        return RecordingIdentity(free_text=_parse_text_field(field), start=start)
    birth_date = _parse_or_none(lambda: first_record.patient.birthdate)
    return build_identity(match[1], match[2].replace("_", " "), birth_date, start)


def build_identity(
    patient_id: str, name: str, birth_date: date | None, start: datetime | None
) -> RecordingIdentity:
    """Return an identity in which each placeholder value is replaced by None."""
    return RecordingIdentity(
        patient_id=_parse_text_field(patient_id),
        name=_parse_text_field(name),
        birth_date=None if birth_date is None or _is_january_first(birth_date) else birth_date,
        start=None if start is None or _is_placeholder_start(start) else start,
    )


def _read_start_time(file: EdfFile) -> datetime | None:
    """Return the start of the first record, or None if the header has a placeholder.

    edfio adds the first timestamp to the time of day but not to the EDF+ date, so the raw fields are parsed.
    """
    first_record = file.first_record
    if first_record.local_recording_identification.split()[:2] == ["Startdate", "X"]:
        return None
    short_date, short_time = file.start_fields
    if not (start_date := _parse_or_none(lambda: first_record.recording.startdate)):
        day, month, year = _parse_two_digit_numbers(short_date)
        start_date = date(year + (1900 if year >= 85 else 2000), month, day)
    hour, minute, second = _parse_two_digit_numbers(short_time)
    start = datetime.combine(start_date, time(hour, minute, second))
    return None if _is_placeholder_start(start) else start + timedelta(seconds=int(file.read_onset(0) or 0))


def _is_placeholder_start(start: datetime) -> bool:
    return start.date() == date(1985, 1, 1) or (_is_january_first(start) and start.time() == time())


def _parse_two_digit_numbers(field: bytes) -> list[int]:
    return [int(digits) for digits in re.findall(rb"\d\d?", field)]


def _is_january_first(day: date) -> bool:
    """Return whether `day` is 1 January, which de-identification tools write with the true year."""
    return (day.month, day.day) == (1, 1)


def decode_header_text(latin1_text: str) -> str:
    """Return a field that was read as Latin-1 in the recorder's own encoding, UTF-8 or Windows-1252."""
    content = latin1_text.encode("latin-1")
    return _parse_or_none(content.decode) or content.decode("cp1252", errors="replace")


def _parse_text_field(latin1_text: str) -> str | None:
    text = decode_header_text(latin1_text)
    return None if PLACEHOLDER_PATTERN.fullmatch(text) else text


def _parse_or_none[T](parse: Callable[[], T]) -> T | None:
    try:
        return parse()
    except ValueError, IndexError, OverflowError:
        return None
