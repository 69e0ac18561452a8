"""The cancer that is being treated: its type, histology and sites of metastasis."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.tumour.staging import StagingRecords, compute_stage_features
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import DIAGNOSES
from fhir_mapping.terminology.histology import load_histologies
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.values import FeatureValue, GapCause, Gaps, Known, build_feature, merge_gaps

NON_SMALL_CELL = "non-small-cell lung"
SMALL_CELL = "small-cell lung"
# Each site has a diagnosis group, such as `liver_metastases`.
METASTATIC_SITES = ("adrenal", "bone", "brain", "liver", "lung", "peritoneal", "pleural", "skin")
MAX_STAGING_LEAD_TIME = timedelta(days=183)

_UNSPECIFIED_SITE_CODES = frozenset({"C79", "C799", "C800"})
_TUMOUR_TYPE_BY_PREFIX = {
    prefix: name
    for name, tumour_type in DIAGNOSES.tumours.items()
    for prefix in tumour_type.icd10 + tumour_type.history
}


class Tumour(Struct, frozen=True):
    """The features of the treated tumour, and how certain its identification is."""

    # tumour_type, tumour_group, histology, stage, substage, advanced_disease, and the sites of metastasis
    facts: dict[str, FeatureValue]
    # The primary tumours, when the chart has several and the order names none.
    ambiguous_primaries: tuple[str, ...]
    is_histology_assumed: bool  # a lung cancer with no recorded histology is assumed to be non-small-cell


def may_have_cancer(view: ChartView) -> bool:
    """Return whether the chart has a cancer diagnosis, or its diagnoses failed to load.

    Unidentified drugs are common. This check stops them from causing a cancer treatment card on every chart.
    """
    diagnoses = view.get_diagnoses("cancer")
    return bool(diagnoses.records) or any(gap.is_failure for gap in diagnoses.gaps)


def find_tumour(view: ChartView, indications: Iterable[Diagnosis] = ()) -> Tumour:
    """Return the tumour that `indications` identify, or else the chart's primary tumour."""
    diagnoses = view.get_diagnoses("cancer", "past_cancer", "metastases")
    terminology = view.chart.terminology
    histology_results = view.get_coded_results("histology")
    chart_diagnoses, indicated_diagnoses = _attach_histology(
        [diagnoses.records, list(indications)], histology_results.records, terminology
    )
    primaries = _select_primaries(chart_diagnoses, indicated_diagnoses, view.index_time, terminology)
    records = [record for records in primaries.values() for record in records]
    groups = {DIAGNOSES.tumours[name].group for name in primaries}
    # An unidentified diagnosis does not make an identified cancer uncertain.
    gaps = view.get_gaps("conditions") if primaries else view.get_diagnoses("cancer", "past_cancer").gaps
    facts = {
        feature: build_feature(Known.from_record(min(names), records[0]) if len(names) == 1 else None, gaps)
        for feature, names in (("tumour_type", primaries.keys()), ("tumour_group", groups))
    }
    primary_sources = {record.source for record in records}
    other_sources = {
        diagnosis.source
        for same_type in _group_by_tumour_type(chart_diagnoses, terminology).values()
        for diagnosis in same_type
    } - primary_sources
    metastases = [
        diagnosis
        for diagnosis in chart_diagnoses
        if diagnosis.is_in_group("metastases")
        and not (diagnosis.related_conditions and diagnosis.related_conditions <= other_sources)
    ]
    # If there is another cancer, a stage from long before this diagnosis belongs to that cancer.
    diagnosis_time = MIN_DATETIME
    if other_sources:
        diagnosis_time = min((diagnosis.time or MIN_DATETIME for diagnosis in records), default=MIN_DATETIME)
    answers = (
        _filter_by_tumour(view.get_coded_results(name), primary_sources, other_sources).filter(
            lambda answer: (
                answer.related_conditions & primary_sources
                or not answer.time
                or diagnosis_time - answer.time < MAX_STAGING_LEAD_TIME
            )
        )
        for name in ("stage_group", "distant_metastases")
    )
    facts |= compute_stage_features(view, StagingRecords(records, metastases, *answers), gaps)
    facts["histology"] = _build_histology_feature(
        records, terminology, gaps, histology_results.drop_not_exported_gaps().gaps
    )
    metastasis_result = QueryResult(metastases, diagnoses.gaps)
    facts["metastatic_sites"] = metastasis_result.aggregate_all(_list_metastatic_sites)
    facts["metastatic_site_count"] = metastasis_result.aggregate_all(_count_metastatic_sites)
    is_histology_assumed = list(primaries) == [NON_SMALL_CELL] and not any(
        _get_histology(diagnosis, terminology) for diagnosis in records
    )
    return Tumour(facts, tuple(sorted(primaries)) if len(primaries) > 1 else (), is_histology_assumed)


