"""Normalization of a table's tumour and regimen text, by the code that reads an order."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.ici_start import find_ici_start
from fhir_mapping.episodes.regimen import DOSED_REGIMENS, get_dosed_regimen_name
from fhir_mapping.fhir.resources import CodeableConcept, Coding, MedicationRequest
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.tables.fields import normalize_name
from fhir_mapping.terminology.concepts import DIAGNOSES
from immune_cds_core.tables.grids import check_lines

LEVELS = {
    "tumour_type": tuple(DIAGNOSES.tumours),
    "tumour_group": tuple(dict.fromkeys(tumour.group for tumour in DIAGNOSES.tumours.values())),
    "regimen": ("PD-1", "PD-L1", "CTLA-4", "PD-(L)1 + CTLA-4", "PD-1 + LAG-3"),
    "dosed_regimen": DOSED_REGIMENS,
}
_SOURCE_COLUMNS = {
    "tumour_group": ("tumour_type",),
    "advanced_disease": ("stage",),
    "dosed_regimen": ("regimen", "ipilimumab_mg_per_kg", "with_ctla4_combination", "anti_ctla4"),
}
_ICD10_SYSTEM = "http://hl7.org/fhir/sid/icd-10"


def normalize_categories(frame: pd.DataFrame, file_name: str) -> pd.DataFrame:
    """Return `frame` with its categorical text mapped to `LEVELS`, and derived columns added.

    Unrecognized text raises `DataError`. If kept, it would exclude its patients or produce a model that
    scores no one.
    """
    for name in LEVELS:
        if name not in frame:
            continue
        levels = frame[name].map({text: _parse_level(name, text) for text in frame[name].dropna().unique()})
        choices = f"its drugs, or one of {', '.join(LEVELS[name])}"
        advice = choices if name.endswith("regimen") else 'its site, its ICD-10 code or "other"'
        check_lines(frame[name].notna() & levels.isna(), file_name, f": {name} is not known. Give {advice}")
        frame = frame.assign(**{name: levels})
    new_columns = {name: values for name, values in _derive_columns(frame).items() if name not in frame}
    return frame.assign(**new_columns)


def add_source_columns(names: Iterable[str]) -> list[str]:
    """Return `names` and the columns from which `normalize_categories` can derive them."""
    return list(dict.fromkeys(column for name in names for column in (name, *_SOURCE_COLUMNS.get(name, ()))))


def _derive_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    derived_columns: dict[str, pd.Series] = {}
    if "tumour_type" in frame:
        derived_columns["tumour_group"] = frame.tumour_type.map(
            {tumour_type: tumour.group for tumour_type, tumour in DIAGNOSES.tumours.items()}
        )
    if "stage" in frame:
        derived_columns["advanced_disease"] = frame.stage.eq(4).astype(float).where(frame.stage.notna())
    if "regimen" in frame or "with_ctla4_combination" in frame:
        regimen_rows = frame.reindex(columns=_SOURCE_COLUMNS["dosed_regimen"]).to_numpy()
        derived_columns["dosed_regimen"] = pd.Series(
            [_derive_dosed_regimen(*row) for row in regimen_rows], frame.index, object
        )
    return derived_columns


def _derive_dosed_regimen(regimen: Any, dose: float, combination: float, ctla4: float) -> str | None:
    if pd.isna(regimen):
        if pd.isna(combination):
            return None
        if combination == 1:
            regimen = "PD-(L)1 + CTLA-4"
        elif ctla4 == 1:
            regimen = "CTLA-4"
        else:
            regimen = "PD-1"
    return get_dosed_regimen_name(regimen, None if pd.isna(dose) else dose)


def _parse_level(name: str, text: str) -> Any:
    """Return the level of the feature `name` that `text` describes, or None."""
    for level in LEVELS[name]:
        if normalize_name(level) == normalize_name(text).removeprefix("anti"):
            return level
    if name.endswith("regimen"):
        return _compute_order_fact(name, text, CodeableConcept())
    if normalize_name(text) == "other":
        return "another site"
    text = text.replace("&", "and")
    candidate_reasons = (
        CodeableConcept(text=text),
        CodeableConcept(text=f"{text} cancer"),
        CodeableConcept(text=f"{text} carcinoma"),
        CodeableConcept(coding=(Coding(system=_ICD10_SYSTEM, code=text),)),
    )
    for reason in candidate_reasons:
        if fact := _compute_order_fact(name, "pembrolizumab", reason):
            return fact
    return None


def _compute_order_fact(name: str, drugs: str, reason: CodeableConcept) -> Any:
    """Return the episode fact `name` for an order of `drugs` for `reason`, in an empty chart."""
    chart = Chart((), "")
    order = MedicationRequest(medication_codeable_concept=CodeableConcept(text=drugs), reason_code=(reason,))
    view = chart.get_view(MIN_DATETIME.replace(year=2000))
    start = find_ici_start(view, [chart.converter.convert_medication_use(order)])
    return fact.value if start and (fact := start.episode.facts[name].known) else None
