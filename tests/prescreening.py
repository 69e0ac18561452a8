"""Helpers that build the charts of prescreening tests and evaluate one criterion on them."""

from fhir_mapping.bulk.export import open_export
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from tests.exports import find_lung_cancer, make_default_patient, write_export
from tests.serving import NOW
from trial_matching.criteria.predicate import PatientContext
from trial_matching.screening import collect_data_requirements
from trial_matching.trial.definition import read_trials


def evaluate_criterion(directory, criterion, *changes, terminology=STANDARD_TERMINOLOGY):
    """Return the criterion's result for a patient with lung cancer.

    Also assert that the resource prefilter does not change the result.
    """
    patient = make_default_patient(age=60.5)
    other_patient = make_default_patient("other")
    for resource_type in ("Procedure", "AllergyIntolerance", "Immunization"):  # so that the export has each
        other_patient.add_resource(resource_type, status="completed")
    # This encounter is the last contact.
    patient.add_resource("Encounter", status="finished", period={"start": patient.format_days_ago(2.5)})
    for change in changes:
        change(patient)
    (directory / "trial.yaml").write_text(f"include: {{name: x, {criterion}}}")
    trials = read_trials([directory / "trial.yaml"], {}, terminology)
    export_directory = write_export(directory / "export", patient.resources + other_patient.resources)
    with open_export(export_directory) as export:
        unfiltered_result, prefiltered_result = (
            PatientContext(chart.get_view(NOW), None).evaluate(trials[0].criteria[1].expression)
            for requirements in (None, collect_data_requirements(trials, NOW))
            for chart in export.iter_charts(terminology, requirements=requirements)
            if chart.patient_id == "p"
        )
    assert unfiltered_result == prefiltered_result
    return unfiltered_result


def create_concept(system, code, display="", text=""):
    return {"coding": [{"system": system, "code": code, "display": display}], "text": text}


def _to_concept(code):
    return {"text": code} if isinstance(code, str) else code


def replace_cancer(icd10, text="", days_ago=200, **fields):
    def apply_change(patient):
        lung_cancer = find_lung_cancer(patient)
        patient.add_condition(icd10, text, days_ago, id="cancer", **fields)
        patient.resources.remove(lung_cancer)

    return apply_change


def add_diagnosis(icd10, text="", days_ago=30, **fields):
    return lambda patient: patient.add_condition(icd10, text, days_ago, **fields)


def add_order(drug, days_ago=30, **fields):
    return lambda patient: patient.add_medication_request(
        "", days_ago, medicationCodeableConcept=_to_concept(drug), **fields
    )


def add_procedure(code, days_ago=10):
    return lambda patient: patient.add_resource(
        "Procedure",
        status="completed",
        code=_to_concept(code),
        performedDateTime=patient.format_days_ago(days_ago),
    )


def add_result(code, value, days_ago=20, **fields):
    """Return a function that adds an Observation to a patient.

    `value` is a string, a concept, a `(number, unit)` pair or None.
    """
    if isinstance(value, tuple):
        fields["valueQuantity"] = {"value": value[0], "unit": value[1]}
    else:
        fields["valueString" if isinstance(value, str) else "valueCodeableConcept"] = value
    return lambda patient: patient.add_observation("alt", days_ago, code=_to_concept(code), **fields)


def add_report(code, days_ago=20, **fields):
    return lambda patient: patient.add_resource(
        "DiagnosticReport",
        status="final",
        code=_to_concept(code),
        issued=patient.format_days_ago(days_ago),
        **fields,
    )


def add_visit(reason=None, days_ago=40, status="finished", **fields):
    fields["reasonCode"] = reason and [_to_concept(reason)]
    return lambda patient: patient.add_resource(
        "Encounter", status=status, period={"start": patient.format_days_ago(days_ago)}, **fields
    )
