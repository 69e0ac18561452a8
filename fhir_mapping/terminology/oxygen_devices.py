"""The parser for the name of an oxygen device."""

import re
from typing import NamedTuple

import msgspec

from fhir_mapping.datafiles import load_toml
from immune_cds_core.caching import cache_with_size_limit

MAX_LOW_FLOW_L_PER_MIN = 6
MAX_TEXT_LENGTH = 200


class OxygenDevice(NamedTuple):
    grade: int | None  # None if no device in use is recognised
    name: str | None = None
    is_fully_parsed: bool = False  # if not, `grade` is only what the known words show


class _DeviceRow(msgspec.Struct, forbid_unknown_fields=True):
    grade: int
    pattern: str
    name: str | None = None
    may_be_habitual: bool = False


class _DeviceTable(msgspec.Struct, forbid_unknown_fields=True):
    fillers: str
    habitual: str
    negations: str
    devices: list[_DeviceRow]


_TABLE = load_toml("oxygen_devices.toml", _DeviceTable)
_FLOW = re.compile(r"(\d{1,2}(?:\.\d)?) ?(?:l(?:/min|pm)?|lit(?:er|re)s?)\b")


@cache_with_size_limit
def parse_device(text: str) -> OxygenDevice:
    """Return the highest grade of support that the lower-case `text` names."""
    flows = [float(flow) for flow in _FLOW.findall(text[:MAX_TEXT_LENGTH])]
    remaining_text = " ".join(re.findall(r"\w+", _FLOW.sub(" ", text[:MAX_TEXT_LENGTH])))
    remaining_text, habitual_count = _remove_phrases(_TABLE.habitual, remaining_text)
    rows = []
    for row in _TABLE.devices:
        remaining_text, match_count = _remove_phrases(row.pattern, remaining_text)
        if match_count:
            rows.append(row)
    if _remove_phrases(_TABLE.negations, remaining_text)[1]:
        return OxygenDevice(None)
    has_only_fillers = set(remaining_text.split()) <= set(_TABLE.fillers.split())
    is_fully_parsed = len(text) <= MAX_TEXT_LENGTH and has_only_fillers
    is_high_flow = max(flows, default=0) > MAX_LOW_FLOW_L_PER_MIN
    # A mask that is named beside CPAP is its interface.
    may_be_habitual = rows and all(row.may_be_habitual for row in rows if row.grade == rows[0].grade)
    if habitual_count and may_be_habitual and is_fully_parsed and not is_high_flow:
        return OxygenDevice(0, None, True)
    devices = [OxygenDevice(row.grade, row.name, is_fully_parsed) for row in rows]
    devices += (
        OxygenDevice(3 if is_high_flow else 2, f"oxygen {flow:g} L/min", is_fully_parsed)
        for flow in flows
        if flow
    )
    highest_device = max(devices, key=lambda device: device.grade or 0, default=OxygenDevice(None))
    return highest_device if highest_device.grade or is_fully_parsed else OxygenDevice(None)


def _remove_phrases(pattern: str, text: str) -> tuple[str, int]:
    """Return `text` without the whole phrases that match `pattern`, and their number."""
    return re.subn(rf"\b(?:{pattern.replace('\n', '')})\b", " ", text)