def get_cancers_by_type(view: ChartView) -> dict[str, list[Diagnosis]]:
    """Return the diagnoses of every primary tumour, past or present, by tumour type."""
    diagnoses = view.get_diagnoses("cancer", "past_cancer").records
    [diagnoses_with_histology] = _attach_histology(
        [diagnoses], view.get_coded_results("histology").records, view.chart.terminology
    )
    return _group_by_tumour_type(diagnoses_with_histology, view.chart.terminology)


def _filter_by_tumour(
    results: QueryResult[CodedResult], primary_sources: set[str], other_sources: set[str]
) -> QueryResult[CodedResult]:
    """Return the `results` that may describe the tumour recorded in `primary_sources`.

    A result that refers to a missing Condition is excluded only if another result refers to this tumour.
    """
    if any(answer.related_conditions & primary_sources for answer in results.records):
        return results.filter(
            lambda answer: (
                answer.related_conditions & primary_sources
                or not any(reference.startswith("Condition/") for reference in answer.related_conditions)
            )
        )
    return results.filter(lambda answer: not answer.related_conditions & other_sources)


def _attach_histology(
    diagnosis_lists: list[Sequence[Diagnosis]], answers: Sequence[CodedResult], terminology: Terminology
) -> list[list[Diagnosis]]:
    """Return `diagnosis_lists` with each histology result added to its diagnosis's details.

    A result that refers to no tumour is attached only if there is exactly one tumour type.
    """
    if not answers:
        return [list(diagnoses) for diagnoses in diagnosis_lists]
    all_diagnoses = [diagnosis for diagnoses in diagnosis_lists for diagnosis in diagnoses]
    has_single_type = len(_group_by_tumour_type(all_diagnoses, terminology)) == 1

    def attach_results(diagnosis: Diagnosis) -> Diagnosis:
        matching_results = (
            answer
            for answer in answers
            if diagnosis.source in answer.related_conditions
            or (has_single_type and not answer.related_conditions)
        )
        concepts = [CodeableConcept(answer.concept.coding, answer.text) for answer in matching_results]
        return replace(diagnosis, details=(*diagnosis.details, *concepts)) if concepts else diagnosis

    return [list(map(attach_results, diagnoses)) for diagnoses in diagnosis_lists]


def _select_primaries(
    diagnoses: Sequence[Diagnosis],
    indications: list[Diagnosis],
    index_time: datetime,
    terminology: Terminology,
) -> dict[str, list[Diagnosis]]:
    """Return the indicated tumours, else the current ones, else past ones, which may have recurred."""
    by_type = _group_by_tumour_type([*diagnoses, *indications], terminology)
    current_tumours = {
        name: records
        for name, records in by_type.items()
        if any(
            not diagnosis.is_resolved(index_time) and any(code[0] == "C" for code in diagnosis.icd10)
            for diagnosis in records
        )
    }
    indication_set = set(indications)
    indicated_tumours = {
        name: records for name, records in by_type.items() if not indication_set.isdisjoint(records)
    }
    # Skin carcinomas are so common that any other current tumour takes precedence. A past one ranks equally.
    current_tumours.pop("non-melanoma skin", None)
    return indicated_tumours or current_tumours or by_type


