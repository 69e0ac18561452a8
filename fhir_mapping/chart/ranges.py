"""The limits of normal for a result, from the laboratory's range or flag, or from defaults."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from fhir_mapping.chart.quantities import NUMBER_PATTERN, UnusableValueError, get_conversion, parse_number
from fhir_mapping.chart.records import LimitSource
from fhir_mapping.fhir.decoding import decode_field
from fhir_mapping.fhir.resources import CodeableConcept, Quantity, Range, ReferenceRange
from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.terminology.concepts import ObservationConcept
from immune_cds_core.caching import cache_with_size_limit

MAX_LIMIT_RATIO = 20  # relative to the default limit; a higher limit is a placeholder such as 9999
MAX_NORMAL_FLAG_RATIO = 2  # relative to the default limit; a normal flag beyond it is an interface default


class InterpretationFlag(Enum):
    HIGH = auto()
    LOW = auto()
    ABNORMAL = auto()
    NORMAL = auto()
    POSITIVE = auto()
    NEGATIVE = auto()


class NormalLimits(NamedTuple):
    low: float | None
    high: float | None
    source: LimitSource


class Demographics(NamedTuple):
    sex: str | None = None
    age: float | None = None  # in years, at the time of the result


# HL7's interpretation codes, and the words that are sent for them.
_NAMES_BY_FLAG = {
    InterpretationFlag.HIGH: ["h", "hh", "hu", ">", "high", "critical high", "above high normal"],
    InterpretationFlag.LOW: ["l", "ll", "lu", "<", "low", "critical low", "below low normal"],
    InterpretationFlag.ABNORMAL: ["a", "aa", "abnormal", "critical", "critical abnormal"],
    InterpretationFlag.NORMAL: ["n", "normal"],
    InterpretationFlag.POSITIVE: ["pos", "det", "rr", "wr", "positive", "detected", "reactive"],
    InterpretationFlag.NEGATIVE: ["neg", "nd", "nr", "negative", "not detected", "non-reactive"],
}
_FLAGS_BY_NAME = {name: flag for flag, names in _NAMES_BY_FLAG.items() for name in names}
# The symbols and words of German laboratories.
_FLAGS_BY_NAME |= dict.fromkeys(["+", "++", "↑", "erhöht"], InterpretationFlag.HIGH)
_FLAGS_BY_NAME |= dict.fromkeys(["↓", "erniedrigt"], InterpretationFlag.LOW)
_NAMES_BY_SEX = {
    "female": ["248152002", "female", "females", "f", "women", "woman", "w", "weiblich", "frauen"],
    "male": ["248153007", "male", "males", "m", "men", "man", "männlich", "männer"],
}
_SEXES_BY_NAME = {name: sex for sex, names in _NAMES_BY_SEX.items() for name in names}
_YEARS_PER_UNIT = {"": 1, "a": 1, "y": 1, "yr": 1, "year": 1, "mo": 1 / 12, "month": 1 / 12, "d": 1 / 365.25}
_YEARS_PER_UNIT |= {"day": 1 / 365.25, "wk": 7 / 365.25, "week": 7 / 365.25}
_NORMAL_TYPE = re.compile(r"\b(normal|reference)\b")
_NO_RANGE = re.compile(
    r"|-+|n/?a|none|not (estab\w*\.?|applicable|available)|see (comment|note|below)s?|neg\w*"
)
_LABEL = re.compile(r"(?:(?:normal|ref(?:erence|\.)?|adults?|range|interval|value)[: ]+)+")
_SEX_LABEL = re.compile(rf"[;,]? *\b({'|'.join(filter(str.isalpha, _SEXES_BY_NAME))})\b[: ]+(?=[\d<>≤≥])")
_INTERVAL = re.compile(
    rf"({NUMBER_PATTERN}) ?([^\d ]*?) ?(?:-|–|—|to|bis|\.\.+) ?<?=? ?({NUMBER_PATTERN}) ?(.*)"
)
_UPPER_LIMIT = re.compile(
    rf"(?:<(?: or |/)?=?|≤|=<|up to|below|under|less than(?: or equal to)?|bis) ?({NUMBER_PATTERN}) ?(.*)"
)
_LOWER_LIMIT = re.compile(
    rf"(?:>(?: or |/)?=?|≥|=>|above|over|greater than(?: or equal to)?|ab) ?({NUMBER_PATTERN}) ?(.*)"
)

type _Bounds = tuple[float | None, float | None]


@cache_with_size_limit
def parse_flag(interpretation: bytes) -> InterpretationFlag | None:
    """Return the flag in the JSON of an `interpretation`. An abnormal flag outranks a normal one."""
    concepts = decode_field(interpretation, tuple[CodeableConcept, ...]) or ()
    flags = {
        get_flag(name)
        for concept in concepts
        for name in (*concept.codes, *concept.normalized_text.split(" ; "))
    }
    return next((flag for flag in InterpretationFlag if flag in flags), None)


def get_flag(name: str) -> InterpretationFlag | None:
    return _FLAGS_BY_NAME.get(name.strip().lower())


def find_limits(
    concept: ObservationConcept,
    value: float,
    comparator: str | None,
    ranges: tuple[_Bounds, ...] | None,
    flag: InterpretationFlag | None,
) -> NormalLimits:
    """Return the limits for `value`, given the result of `parse_ranges` and the laboratory's flag."""
    limits = _choose_range(concept, value, ranges)
    starts_at_zero = bool(concept.normal and concept.normal[0] == 0)
    if comparator in ("<", "<=") and starts_at_zero:
        # The assay detected nothing, whatever its detection limit is.
        return limits._replace(high=max(limits.high or 0, value))
    if flag in (InterpretationFlag.ABNORMAL, InterpretationFlag.POSITIVE) and starts_at_zero:
        flag = InterpretationFlag.HIGH
    return _apply_flag(limits, value, flag)


