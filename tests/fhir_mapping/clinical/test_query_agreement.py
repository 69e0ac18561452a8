"""On any chart, a card's features and a trial's criteria give the same answer to the same question."""

import random
from collections import defaultdict

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.features import Episode, feature_set
from immune_cds_core.expressions import FeatureCondition
from model_artifacts.rules import Rule
from tests.charts import build_chart, make_patient
from tests.serving import NOW
from trial_matching.criteria.predicate import PatientContext
from trial_matching.trial.definition import read_trials

CHART_COUNT = 600
FEATURES = feature_set("ici", "ici_dose", "ici_course")
PRESENT = {"at_least": 1}
# Each feature, the bounds that a rule would put on it, and the criterion that asks the same.
QUESTIONS = {
    "copd": (PRESENT, "condition: copd"),
    "hepatitis_c_or_hiv": (PRESENT, "condition: [hepatitis_c, hiv], active: true"),
    "pregnancy": (PRESENT, "condition: pregnancy, active: true, within_days: 280"),
    "immunosuppressant": (PRESENT, "medication: immunosuppressant, active: true"),
    "recent_immunosuppressant": (PRESENT, "medication: immunosuppressant, within_days: 60"),
    "prednisone_daily": ({"above": 10}, "medication: corticosteroid, daily_dose: {above: 10}"),
    "chest_radiotherapy": (PRESENT, "procedure: chest_radiotherapy"),
    "ici_allergy": (PRESENT, "allergy: ici"),
    "severe_ici_allergy": (PRESENT, "allergy: ici, severe: true"),
    "albumin": ({"below": 3}, "observation: albumin, below: 3, unit: g/dL, within_days: 120"),
    "creatinine_ratio": ({"above": 1.5}, "observation: creatinine, above: 1.5, unit: ULN, within_days: 90"),
    "creatinine_clearance": (
        {"below": 50},
        "observation: creatinine_clearance, below: 50, unit: mL/min, within_days: 60",
    ),
    "ecog": ({"at_least": 2}, "observation: ecog, min: 2, within_days: 120"),
    "hbsag": (PRESENT, "observation: hbsag, result: positive"),
}
UNNAMED_CODE = {"coding": [{"system": "urn:local", "code": "x1"}]}


def choose_date(rng, patient):
    """Return a timestamp, a month, a year or no date, near the edges of the windows."""
    timestamp = patient.format_days_ago(rng.choice([0.5, 3, 40, 59, 61, 89, 91, 119, 121, 279, 281, 900]))
    return rng.choice([timestamp] * 5 + [timestamp[:7], timestamp[:4], None])


def add_diagnosis(rng, patient):
    code, text = rng.choice(
        [
            ("J44.9", "COPD"),
            ("B18.2", "Hepatitis C"),
            ("Z33.1", "Pregnancy"),
            ("Z92.3", "History of irradiation"),
            ("J70.0", "Radiation pneumonitis"),
            ("I10", "Hypertension"),
        ]
    )
    date = choose_date(rng, patient)
    condition = patient.add_condition(code, text, 0, onsetDateTime=date, recordedDate=date)
    condition |= rng.choice(
        [
            {},
            {},
            {"clinicalStatus": build_concept("", "resolved")},
            {"verificationStatus": build_concept("", rng.choice(["provisional", "refuted"]))},
            {"code": UNNAMED_CODE},
            {"code": {"text": "reviewed at the clinic, " * 20 + text}},
        ]
    )


def add_drug(rng, patient):
    drug = rng.choice([{"text": "tacrolimus"}, {"text": "prednisone"}, {"text": "lisinopril"}, UNNAMED_CODE])
    date = choose_date(rng, patient)
    dosage = {"text": rng.choice(["5 mg daily", "40 mg daily", "as directed"])}
    fields = rng.choice(
        [
            {
                "resourceType": "MedicationRequest",
                "intent": "order",
                "authoredOn": date,
                "dosageInstruction": [dosage],
            },
            {"resourceType": "MedicationStatement", "effectiveDateTime": date, "dosage": [dosage]},
            {"resourceType": "MedicationAdministration", "effectiveDateTime": date},
        ]
    )
    status = rng.choice(["active", "active", "completed", "stopped", "on-hold"])
    patient.add_resource(fields.pop("resourceType"), status=status, medicationCodeableConcept=drug, **fields)