def _group_by_tumour_type(diagnoses: list[Diagnosis], terminology: Terminology) -> dict[str, list[Diagnosis]]:
    by_type: dict[str, list[Diagnosis]] = {}
    for diagnosis in diagnoses:
        for code in sorted(diagnosis.icd10):
            for prefix_length in (6, 5, 4, 3, 2):
                if name := _TUMOUR_TYPE_BY_PREFIX.get(code[:prefix_length]):
                    by_type.setdefault(name, []).append(diagnosis)
                    break
    # ICD-10 gives only the site of a lung cancer, so such a code belongs to whichever histology is recorded.
    lung_diagnoses = [
        (diagnosis, _get_lung_cancer_type(diagnosis, terminology))
        for diagnosis in by_type.pop(NON_SMALL_CELL, [])
    ]
    lung_types = {lung_type for _, lung_type in lung_diagnoses if lung_type}
    if lung_diagnoses and not lung_types:
        lung_types = {NON_SMALL_CELL}
    for name in lung_types:
        by_type[name] = [diagnosis for diagnosis, lung_type in lung_diagnoses if lung_type in (name, None)]
    return by_type


def _get_lung_cancer_type(diagnosis: Diagnosis, terminology: Terminology) -> str | None:
    histology = _get_histology(diagnosis, terminology)
    return histology and (SMALL_CELL if histology == "small-cell" else NON_SMALL_CELL)


def _get_histology(diagnosis: Diagnosis, terminology: Terminology) -> str | None:
    concepts = (*reversed(diagnosis.details), diagnosis.concept)
    histology_names = filter(None, map(terminology.find_histology, concepts))
    return min(histology_names, key=lambda name: load_histologies()[name].broad, default=None)


def _build_histology_feature(
    records: Sequence[Diagnosis], terminology: Terminology, gaps: Gaps, result_gaps: Gaps
) -> FeatureValue:
    """Return the most specific histology in `records`.

    A broad histology, such as non-small-cell, is used only if no record is more specific.
    """
    record_by_histology = {
        histology: record for record in records if (histology := _get_histology(record, terminology))
    }
    specific_histologies = {
        histology: record
        for histology, record in record_by_histology.items()
        if not load_histologies()[histology].broad
    }
    if len(specific_histologies) > 1:
        gap = build_record_gap(records[-1].source, GapCause.UNSPECIFIC, "several histologies")
        return build_feature(None, [gap])
    # "non-squamous" sorts last, and is more specific than "non-small-cell".
    histology = max(specific_histologies or record_by_histology, default=None)
    return build_feature(
        Known.from_record(histology, record_by_histology[histology]) if histology else None,
        merge_gaps([gaps, () if specific_histologies else result_gaps]),
    )


def _list_metastatic_sites(metastases: Sequence[Diagnosis]) -> Known:
    """Return the site names in alphabetical order. "other" is any unlisted or unspecified site."""
    sites_per_diagnosis = [
        [site for site in METASTATIC_SITES if diagnosis.is_in_group(f"{site}_metastases")] or ["other"]
        for diagnosis in metastases
    ]
    site_names = sorted({site for sites in sites_per_diagnosis for site in sites})
    return Known.from_record(", ".join(site_names), metastases[-1])


def _has_specified_site(metastasis: Diagnosis) -> bool:
    return any(
        code.startswith(DIAGNOSES.groups["metastases"]) for code in metastasis.icd10 - _UNSPECIFIED_SITE_CODES
    )


def _count_metastatic_sites(metastases: Sequence[Diagnosis]) -> Known:
    """Return a lower bound on the number of sites, since an unspecified site may repeat another."""
    sites = _list_metastatic_sites(list(filter(_has_specified_site, metastases)) or metastases)
    return replace(sites, value=float(len(str(sites.value).split(", "))), comparator=">=")
