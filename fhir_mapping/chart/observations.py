"""Conversion of Observations to numeric values in their concepts' units, and to coded results."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from fhir_mapping.chart.corrections import find_replacements
from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.quantities import (
    NUMBER_PATTERN,
    UnusableValueError,
    align_with_si_limits,
    get_conversion,
    parse_number,
)
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.ranges import (
    Demographics,
    InterpretationFlag,
    find_limits,
    get_flag,
    parse_flag,
    parse_ranges,
)
from fhir_mapping.chart.records import CodedResult, LimitSource
from fhir_mapping.fhir.decoding import decode_concept, decode_field
from fhir_mapping.fhir.resources import (
    EMPTY_CONCEPT,
    CodeableConcept,
    Component,
    Extension,
    Observation,
    Quantity,
    Reference,
)
from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_start_time
from fhir_mapping.terminology.concepts import OBSERVATIONS, ONCOLOGY, ObservationConcept
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.polarity import parse_polarity
from immune_cds_core.values import Gap, GapCause, PrefetchKey

# An observation, and the element that holds the value: the observation itself or one of its components.
type ObservationResult = tuple[Observation, Observation | Component]

RELATED_CONDITION_EXTENSION = "mcode-related-condition"

_COMPARATORS = {"": None, "=": None, "<": "<", "<=": "<=", ">": ">", ">=": ">=", "≤": "<=", "≥": ">="}
_COMPARATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "less than": "<", "greater than": ">"}
_NUMERIC_TEXT = re.compile(
    rf"\s*([<>=≤≥]*|[lg][te]|(?:less|greater) than)\s*({NUMBER_PATTERN})\s*(.*)", re.I | re.S
)
# A score after its name, or before its description. The description holds no number but a percentage.
_GRADE = re.compile(
    r"(?:(?:(?:ecog|kps|karnofsky|grade|score|performance|status|scale|index|ps|of|is)[ :]*){1,8}(\d{1,3})\b"
    r"|(\d+)\s*[-:=]\s)(?:\D|\d+ ?(?:%|percent))*+",
    re.I,
)
_GRADE_RANGE = re.compile(r"[a-z :]*(\d{1,3}) ?(?:-|–|to|or) ?(\d{1,3})\s*", re.I)
_PERFORMANCE_STATUS_CONCEPTS = frozenset({OBSERVATIONS["ecog"], OBSERVATIONS["karnofsky"]})
_TRAILING_FLAG = re.compile(
    r"(?:^|(?<!/)\s+|(?=[(\[]))[(\[]?(hh?|ll?|high|low|critical|abnormal)[)\]*!]*\s*$", re.I
)
_NO_RESULT_CODES = {
    "not-performed",
    "not-applicable",
    "not-asked",
    "asked-declined",
    "asked-unknown",
    "temp-unknown",
}
NOT_DONE_PATTERN = re.compile(r"not (done|performed)|cancel|pending|^t?np$", re.I)


class NumericValue(NamedTuple):
    """A number and its normal range, in its concept's unit."""

    value: float
    comparator: str | None
    low: float | None
    high: float | None
    limit_source: LimitSource


def parse_value(
    name: str,
    concept: ObservationConcept,
    time: datetime | None,
    observation: Observation,
    result: Observation | Component,
    patient: Demographics,
) -> NumericValue | Gap | None:
    """Return the numeric value of `result` in the unit of `concept`, with its limits of normal.

    Return a gap if the value is unusable, and None if no value is expected.
    """
    if (quantity := extract_quantity(result, concept)) is None:
        if is_value_missing(name, observation, result):
            return _build_missing_value_gap(name, observation, time)
        return None
    try:
        if time is None:
            cause = GapCause.UNREADABLE if get_observation_date(observation) else GapCause.UNDATED
            raise UnusableValueError("no date", cause)
        is_quantity_field = quantity is result.value_quantity
        value, comparator, scale, flag = _convert_quantity(quantity, concept, is_quantity_field)
    except UnusableValueError as error:
        raw_value = quantity.value if isinstance(quantity.value, str) else f"{quantity.value:,.10g}"
        raw_value = quantity.comparator[:2] + raw_value[:40]
        unit = (quantity.unit or quantity.code)[:40]
        return build_gap(
            concept.prefetch_key, error.cause, error.detail, name, time, observation.key, raw_value, unit
        )
    ranges = parse_ranges(concept, b"" + result.reference_range, scale, patient)
    flag = parse_flag(b"" + result.interpretation) or flag
    return NumericValue(value, comparator, *find_limits(concept, value, comparator, ranges, flag))


