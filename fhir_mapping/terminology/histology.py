"""Tumour histology from ICD-O-3, SNOMED CT or ICD-10 codes, or from text."""

import re
from collections.abc import Iterator
from functools import cache

import msgspec

from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.terminology.diagnosis_text import split_statements
from fhir_mapping.terminology.displays import parse_morphology
from fhir_mapping.terminology.systems import identify_standard

# ICD-O behaviours: in situ, primary, metastatic, and either of the last two.
_MALIGNANT_BEHAVIOURS = (2, 3, 6, 9)
# What each broad histology rules out. Any other kind may lie within it.
_EXCLUDED_HISTOLOGIES = {"non-squamous": {"squamous"}, "non-small-cell": {"small-cell"}}


class HistologyDefinition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    text: str
    icdo3: tuple[tuple[int, int], ...] = ()
    icd10: tuple[str, ...] = ()
    snomed: tuple[str, ...] = ()
    broad: bool = False  # it covers several of the others


@cache
def load_histologies() -> dict[str, HistologyDefinition]:
    return load_toml("histology.toml", dict[str, HistologyDefinition])


def find_histology(concept: CodeableConcept, text: str, icd10_codes: frozenset[str]) -> str | None:
    """Return the name of the histology of `concept`, preferring a specific one to a broad one."""
    candidates = list(_iter_candidates(concept, text, icd10_codes))
    return min(candidates, key=lambda name: load_histologies()[name].broad, default=None)


def is_within_histology(histology: str, target: str) -> bool | None:
    """Return whether `histology` is a subtype of `target` or equal to it, or None if it may be."""
    if histology == target:
        return True
    if histology in _EXCLUDED_HISTOLOGIES:
        return False if target in _EXCLUDED_HISTOLOGIES[histology] else None
    if histology == "adenosquamous" and target in ("squamous", "non-squamous", "adenocarcinoma"):
        return None  # Protocols differ on mixed tumours.
    return target in _EXCLUDED_HISTOLOGIES and histology not in _EXCLUDED_HISTOLOGIES[target]


def _iter_candidates(concept: CodeableConcept, text: str, icd10_codes: frozenset[str]) -> Iterator[str]:
    """Yield the names of the matching histologies, starting with the most reliable source."""
    definitions = load_histologies().items()
    for cell_type, behaviour in filter(None, map(parse_morphology, concept.coding)):
        if behaviour not in _MALIGNANT_BEHAVIOURS:
            return
        yield from (
            name
            for name, definition in definitions
            if any(low <= cell_type <= high for low, high in definition.icdo3)
        )
    snomed_codes = {
        coding.code.strip() for coding in concept.coding if identify_standard(coding.system) == "snomed"
    }
    yield from (name for name, definition in definitions if snomed_codes.intersection(definition.snomed))
    for statement in split_statements(text):
        yield from (name for name, definition in definitions if re.search(definition.text, statement))
    yield from (
        name
        for name, definition in definitions
        if any(code.startswith(definition.icd10) for code in icd10_codes)
    )
