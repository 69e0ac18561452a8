"""Inpatients for tests of the COVID-19 stay, its features and its card."""

from cds_service.demo.covid_patients import add_encounter, add_sars_cov_2_test
from cds_service.demo.fhir import SimulatedPatient, build_concept
from fhir_mapping.episodes.covid import CovidStay, find_covid_stay
from fhir_mapping.episodes.hospital_stay import find_current_stay
from fhir_mapping.features import feature_set
from fhir_mapping.terminology.systems import SNOMED
from immune_cds_core.values import get_known_values
from tests.charts import build_chart_view
from tests.serving import NOW

ICU_ENCOUNTER_FIELDS = {"type": [build_concept(SNOMED, "305351004")]}


def make_patient_without_records(age=66.5, name="p"):
    return SimulatedPatient(name, "Sam", "male", age, NOW)


def make_inpatient(days=1, age=66.5, name="p", **encounter_fields):
    """Return a patient who was admitted `days` days ago with a positive test.

    `NOW` is 14:30, so a whole number of days ago is that many calendar days ago.
    """
    patient = make_patient_without_records(age, name)
    add_encounter(patient, days, **encounter_fields)
    add_sars_cov_2_test(patient, days)
    return patient


def find_current_covid_stay(view):
    stay, _ = find_current_stay(view)
    result = stay and find_covid_stay(stay, view)
    return result if isinstance(result, CovidStay) else None


def compute_covid_features(patient, index_time=NOW, **options):
    view = build_chart_view(patient, index_time, **options)
    return get_known_values(
        feature_set("covid").compute(view.chart, find_current_covid_stay(view).build_episode(view))
    )
