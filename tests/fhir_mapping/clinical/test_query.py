"""How a card and a trial each treat possible evidence."""

import pytest

from fhir_mapping.features import Episode, feature_set
from tests.charts import build_chart, make_patient
from tests.prescreening import add_diagnosis, add_order, evaluate_criterion
from tests.serving import NOW

FEATURES = feature_set("ici", "ici_dose", "ici_course")
UNNAMED_CODE = {"coding": [{"system": "urn:local", "code": "x1"}]}
PROVISIONAL = {"verificationStatus": {"coding": [{"code": "provisional"}]}}
RECENT_DRUG = ("recent_immunosuppressant", "medication: immunosuppressant, within_days: 60")
CHEST_RADIOTHERAPY = ("chest_radiotherapy", "procedure: chest_radiotherapy")
ALLERGY = ("ici_allergy", "allergy: ici")


def add_allergy(text, **fields):
    return lambda patient: patient.add_resource("AllergyIntolerance", code={"text": text}, **fields)


@pytest.mark.parametrize(
    ("question", "change", "feature_value", "is_met"),
    [
        (RECENT_DRUG, add_order("tacrolimus", 30), 1, True),
        (RECENT_DRUG, add_order("tacrolimus", 90), 0, False),
        (RECENT_DRUG, add_order("tacrolimus", 30, status="on-hold"), 0, None),
        (RECENT_DRUG, add_order("tacrolimus", 90, status="active"), 0, None),
        (RECENT_DRUG, add_order(UNNAMED_CODE, 90, status="active"), None, None),
        (RECENT_DRUG, add_order("tacrolimus", 30, authoredOn="2026"), None, None),
        (CHEST_RADIOTHERAPY, add_diagnosis("J70.0"), 1, True),
        (CHEST_RADIOTHERAPY, add_diagnosis("J70.0", **PROVISIONAL), 1, None),
        (CHEST_RADIOTHERAPY, add_diagnosis("Z92.3"), None, None),
        (ALLERGY, add_allergy("nivolumab"), 1, True),
        (ALLERGY, add_allergy("monoclonal antibodies"), None, None),
        (ALLERGY, add_allergy("monoclonal antibodies", criticality=[5]), None, None),
        (ALLERGY, add_allergy("peanut", criticality=[5]), 0, False),
        (
            ("pregnancy", "condition: pregnancy, within_days: 280"),
            add_diagnosis("Z33.1", onsetDateTime="2026", recordedDate="2026"),
            1,
            None,
        ),
    ],
)
def test_each_caller_applies_its_policy(tmp_path, question, change, feature_value, is_met):
    name, criterion = question
    patient = make_patient()
    change(patient)
    known = FEATURES.compute(build_chart(patient), Episode(NOW, NOW), [name])[name].known
    assert (known and known.value) == feature_value
    assert evaluate_criterion(tmp_path, criterion, change).is_met is is_met
