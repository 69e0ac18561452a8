"""Facts that a chart only implies: visit reasons, discharge dispositions and drug indications.

They are evidence for "possible" only, so `ChartView.get_diagnoses` omits them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial

from msgspec import Struct

from fhir_mapping.chart.records import Diagnosis
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.decoding import decode_discharge_disposition
from fhir_mapping.fhir.resources import EMPTY_CONCEPT, CodeableConcept, Coding, Condition, Encounter, Entry
from fhir_mapping.fhir.times import MIN_DATETIME, parse_start_time
from fhir_mapping.terminology.concepts import DIAGNOSES
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.lookup import MAX_TEXT_LENGTH
from fhir_mapping.terminology.systems import ICD10, identify_standard
from immune_cds_core.caching import cache_with_size_limit

# Visits and treatment for one episode of a disease fall within this time of its recorded dates.
EPISODE_MARGIN = timedelta(days=90)

_PREGNANCY_DURATION = timedelta(days=300)
_ACUTE_CLASSES = ("EMER", "IMP", "ACUTE")
_NUBC_SYSTEM = re.compile(r"nubc|v2[-/]0112|discharge-?status|6\.301\.5$|12\.112$", re.IGNORECASE)
_PALLIATIVE_CARE = CodeableConcept((Coding(ICD10, "Z51.5"),), "Discharge to hospice")


class _Disposition(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str
    nubc: frozenset[str]


class _Indication(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str
    curable: bool = False


class _ImpliedTable(Struct, frozen=True, forbid_unknown_fields=True):
    dispositions: dict[str, _Disposition]
    drugs: dict[str, _Indication]


_TABLE = load_toml("implied.toml", _ImpliedTable)
DRUG_IMPLIED_GROUPS = tuple(_TABLE.drugs)


class ImpliedDiagnosis(Struct, frozen=True):
    """An implied diagnosis, as a synthetic `condition` and as the `diagnosis` converted from it."""

    condition: Condition
    diagnosis: Diagnosis
    origin: str  # the kind of record that implies it, for display


@cache_with_size_limit
def classify_disposition(disposition: CodeableConcept) -> str | None:
    """Return "death" or "hospice" for such a discharge `disposition`, and otherwise None."""
    texts = [
        add_displays(disposition).normalized_text[:MAX_TEXT_LENGTH],
        *(code.lower() for code in disposition.codes),
    ]
    nubc_codes = {coding.code for coding in disposition.coding if _NUBC_SYSTEM.search(coding.system)}
    for name, row in _TABLE.dispositions.items():
        if nubc_codes & row.nubc or any(re.search(row.pattern, text) for text in texts):
            return name
    return None


@cache_with_size_limit
def find_indications(drug: CodeableConcept) -> frozenset[str]:
    """Return the groups of diagnoses that `drug` implies."""
    atc_codes = [coding.code.lower() for coding in drug.coding if identify_standard(coding.system) == "atc"]
    text = " ; ".join([drug.normalized_text[:MAX_TEXT_LENGTH], *atc_codes])
    return frozenset(group for group, row in _TABLE.drugs.items() if re.search(row.pattern, text))


def find_death_discharge(view: ChartView) -> Encounter | None:
    """Return an encounter that had ended in the patient's death by `view.index_time`."""
    encounters: list[Encounter] = view.chart.filtered_resources.by_type[Encounter]
    for encounter in encounters:
        if _classify_discharge(encounter) == "death":
            end = parse_start_time(get_discharge_date(encounter), view.chart.zone)
            if (end or MIN_DATETIME) <= view.cutoff_time:
                return encounter
    return None


def get_discharge_date(encounter: Encounter) -> str:
    return encounter.period.end or encounter.period.start