def build_coded_results(
    concept: str,
    results: Sequence[ObservationResult],
    zone: tzinfo,
    condition_keys: Mapping[str, str],
    cutoff_time: datetime = MAX_DATETIME,
) -> QueryResult[CodedResult]:
    """Convert `results` to coded results, omitting those that were corrected by `cutoff_time`.

    `condition_keys` maps the full URL of a Condition to its `Type/id`.
    """
    coded_results = []
    gaps = []
    is_lab_test = _get_prefetch_key(concept) == "labs"
    # Only laboratory results replace each other. A stage or a variant may have several records at one time.
    replacements = find_replacements([observation for observation, _ in results], zone) if is_lab_test else {}
    for observation, result in results:
        if id(observation) in replacements and replacements[id(observation)] <= cutoff_time:
            continue
        date = get_observation_date(observation)
        time = parse_start_time(date, zone)
        value_concept = result.value_codeable_concept
        text = _get_result_text(concept, result, is_lab_test)
        known_time = get_known_time(observation, time or MIN_DATETIME, zone)
        related_conditions = frozenset(
            condition_keys.get(reference.reference, reference.target)
            for reference in get_focus_references(observation)
            if reference.reference
        )
        codes = frozenset(value_concept.codes)
        coded_results.append(
            CodedResult(
                time, codes, text, known_time, date[:10], observation.key, value_concept, related_conditions
            )
        )
        if not (text or codes) and is_value_missing(concept, observation, result):
            gaps.append(_build_missing_value_gap(concept, observation, time))
    coded_results.sort(key=lambda record: (record.time or MIN_DATETIME, record.text, record.source))
    return QueryResult(coded_results, tuple(gaps))


def _get_result_text(concept: str, result: Observation | Component, is_lab_test: bool) -> str:
    """Return the value of `result` as lower-case text.

    A laboratory test's flag is appended, so that a contradiction between the two can be detected.
    """
    scalar_value = result.value_boolean if result.value_integer is None else result.value_integer
    text = get_value_text(result.value_codeable_concept) or normalize_text(result.value_string).lower()
    text = text or ("" if scalar_value is None else str(scalar_value).lower())
    if concept in OBSERVATIONS and OBSERVATIONS[concept].is_viral_load:
        text = _describe_viral_load(result.value_quantity or Quantity(text)) or text
    flag = parse_flag(b"" + result.interpretation) if is_lab_test else None
    if flag in (InterpretationFlag.POSITIVE, InterpretationFlag.NEGATIVE) or (
        flag in (InterpretationFlag.ABNORMAL, InterpretationFlag.HIGH) and parse_polarity(text) is False
    ):
        return " ; ".join(filter(None, [text, flag.name.lower()]))
    return text


def _describe_viral_load(quantity: Quantity) -> str:
    """Return "detected" or "not detected" for a number, and "" for any other result."""
    match = _NUMERIC_TEXT.fullmatch(f"{quantity.comparator}{quantity.value}"[:100])
    if not match or not re.fullmatch(r"(e\+?\d ?|log\w* ?)?(\W?(iu|copies|cp)\W*ml)?", match[3]):
        return ""
    is_below_detection_limit = (_COMPARATORS.get(match[1]) or "").startswith("<") or not match[2].strip("0.,")
    return "not detected" if is_below_detection_limit else "detected"


def is_value_missing(name: str, observation: Observation, result: Observation | Component) -> bool:
    """Return whether a result with no readable value should have had one.

    The value may be masked or in an unsupported form. A test that is pending or was not done has no value,
    and neither does the header of a panel.
    """
    absent_reason = decode_concept(result.data_absent_reason) or EMPTY_CONCEPT
    if absent_reason.codes & _NO_RESULT_CODES or NOT_DONE_PATTERN.search(absent_reason.normalized_text[:100]):
        return False
    if "unknown" in absent_reason.codes and _get_prefetch_key(name) == "vitals":
        return False  # how a flowsheet sends an empty cell
    if result.value_quantity or result.value_range or "masked" in absent_reason.codes:
        return True
    is_panel = result is observation and (observation.component or observation.has_member)
    return not is_panel and observation.status in ("final", "amended", "corrected")


def _get_prefetch_key(name: str) -> PrefetchKey:
    """Return the prefetch key of the concept `name`, or "labs" for a test that only a trial names."""
    return OBSERVATIONS[name].prefetch_key if name in OBSERVATIONS else "labs"


