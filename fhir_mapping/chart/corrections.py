"""Detection of results that a later Observation of the same test and time replaces."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, tzinfo

from fhir_mapping.fhir.decoding import decode_concept
from fhir_mapping.fhir.resources import EMPTY_CONCEPT, Observation
from fhir_mapping.fhir.times import MIN_DATETIME, parse_start_time

_FINALITY_BY_STATUS = {"preliminary": 0, "amended": 2, "corrected": 2}  # any other status is 1


def find_replacements(observations: Sequence[Observation], zone: tzinfo) -> dict[int, datetime]:
    """Return when each replaced result was replaced, by its `id()`. All must be of one concept.

    A correction replaces what was issued before it, and a final result replaces a preliminary one.
    """
    if _FINALITY_BY_STATUS.keys().isdisjoint(observation.status for observation in observations):
        return {}
    groups: dict[tuple[datetime, frozenset[str]], list[Observation]] = defaultdict(list)
    for observation in observations:
        date = (
            observation.effective_date_time
            or observation.effective_instant
            or observation.effective_period.start
        )
        if time := parse_start_time(date, zone):
            groups[time, _get_test_codes(observation)].append(observation)
    replacements = {}
    for (time, _), group in groups.items():
        issued_times = {id(member): parse_start_time(member.issued, zone) for member in group}
        # Only the last of each finality is compared, which keeps a large group linear.
        sorted_group = sorted(group, key=lambda member: issued_times[id(member)] or MIN_DATETIME)
        latest_by_finality = {_FINALITY_BY_STATUS.get(member.status, 1): member for member in sorted_group}
        for original in group:
            times = [
                issued_times[id(other)] or time
                for other in latest_by_finality.values()
                if _is_replacement(other, original, issued_times[id(other)], issued_times[id(original)])
            ]
            if times:
                replacements[id(original)] = min(times).replace(microsecond=0)
    return replacements


def _get_test_codes(observation: Observation) -> frozenset[str]:
    """Return the LOINC codes of `observation`, or all of its codes if it has no LOINC code.

    Two tests of one concept, such as an antigen test and a PCR, do not correct each other.
    """
    code = decode_concept(observation.code) or EMPTY_CONCEPT
    return frozenset([coding.code for coding in code.coding if "loinc" in coding.system] or code.codes)


def _is_replacement(
    new: Observation, old: Observation, new_time: datetime | None, old_time: datetime | None
) -> bool:
    """Return whether `new`, issued at `new_time`, replaces `old`, issued at `old_time`."""
    new_finality = _FINALITY_BY_STATUS.get(new.status, 1)
    old_finality = _FINALITY_BY_STATUS.get(old.status, 1)
    if new_time and old_time and new_time != old_time:
        return new_time > old_time and (new_finality == 2 or new_finality > old_finality)
    return new_finality > old_finality
