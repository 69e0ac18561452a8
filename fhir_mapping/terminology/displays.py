"""Display names for SNOMED CT and ICD-O-3 codes that arrive without one.

Each table is loaded on first use.
"""

import re
from functools import cache

from fhir_mapping.datafiles import read_csv_rows
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.systems import identify_standard, is_icdo3

_MORPHOLOGY = re.compile(r"(?:M-?)?([89]\d{3})/?(\d)\d?")  # a sixth digit is the grade


def add_displays(concept: CodeableConcept) -> CodeableConcept:
    """Return `concept` with each missing display filled from the tables, where the code is listed."""
    if all(coding.display for coding in concept.coding):
        return concept
    codings = (
        Coding(coding.system, coding.code, coding.display or _find_display(coding))
        for coding in concept.coding
    )
    return CodeableConcept(tuple(codings), concept.text)


def parse_morphology(coding: Coding) -> tuple[int, int] | None:
    """Return the cell type and the behaviour of an ICD-O-3 morphology code, or None."""
    match = _MORPHOLOGY.fullmatch(coding.code.strip()) if is_icdo3(coding.system) else None
    return (int(match[1]), int(match[2])) if match else None


def _find_display(coding: Coding) -> str:
    if identify_standard(coding.system) == "snomed":
        return _load_displays("snomed").get(coding.code.strip(), "")
    if not (morphology := parse_morphology(coding)):
        return ""
    cell_type, behaviour = morphology
    return _load_displays("icdo3").get(f"{cell_type}/{behaviour}", "")


@cache
def _load_displays(table: str) -> dict[str, str]:
    return {row[0]: row[1] for row in read_csv_rows(f"generated/{table}.csv")}
