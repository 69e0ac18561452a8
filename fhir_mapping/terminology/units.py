"""Unit conversion for UCUM codes and for the spellings that laboratories send."""

import re
from functools import lru_cache

import msgspec

from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.text import normalize_text


class _UnitTables(msgspec.Struct):
    amounts: dict[str, dict[str, float]]
    volumes: dict[str, float]
    others: dict[str, dict[str, float]]
    zeros: dict[str, float]


_UNITS = load_toml("units.toml", _UnitTables)
_POWER_OF_TEN = re.compile(r"(?:x|\*)?1?0?(?:\*\*|[*^e]|(?<=10)(?=\())\(?(\d{1,2})\)?(?:cells)?")
_CHARACTER_REPLACEMENTS = str.maketrans({"μ": "u", "×": "x", " ": "", "[": "", "]": ""})


@lru_cache(maxsize=4096)
def get_conversion_factor(
    source_unit: str, target_unit: str, molar_mass: float | None = None
) -> float | None:
    """Return the factor that converts a value from `source_unit` to `target_unit`.

    Return None if `source_unit` is unknown or has a different dimension.
    """
    source_unit = _normalize_unit(source_unit)
    target_unit = _normalize_unit(target_unit)
    if source_unit == target_unit:
        return 1.0
    source_scales = _get_scales(source_unit)
    target_scales = _get_scales(target_unit)
    if molar_mass and "moles" in source_scales:
        source_scales["mass"] = source_scales["moles"] * molar_mass
    # A spelling may have two dimensions (G/L is grams, or 10^9 cells); the target unit's first one decides.
    dimension = next(iter(target_scales), None)
    if dimension and dimension in source_scales:
        return source_scales[dimension] / target_scales[dimension]
    return None


def is_known_unit(unit: str) -> bool:
    return bool(unit and _get_scales(_normalize_unit(unit)))


def get_zero_offset(unit: str) -> float:
    """Return the offset to subtract from a value in `unit` before scaling it, as for Fahrenheit."""
    return _UNITS.zeros.get(_normalize_unit(unit), 0)


def _normalize_unit(unit: str) -> str:
    return re.sub(r"\{[^{}]*\}", "", normalize_text(unit).lower().translate(_CHARACTER_REPLACEMENTS))


def _get_scales(unit: str) -> dict[str, float]:
    """Return the size of `unit` in the base unit of each dimension that it may have."""
    scales = {
        dimension: spellings[unit] for dimension, spellings in _UNITS.others.items() if unit in spellings
    }
    amount, separator, volume = unit.rpartition("/")
    if separator and (litres := _UNITS.volumes.get(volume)):
        scales |= {
            dimension: amount_scales[amount] / litres
            for dimension, amount_scales in _UNITS.amounts.items()
            if amount in amount_scales
        }
        if power := _POWER_OF_TEN.fullmatch(amount):
            scales["count"] = 10 ** int(power[1]) / litres
    return scales
