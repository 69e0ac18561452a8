"""Twelve real protocols as trial files, and the shipped examples."""

import re
from collections import Counter
from pathlib import Path

import pytest

from cds_service.demo.fhir import SimulatedPatient, build_concept
from fhir_mapping.bulk.export import open_export
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.terminology.systems import LOINC
from immune_cds_core.expressions import list_leaves
from tests.exports import run_prescreen, write_export
from tests.serving import NOW
from trial_matching.criteria.predicate import ManualPredicate, PatientContext
from trial_matching.screening import collect_data_requirements
from trial_matching.trial.criterion_parser import CRITERION_KEYS
from trial_matching.trial.definition import read_trials

ROOT = Path(__file__).parents[3]
PROTOCOLS = sorted(ROOT.glob("tests/trials/*.yaml"))


@pytest.fixture(scope="module")
def trials():
    return read_trials(PROTOCOLS, {}, STANDARD_TERMINOLOGY)


def test_documented_criterion_counts_match_the_twelve_protocols(trials):
    """A comment in a file marks each criterion that a chart could answer and the file leaves to a person."""
    category_counts = Counter()
    for path, trial in zip(PROTOCOLS, trials, strict=True):
        predicates = {
            criterion.name: criterion.expression for criterion in (*trial.criteria, *trial.manual_checks)
        }
        for text in re.split(r"(?m)^  - ", path.read_text())[1:]:
            predicate = predicates[re.match(r"\{?name: ([^,\n]+)", text)[1]]
            has_manual_check = any(isinstance(node, ManualPredicate) for node in list_leaves(predicate))
            if "# a chart could answer" in text:
                assert has_manual_check
                category_counts["missed"] += 1
            elif isinstance(predicate, ManualPredicate):
                category_counts["judged"] += 1
            else:
                category_counts["narrowed" if has_manual_check else "stated"] += 1
    page = (ROOT / "docs/prescreening.md").read_text().partition("## Twelve real protocols")[2]
    counts = [int(count) for count in re.findall(r"(?m)\| (\d+) \|$", page)[:4]]
    assert len(trials) == 12
    assert counts == [category_counts[category] for category in ("stated", "narrowed", "missed", "judged")]


@pytest.mark.parametrize("name", ["mcode-4", "synthea-lung-cancer", "bulk-smart-10"])
def test_the_index_drops_nothing_that_a_protocol_reads_in_public_data(data_directory, trials, name):
    predicates = {criterion.expression for trial in trials for criterion in trial.criteria}

    def evaluate_all(charts):
        patients = {chart.patient_id: PatientContext(chart.get_view(NOW), None) for chart in charts}
        return {name: list(map(patient.evaluate, predicates)) for name, patient in patients.items()}

    with open_export(data_directory / "fhir" / name) as export:
        assert evaluate_all(
            export.iter_charts(requirements=collect_data_requirements(trials, NOW))
        ) == evaluate_all(export.iter_charts())


def make_trial_patient(name, code="C34.1", text="Adenocarcinoma of lung", stage="IV", ecog=1, alt=25):
    patient = SimulatedPatient(name, name, "male", 58, NOW)
    patient.add_condition(code, text, 60, stage=stage and [{"summary": {"text": f"Stage {stage}"}}])
    patient.add_medication_request("atorvastatin", 300)
    patient.add_measurements(4, neutrophils=3.1, creatinine=1.1, **({} if ecog is None else {"ecog": ecog}))
    patient.add_measurement("alt", alt, 4, referenceRange=[{"high": {"value": 40}}])
    return patient


def get_verdicts(directory, example, patients):
    export = write_export(
        directory / "export", [resource for patient in patients for resource in patient.resources]
    )
    rows = run_prescreen(directory, export, (ROOT / f"examples/trials/{example}.yaml").read_text()).values()
    # The verdict, and the first criterion among its reasons.
    return {row["patient"]: (row["status"], re.split(r":| \(", row["reasons"])[0]) for row in rows}


