"""Lines of systemic therapy, estimated from drug dates because charts do not record them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.medications import DrugSelector, MedicationQuery, is_open_ended
from fhir_mapping.clinical.query import ClinicalRecord, QueryWindow
from fhir_mapping.clinical.tumour.primary import Tumour, find_tumour
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, CLASS_PLACEHOLDER_DRUGS, DRUGS
from immune_cds_core.values import FeatureValue, GapCause, Known, Unknown, build_feature

SYSTEMIC_CLASSES = ANTICANCER_CLASSES - {"hormonal", "photodynamic"}
REGIMEN_START_WINDOW = timedelta(days=28)  # drugs that begin within this time are one line
MAX_TREATMENT_BREAK = timedelta(days=183)  # after this long without treatment, the same drugs are a new line
SYSTEMIC_THERAPY = MedicationQuery(DrugSelector(frozenset(SYSTEMIC_CLASSES)))

_EQUIVALENT_DRUGS = {"carboplatin": "cisplatin", "capecitabine": "fluorouracil"}
# The tumour types that hormonal drugs treat. "another site" and "pancreatic" include neuroendocrine tumours.
_HORMONE_SENSITIVE_TYPES = (
    "prostate",
    "breast",
    "endometrial",
    "ovarian",
    "sarcoma",
    "pancreatic",
    "another site",
)


def count_lines_of_therapy(
    view: ChartView,
    advanced_disease: FeatureValue | None = None,
    excluded_drugs: Collection[str] = (),
    classes: frozenset[str] = SYSTEMIC_CLASSES,
) -> FeatureValue:
    """Return the number of lines of therapy since the disease became advanced.

    Only drugs in `classes` count, and `excluded_drugs` do not. If there are gaps, the value is a lower bound.
    """
    advanced_disease = advanced_disease or find_tumour(view).facts["advanced_disease"]
    uses = view.get_drugs(*classes).filter(lambda use: not use.drugs <= set(excluded_drugs))
    unnamed_treatments = (
        view.get_procedures("chemotherapy") + view.get_diagnoses("past_chemotherapy", "past_ici")
    ).drop_not_exported_gaps()
    if advanced_disease.known and not advanced_disease.known.value:
        return Unknown(advanced_disease.gaps) if advanced_disease.gaps else Known(0.0)
    advanced_time = advanced_disease.known and advanced_disease.known.time
    if advanced_time is None and (treatment_records := (uses + unnamed_treatments).records):
        detail = "it is not known whether the disease was advanced"
        return Unknown((build_record_gap(treatment_records[-1].source, GapCause.UNSPECIFIC, detail),))
    uses = uses.filter_by_time(
        advanced_time or MIN_DATETIME, get_time=lambda use: use.get_last_dose_time(view.index_time)
    )
    unnamed_treatments = unnamed_treatments.filter_by_time(advanced_time or MIN_DATETIME)
    gaps = uses.gaps + unnamed_treatments.gaps
    if not uses.records:
        gaps += tuple(
            build_record_gap(record.source, GapCause.UNSPECIFIC, "no drug is named")
            for record in unnamed_treatments.records
        )
        return Unknown(gaps) if gaps else Known(0.0)
    line_count = float(_count_lines(uses.records, view.index_time, classes))
    return build_feature(Known.from_record(line_count, uses.records[-1], ">=" if gaps else None), gaps)


def is_hormone_sensitive(tumour: Tumour) -> bool:
    tumour_type = tumour.facts["tumour_type"].known
    histology = tumour.facts["histology"].known
    is_neuroendocrine = histology is not None and histology.value == "neuroendocrine"
    return tumour_type is None or tumour_type.value in _HORMONE_SENSITIVE_TYPES or is_neuroendocrine


def find_uncounted_treatments(
    tumour: Tumour, view: ChartView, classes: frozenset[str]
) -> list[ClinicalRecord]:
    """Return the records that may represent one more line of therapy.

    A stage is often recorded only after its treatment has begun.
    """
    advanced_disease = tumour.facts["advanced_disease"].known
    if not (advanced_disease and advanced_disease.value):
        return []
    start = advanced_disease.time or view.index_time
    uses = view.get_drugs(*classes).records
    last_doses = [(use, use.get_last_dose_time(view.index_time) or start) for use in uses]
    counted_drugs = {
        drug for use, last_dose_time in last_doses if last_dose_time >= start for drug in use.drugs
    }
    earlier_uses = [
        use
        for use, last_dose_time in last_doses
        if last_dose_time < start and not use.drugs <= counted_drugs
        if last_dose_time >= start - MAX_TREATMENT_BREAK or is_open_ended(use)
    ]
    if counted_drugs:
        return [*earlier_uses]
    days = (view.index_time - start + MAX_TREATMENT_BREAK).days if advanced_disease.time else None
    window = QueryWindow.from_days(view.index_time, days)
    unrecorded_doses = SYSTEMIC_THERAPY.find_unrecorded_doses(view, window)
    return [*earlier_uses, *(match.record for match in unrecorded_doses)]


def _count_lines(uses: Sequence[DrugUse], index_time: datetime, classes: frozenset[str]) -> int:
    """Return the number of lines in `uses`. Dropping a drug, as in maintenance, starts no new line."""
    line_count = 0
    line_start = MIN_DATETIME
    last_dose_time = MIN_DATETIME
    line_drugs = set[str]()
    for use in uses:
        time = use.time or MIN_DATETIME
        drugs = {
            _EQUIVALENT_DRUGS.get(drug, drug)
            for drug in use.drugs - CLASS_PLACEHOLDER_DRUGS
            if DRUGS[drug].classes & classes
        }
        if (
            not line_count
            or time - last_dose_time > MAX_TREATMENT_BREAK
            or (drugs - line_drugs and time - line_start > REGIMEN_START_WINDOW)
        ):
            line_count += 1
            line_start = time
            line_drugs = set()
        line_drugs |= drugs
        last_dose_time = max(last_dose_time, use.get_last_dose_time(index_time) or time)
    return line_count