@cache_per_view
def find_visit_diagnoses(view: ChartView) -> list[ImpliedDiagnosis]:
    """Return the visit reasons and hospice discharges for which the chart has no matching diagnosis."""
    implied_diagnoses = []
    # A chart repeats a few reasons many times.
    find_stated_diagnoses = cache(partial(_find_stated_diagnoses, view))
    for encounter in view.chart.filtered_resources.by_type[Encounter]:
        reasons = [(code, encounter.period.start, "the reason for a visit") for code in encounter.reason_code]
        if _classify_discharge(encounter) == "hospice":
            reasons.append((_PALLIATIVE_CARE, get_discharge_date(encounter), "a discharge disposition"))
        for index, (code, date, origin) in enumerate(reasons):
            time = parse_start_time(date, view.chart.zone)
            is_acute = getattr(encounter.class_, "code", encounter.class_) in _ACUTE_CLASSES
            if (time or MIN_DATETIME) > view.cutoff_time or all(
                _has_covering_diagnosis(stated_diagnoses, time, is_acute=is_acute)
                for stated_diagnoses in find_stated_diagnoses(code)
            ):
                continue
            is_pregnancy = any(
                icd10_code.startswith(DIAGNOSES.groups["pregnancy"])
                for icd10_code in view.chart.terminology.find_icd10_codes(code)
            )
            end = time + _PREGNANCY_DURATION if time and is_pregnancy else None
            implied_diagnoses.append(
                _create_diagnosis(view, f"{encounter.key}-{index}", code, date, end, origin)
            )
    return implied_diagnoses


@cache_per_view
def find_drug_indications(view: ChartView) -> list[ImpliedDiagnosis]:
    """Return the infections that the patient's drugs imply, and for which the chart has no diagnosis."""
    implied_diagnoses = []
    for use in view.get_drugs().records:
        for group in sorted(find_indications(use.concept)):
            if _has_covering_diagnosis(view.get_diagnoses(group).records, use.time):
                continue
            codings = tuple(Coding(ICD10, code) for code in DIAGNOSES.groups[group])
            code = CodeableConcept(codings, use.concept.text or use.concept.normalized_text)
            last_dose = use.get_last_dose_time(view.index_time)
            is_ongoing = use.resource.status == "active" and use.end is None
            is_cured = _TABLE.drugs[group].curable and not is_ongoing
            end = last_dose + EPISODE_MARGIN if last_dose and is_cured else None
            origin = "a drug that treats it"
            implied_diagnoses.append(
                _create_diagnosis(view, f"{use.source}-{group}", code, use.date, end, origin)
            )
    return implied_diagnoses


def add_implied_diagnoses(view: ChartView, implied_diagnoses: Sequence[ImpliedDiagnosis]) -> ChartView:
    """Return the view of a copy of the chart that states each of `implied_diagnoses`."""
    entries = [*view.chart.entries, *(Entry(resource=item.condition) for item in implied_diagnoses)]
    return replace(view.chart, entries=entries).get_view(view.index_time)


def _classify_discharge(encounter: Encounter) -> str | None:
    disposition = decode_discharge_disposition(encounter)
    return None if disposition is EMPTY_CONCEPT else classify_disposition(disposition)


def _find_stated_diagnoses(view: ChartView, reason: CodeableConcept) -> list[Sequence[Diagnosis]]:
    """Return the chart's diagnoses for each ICD-10 code of `reason`, or with none, for its own codes."""
    if icd10_codes := view.chart.terminology.find_icd10_codes(reason):
        return [view.get_diagnoses_by_icd10((code,)).records for code in icd10_codes]
    codes = reason.codes
    return [[diagnosis for diagnosis in view.get_diagnoses().records if diagnosis.concept.codes & codes]]


def _has_covering_diagnosis(
    diagnoses: Sequence[Diagnosis], time: datetime | None, *, is_acute: bool = False
) -> bool:
    """Return whether one of `diagnoses` accounts for a visit or a treatment at `time`.

    If `is_acute`, the visit may be a new episode, which an old diagnosis with no end does not account for.
    """
    if time is None:
        return bool(diagnoses)
    end_times = (
        diagnosis.abatement_time or (diagnosis.time if is_acute else None) or time for diagnosis in diagnoses
    )
    return any(time - end_time <= EPISODE_MARGIN for end_time in end_times)


def _create_diagnosis(
    view: ChartView, condition_id: str, code: CodeableConcept, date: str, end: datetime | None, origin: str
) -> ImpliedDiagnosis:
    abatement = end.isoformat() if end else ""
    condition = Condition(condition_id, code=code, onset_date_time=date, abatement_date_time=abatement)
    return ImpliedDiagnosis(condition, view.chart.converter.convert_condition(condition), origin)
