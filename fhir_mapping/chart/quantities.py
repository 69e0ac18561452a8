"""Parsing and unit conversion of laboratory values."""

import re

from fhir_mapping.terminology import units
from fhir_mapping.terminology.concepts import ObservationConcept
from immune_cds_core.caching import cache_with_size_limit
from immune_cds_core.values import GapCause

NUMBER_PATTERN = r"-?(?:\d[\d,]*\.?\d*|\.\d+)"


class UnusableValueError(Exception):
    """A rejected value, with the `cause` and the `detail` text for its gap."""

    def __init__(self, detail: str, cause: GapCause = GapCause.INVALID_VALUE) -> None:
        self.detail = detail
        self.cause = cause


def parse_number(text: str) -> float:
    """Parse a number that may have a decimal comma or thousands separators."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise UnusableValueError("ambiguous comma")  # a thousand, or a decimal?
    if re.fullmatch(r"-?\d+,\d+", text):
        return float(text.replace(",", "."))
    if "," in text and not re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d*)?", text):
        raise UnusableValueError("not a number")
    return float(text.replace(",", ""))


@cache_with_size_limit
def get_conversion(concept: ObservationConcept, code: str, text: str) -> tuple[float, float]:
    """Return the factor and the offset that convert a unit's `code` or `text` to the concept's unit."""
    target_unit = concept.unit or ""
    code_factor = units.get_conversion_factor(code[:40], target_unit, concept.molar_mass) if code else None
    text_factor = None
    if text or not code:
        text_factor = units.get_conversion_factor(text[:40], target_unit, concept.molar_mass)
    if code_factor and text_factor and abs(code_factor / text_factor - 1) > 1e-6:
        raise UnusableValueError("two units that disagree", GapCause.WRONG_UNIT)
    if scale := code_factor or text_factor:
        return scale, units.get_zero_offset(code[:40]) or units.get_zero_offset(text[:40])
    raise UnusableValueError("unknown unit" if code or text else "no unit", GapCause.WRONG_UNIT)


def align_with_si_limits(concept: ObservationConcept, value: float, scale: float) -> float:
    """Return `value`, kept on its side of any limit that CTCAE rounds differently in mmol/L.

    A glucose of 13.9 mmol/L is 250.4 mg/dL, yet CTCAE treats it as 250 mg/dL.
    """
    if concept.si_limits and scale == get_conversion(concept, "mmol/L", "")[0]:
        for limit, si_limit in concept.si_limits:
            low, high = sorted((limit, round(si_limit * scale, 9)))
            if low <= value <= high:
                return limit
    return value
