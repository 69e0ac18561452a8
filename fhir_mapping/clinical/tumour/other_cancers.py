"""Primary cancers other than the one that is being treated."""

import re
from collections.abc import Sequence

from fhir_mapping.chart.records import Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.query import WHOLE_HISTORY, QueryWindow
from fhir_mapping.terminology.histology import load_histologies

# ICD-10 categories that may describe the same tumour as any other category of their type.
_UNSPECIFIC_CATEGORY_PATTERN = re.compile(r"C(14|19|26|39|55|68|7[6-9B]|85|95)")
# The last digit of these ICD-10-CM codes is 1 for the right side and 2 for the left.
_LATERAL_CODE_PATTERN = re.compile(r"(?:C34[0-9]|C50[0-9]{2}|C6[456]|C56|C62[0-9]|C69[0-9])([12])")
# ICD-10 classifies these marrow cancers as of uncertain behaviour, and protocols differ on them.
_MARROW_CANCER_CODES = ("D45", "D46", "D471", "D473", "D474")


def was_cancer_active(diagnosis: Diagnosis, window: QueryWindow) -> bool | None:
    """Return whether `diagnosis` is confirmed and was active in `window`, or None if undecidable."""
    if diagnosis.is_provisional:
        return None
    if window == WHOLE_HISTORY:
        return True
    has_onset_in_window = window.contains(diagnosis.time, diagnosis.date)
    if not diagnosis.is_in_group("cancer"):  # A history of cancer: it ended before it was recorded.
        return False if has_onset_in_window is False else None
    if diagnosis.abatement_time:
        return diagnosis.abatement_time >= window.start
    return has_onset_in_window or None  # Old cancers stay active on problem lists.


def find_second_primary(
    diagnoses: Sequence[Diagnosis], view: ChartView, window: QueryWindow
) -> Diagnosis | None:
    """Return one of `diagnoses` whose organ, side or histology differs from another's."""
    if len(diagnoses) < 2:
        return None
    first_values: dict[str, str] = {}
    for diagnosis in diagnoses:
        if was_cancer_active(diagnosis, window) is False:
            continue
        attributes = _get_tumour_attributes(diagnosis, view)
        if any(first_values.setdefault(name, value) != value for name, value in attributes.items()):
            return diagnosis
    return None


def find_marrow_cancer(view: ChartView, window: QueryWindow) -> Diagnosis | None:
    """Return a marrow disorder that may count as a cancer, and may have been active in `window`."""
    for diagnosis in view.get_diagnoses_by_icd10(_MARROW_CANCER_CODES).records:
        if was_cancer_active(diagnosis, window) is not False or not diagnosis.is_resolved(view.index_time):
            return diagnosis
    return None


def _get_tumour_attributes(diagnosis: Diagnosis, view: ChartView) -> dict[str, str]:
    """Return the ICD-10 category, the side and the exact histology of `diagnosis`, where each is recorded."""
    attributes = {}
    for code in sorted(diagnosis.icd10):
        if code.startswith("C") and not _UNSPECIFIC_CATEGORY_PATTERN.match(code):
            attributes["category"] = code[:3]
        if laterality_match := _LATERAL_CODE_PATTERN.fullmatch(code):
            attributes["side"] = laterality_match[1]
    for concept in (diagnosis.concept, *diagnosis.details):
        histology = view.chart.terminology.find_histology(concept)
        if histology and not load_histologies()[histology].broad:
            attributes["histology"] = histology
    return attributes