def _choose_range(
    concept: ObservationConcept, value: float, ranges: tuple[_Bounds, ...] | None
) -> NormalLimits:
    """Return the narrowest limits in `ranges`, marked unreadable if they disagree about `value`."""
    default_low, default_high = concept.normal or (None, None)
    if not ranges:
        return NormalLimits(default_low, default_high, "unreadable" if ranges is None else "usual")
    lows = [low for low, _ in ranges if low is not None]
    highs = [high for _, high in ranges if high]
    has_conflict = len({value < low for low in lows}) > 1 or len({value > high for high in highs}) > 1
    source: LimitSource = "unreadable" if has_conflict else "laboratory"
    return NormalLimits(max(lows, default=default_low), min(highs, default=default_high), source)


def _apply_flag(limits: NormalLimits, value: float, flag: InterpretationFlag | None) -> NormalLimits:
    """Return `limits`, adjusted to agree with the laboratory's `flag` for `value`.

    If `value` is flagged high or low but is within `limits`, that limit moves to just inside `value`.
    """
    low, high, source = limits
    is_high = high is not None and value > high
    is_low = low is not None and value < low
    if flag is InterpretationFlag.HIGH and not is_high and value > 0:
        return NormalLimits(low, value * (1 - 1e-6), "flag")
    if flag is InterpretationFlag.LOW and not is_low:
        return NormalLimits(value * (1 + 1e-6), high, "flag")
    if source == "laboratory":
        return limits
    if flag is InterpretationFlag.ABNORMAL and not (is_high or is_low):
        return limits._replace(source="unreadable")
    if (
        flag is InterpretationFlag.NORMAL
        and (low or 0) / MAX_NORMAL_FLAG_RATIO <= value <= (high or 0) * MAX_NORMAL_FLAG_RATIO
    ):
        return NormalLimits(min(low or 0, value), max(high or 0, value), "usual")
    return limits


@cache_with_size_limit
def parse_ranges(
    concept: ObservationConcept, document: bytes, scale: float, patient: Demographics
) -> tuple[_Bounds, ...] | None:
    """Return the bounds of each range in `document` that may be this patient's, or None if unreadable.

    A range for the patient's sex or age outranks a general one, which outranks one that only may apply.
    """
    ranges = decode_field(document, tuple[ReferenceRange, ...])
    if ranges is None:
        return () if document == b"null" else None
    ranges_by_rank: dict[int, list[ReferenceRange]] = {}
    try:
        normal_ranges = (item for item in ranges if _is_normal_type(item.type))
        candidates = (part for item in normal_ranges for part in _split_by_sex(item, concept, scale))
        for candidate in candidates:
            matches = [_matches_population(group, patient) for group in candidate.applies_to]
            if candidate.age != Range():
                matches.append(_matches_age(candidate.age, patient.age))
            if False not in matches:
                ranges_by_rank.setdefault(-1 if None in matches else len(matches), []).append(candidate)
        best_ranges = ranges_by_rank.get(max(ranges_by_rank, default=0), ())
        bounds = (_parse_bounds(candidate, concept, scale) for candidate in best_ranges)
        return tuple(pair for pair in bounds if any(pair))
    except UnusableValueError, ValueError:
        return None