def add_procedure(rng, patient):
    texts = ["Radiotherapy to the lung", "Radiotherapy", "Scan before chest radiotherapy", "Colonoscopy"]
    code = rng.choice([*({"text": text} for text in texts), UNNAMED_CODE])
    patient.add_resource(
        "Procedure", status="completed", code=code, performedDateTime=choose_date(rng, patient)
    )


def add_allergy(rng, patient):
    substance = rng.choice(["nivolumab", "penicillin", "monoclonal antibodies"])
    patient.add_resource(
        "AllergyIntolerance", code={"text": substance}, criticality=rng.choice(["high", "low", None])
    )


def add_measurement(rng, patient):
    name, values = rng.choice(
        [
            ("albumin", [2.5, 3, 4]),
            ("creatinine", [0.7, 1.5, 3]),
            ("weight", [50, 90]),
            ("ecog", [0, 2]),
            ("karnofsky", [50, 90]),
        ]
    )
    observation = patient.add_measurement(
        name, rng.choice(values), 0, effectiveDateTime=choose_date(rng, patient)
    )
    if name in ("albumin", "creatinine"):
        observation["valueQuantity"] |= rng.choice([{}, {}, {"comparator": "<"}, {"comparator": ">"}])
        observation["referenceRange"] = [{"high": {"value": 5 if name == "albumin" else 1}}]


def add_serology(rng, patient):
    value = rng.choice([{"text": "Reactive"}, {"text": "Negative"}, {"text": "Equivocal"}])
    patient.add_observation(
        "hbsag", 0, effectiveDateTime=choose_date(rng, patient), valueCodeableConcept=value
    )


def generate_chart(seed):
    rng = random.Random(seed)
    patient = make_patient()
    add_functions = [
        add_diagnosis,
        add_drug,
        add_procedure,
        add_allergy,
        add_serology,
        *[add_measurement] * 3,
    ]
    for add_record in rng.choices(add_functions, k=rng.randint(0, 12)):
        add_record(rng, patient)
    failed_keys = rng.choice([()] * 6 + [("conditions",), ("labs",), ("medications",)])
    return build_chart(patient, failed_keys)


@pytest.fixture(scope="module")
def seeds_by_answers(tmp_path_factory):
    """Return, for each feature and each pair of (rule's answer, criterion's answer), the charts' seeds."""
    path = tmp_path_factory.mktemp("trial") / "trial.yaml"
    lines = [f"  - {{name: {name}, {criterion}}}" for name, (_, criterion) in QUESTIONS.items()]
    path.write_text("\n".join(["include:", *lines]))
    [trial] = read_trials([path], {}, STANDARD_TERMINOLOGY)
    seeds = defaultdict(lambda: defaultdict(list))
    for seed in range(CHART_COUNT):
        chart = generate_chart(seed)
        features = FEATURES.compute(chart, Episode(NOW, NOW), QUESTIONS)
        patient = PatientContext(chart.get_view(NOW), None)
        for criterion in trial.criteria[1:]:
            condition = FeatureCondition(criterion.name, **QUESTIONS[criterion.name][0])
            rule = Rule(id="x", service="x", kind="safety", text="x", paths=((condition,),))
            answers = (rule.evaluate(features).is_met, patient.evaluate(criterion.expression).is_met)
            seeds[criterion.name][answers].append(seed)
    return seeds


@pytest.mark.parametrize("feature", QUESTIONS)
def test_a_rule_gives_every_answer_that_a_criterion_is_sure_of(seeds_by_answers, feature):
    """A criterion is stricter, so it may be unknown where a rule is not."""
    decided = {
        answers: seeds for answers, seeds in seeds_by_answers[feature].items() if answers[1] is not None
    }
    assert decided.keys() == {(True, True), (False, False)}, {
        answers: seeds[:3] for answers, seeds in decided.items()
    }