def test_the_first_line_lung_example(tmp_path):
    names = ["ideal", "adjuvant", "low", "high", "egfr", "hbv", "treated", "second"]
    patients = {name: make_trial_patient(name) for name in names}
    patients["adjuvant"].add_medication_request("cisplatin", 1100)
    for name, dose_mg in (("low", 5), ("high", 60)):
        patients[name].add_medication_request(
            "prednisone", 5, status="active", dosageInstruction=[{"text": f"{dose_mg} mg daily"}]
        )
    patients["egfr"].add_observation(
        "gene_variant", 20, code=build_concept(LOINC, "69548-6", "EGFR"), valueString="Present"
    )
    patients["hbv"].add_observation("hbsag", 5, valueString="Positive")
    patients["treated"].add_medication_request("lazertinib", 20)
    patients["second"].add_condition("C61", "Prostate cancer", 300)
    liver = make_trial_patient("liver", alt=160)
    liver.add_condition("C78.7", "", 60)
    others = [
        make_trial_patient("squamous", text="Squamous cell carcinoma"),
        make_trial_patient("untyped", text="Lung cancer"),
    ]
    others += [
        make_trial_patient("unstaged", stage=None),
        make_trial_patient("unscored", ecog=None),
        make_trial_patient("alt", alt=160),
    ]
    assert get_verdicts(tmp_path, "lung-first-line", [*patients.values(), liver, *others]) == {
        **dict.fromkeys(["ideal", "adjuvant", "low", "liver"], ("eligible", "alive")),
        "high": ("ineligible", "high-dose steroids"),
        "egfr": ("ineligible", "driver variant"),
        "hbv": ("ineligible", "viral infection"),
        "treated": ("ineligible", "untreated"),
        "second": ("ineligible", "other cancer"),
        "squamous": ("ineligible", "not squamous"),
        "alt": ("ineligible", "liver"),
        "untyped": ("unknown", "lung cancer"),
        "unstaged": ("unknown", "advanced"),
        "unscored": ("unknown", "ECOG"),
    }


def test_the_every_key_example_uses_every_key(tmp_path):
    text = (ROOT / "examples/trials/every-key.yaml").read_text()
    assert set(CRITERION_KEYS) <= set(re.findall(r"(\w+):\s", text))
    assert get_verdicts(tmp_path, "every-key", [make_trial_patient("p", ecog=None)])["p"][0] == "unknown"


def test_the_melanoma_example(tmp_path):
    stages = {"recurrent": "IIB", "resected": "IIIA", "brain": "IV", "operated": "IV"}
    recurrent, _, brain, operated = patients = [
        make_trial_patient(name, "C43.5", "Melanoma", stage) for name, stage in stages.items()
    ]
    recurrent.add_condition("C78.0", "", 20)
    brain.add_condition("C79.31", "", 20)
    operated.add_resource(
        "Procedure",
        status="completed",
        code={"text": "Excision"},
        performedDateTime=operated.format_days_ago(9),
    )
    assert get_verdicts(tmp_path, "melanoma-advanced", patients) == {
        "recurrent": ("eligible", "alive"),
        "resected": ("ineligible", "metastatic"),
        "brain": ("ineligible", "brain metastases"),
        "operated": ("unknown", "major surgery"),
    }


def test_the_kidney_example(tmp_path):
    patients = [make_trial_patient(name, "C64.9", "Renal cell carcinoma") for name in ("worse", "stable")]
    for patient in patients:
        patient.add_medication_request("nivolumab", 40)
        patient.add_observation("disease_status", 9, valueString=patient.id)
        patient.add_measurements(4, calcium=9.5, albumin=3.5, inr=1.1)
        patient.add_resource("AllergyIntolerance", code={"text": "Latex"})
        patient.add_resource(
            "Immunization", status="completed", occurrenceDateTime=patient.format_days_ago(200)
        )
    assert get_verdicts(tmp_path, "kidney-after-immunotherapy", patients) == {
        "worse": ("eligible", "alive"),
        "stable": ("ineligible", "progressing"),
    }