def _build_missing_value_gap(name: str, observation: Observation, time: datetime | None) -> Gap:
    detail = "no value that we can read"
    return build_gap(_get_prefetch_key(name), GapCause.INVALID_VALUE, detail, name, time, observation.key)


def get_value_text(value_concept: CodeableConcept) -> str:
    """Return the text of a coded value, or the display names of its codes if it has no text."""
    answer_texts = (
        ONCOLOGY.answers[coding.code] for coding in value_concept.coding if coding.code in ONCOLOGY.answers
    )
    return (
        value_concept.normalized_text
        or " ; ".join(answer_texts)
        or add_displays(value_concept).normalized_text
    )


def find_extensions(observation: Observation, name: str) -> list[Extension]:
    """Return the extensions of `observation` whose URL ends with `name`."""
    all_extensions = decode_field(observation.extension, tuple[Extension, ...]) or ()
    return [extension for extension in all_extensions if extension.url.endswith(name)]


def get_focus_references(observation: Observation) -> list[Reference]:
    """Return references to the conditions that a stage or histology `observation` describes."""
    related_references = (
        extension.value_reference for extension in find_extensions(observation, RELATED_CONDITION_EXTENSION)
    )
    return [*(decode_field(observation.focus, tuple[Reference, ...]) or ()), *related_references]


def has_value(observation: Observation) -> bool:
    scalar_values = observation.value_quantity, observation.value_integer, observation.value_boolean
    text_value = observation.value_string or observation.value_codeable_concept != EMPTY_CONCEPT
    return bool(text_value) or scalar_values != (None, None, None)


def get_observation_date(observation: Observation) -> str:
    return (
        observation.effective_date_time
        or observation.effective_instant
        or observation.effective_period.start
        or observation.issued
        or observation.effective_period.end
    )


def get_known_time(observation: Observation, time: datetime, zone: tzinfo) -> datetime:
    """Return when `observation` became known: the later of `time` and its issue time."""
    issued = parse_start_time(observation.issued, zone)
    if issued is None or issued <= time:
        return time
    # `issued` often carries fractions of a second that the time of the draw does not.
    return max(time, issued.replace(microsecond=0)) if issued.microsecond else issued


def extract_quantity(result: Observation | Component, concept: ObservationConcept) -> Quantity | None:
    """Return the value of `result` as a quantity, from whichever value field holds it.

    For a performance status, a range such as "1-2" gives the worse grade.
    """
    if result.value_quantity and result.value_quantity.value != "":
        return result.value_quantity
    if result.value_integer is not None:
        return Quantity(float(result.value_integer))
    value_concept = result.value_codeable_concept
    for coding in value_concept.coding:
        if coding.code in concept.answers:
            return Quantity(concept.answers[coding.code])
    text = (
        result.value_string
        or value_concept.text
        or next((coding.display or coding.code for coding in value_concept.coding), "")
    )
    if concept in _PERFORMANCE_STATUS_CONCEPTS and (range_match := _GRADE_RANGE.fullmatch(text[:100])):
        grades = map(float, range_match.groups())
        return Quantity(min(grades) if concept.worse == "low" else max(grades))
    if concept.unit == "{score}" and (grade_match := _GRADE.fullmatch(text[:400])):
        return Quantity(float(grade_match[1] or grade_match[2]))
    return Quantity(text) if text else None


def _convert_quantity(
    quantity: Quantity, concept: ObservationConcept, is_quantity_field: bool
) -> tuple[float, str | None, float, InterpretationFlag | None]:
    """Return the value in the concept's unit, its comparator, the unit's factor, and any flag after it."""
    value = quantity.value
    comparator = quantity.comparator
    unit = quantity.unit
    flag = None
    if isinstance(value, str):
        match = _NUMERIC_TEXT.fullmatch(normalize_text(value[:100]))
        if not match:
            cause = GapCause.UNREADABLE if is_quantity_field else GapCause.INVALID_VALUE
            raise UnusableValueError("not a number", cause)
        value = parse_number(match[2])
        comparator = match[1].lower() or comparator
        unit = _TRAILING_FLAG.sub("", match[3]).strip() or unit
        if flag_match := _TRAILING_FLAG.search(match[3]):
            flag = get_flag(flag_match[1])
    if comparator not in _COMPARATORS:
        raise UnusableValueError("unknown comparator")
    scale, offset = get_conversion(concept, quantity.code, unit)
    value = align_with_si_limits(concept, round((value - offset) * scale, 9), scale)
    lowest, highest = concept.plausible
    if not lowest <= value <= highest:
        raise UnusableValueError("impossible value")
    return value, _COMPARATORS[comparator], scale, flag