def _is_normal_type(range_type: CodeableConcept) -> bool:
    text = " ".join([range_type.normalized_text, *range_type.codes]).strip().lower()
    return not text or _NORMAL_TYPE.search(text) is not None


def _split_by_sex(
    reference_range: ReferenceRange, concept: ObservationConcept, scale: float
) -> Iterator[ReferenceRange]:
    """Yield a range for each sex in a text such as "M: <22; F: <14", or else the range itself."""
    text = " ".join(normalize_text(reference_range.text[:200]).lower().split()).strip("[]()")
    prefix, *parts = _SEX_LABEL.split(text)
    if (
        not parts
        or _LABEL.sub("", prefix + " ").strip()
        or reference_range.low.value != ""
        or reference_range.high.value != ""
    ):
        yield ReferenceRange(
            reference_range.low,
            reference_range.high,
            applies_to=reference_range.applies_to,
            age=reference_range.age,
            text=text,
        )
        return
    for sex, bounds in zip(parts[::2], parts[1::2], strict=True):
        sex_range = ReferenceRange(
            applies_to=(CodeableConcept(text=sex),), age=reference_range.age, text=bounds
        )
        _parse_bounds(sex_range, concept, scale)  # raises if this text also contains the other sex's range
        yield sex_range


def _matches_population(population: CodeableConcept, patient: Demographics) -> bool | None:
    """Return whether `population` includes the patient's sex, or None if either is unknown."""
    names = (*population.codes, *population.normalized_text.removesuffix(" (finding)").split(" ; "))
    sexes = {_SEXES_BY_NAME[name.lower()] for name in names if name.lower() in _SEXES_BY_NAME}
    return patient.sex in sexes if sexes and patient.sex else None


def _matches_age(bounds: Range, age: float | None) -> bool | None:
    """Return whether `age` is within `bounds`, or None if that cannot be determined.

    The upper bound includes its whole unit, so a range up to 17 years ends on the 18th birthday.
    """
    is_match = True
    for bound in (bounds.low, bounds.high):
        years_per_unit = _YEARS_PER_UNIT.get((bound.code or bound.unit).lower().removesuffix("s"))
        if bound.value == "":
            continue
        if age is None or years_per_unit is None or isinstance(bound.value, str):
            return None
        if bound is bounds.low:
            is_match &= age >= bound.value * years_per_unit
        else:
            is_match &= age < (bound.value + 1) * years_per_unit
    return is_match


def _parse_bounds(reference_range: ReferenceRange, concept: ObservationConcept, scale: float) -> _Bounds:
    low = reference_range.low
    high = reference_range.high
    if low.value == high.value == "":
        low, high = _parse_range_text(_LABEL.sub("", reference_range.text, count=1))
    upper_limit = _convert_bound(high, concept, scale)
    if upper_limit and concept.normal and upper_limit > MAX_LIMIT_RATIO * concept.normal[1]:
        raise UnusableValueError("placeholder")
    return _convert_bound(low, concept, scale), upper_limit


def _parse_range_text(text: str) -> tuple[Quantity, Quantity]:
    if _NO_RANGE.fullmatch(text):
        return Quantity(), Quantity()
    if match := _INTERVAL.fullmatch(text):
        return Quantity(match[1], unit=match[2] or match[4]), Quantity(match[3], unit=match[4])
    if match := _UPPER_LIMIT.fullmatch(text):
        return Quantity(), Quantity(match[1], unit=match[2])
    if match := _LOWER_LIMIT.fullmatch(text):
        return Quantity(match[1], unit=match[2]), Quantity()
    raise UnusableValueError("not a range")


def _convert_bound(bound: Quantity, concept: ObservationConcept, scale: float) -> float | None:
    """Return `bound` in the concept's unit. One with no unit of its own has the value's `scale`."""
    if bound.value == "":
        return None
    value = parse_number(bound.value) if isinstance(bound.value, str) else bound.value
    value *= get_conversion(concept, bound.code, bound.unit)[0] if bound.code or bound.unit else scale
    if not min(concept.plausible[0], 0) <= value <= concept.plausible[1]:
        raise UnusableValueError("impossible value")
    return round(value, 9)
