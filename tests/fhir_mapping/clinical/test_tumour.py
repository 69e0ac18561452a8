"""Tumours and their markers as mCODE and the registries code them."""

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.chart.chart import Chart
from fhir_mapping.clinical.qualitative_results import get_latest_binary_result
from fhir_mapping.clinical.tumour.biomarkers import get_gene_variant_status, get_msi_status
from fhir_mapping.clinical.tumour.primary import find_tumour
from fhir_mapping.episodes.ici_start import build_planned_start
from fhir_mapping.features import feature_set
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.fhir.resources import Patient
from fhir_mapping.terminology.systems import ICD10, LOINC, SNOMED
from immune_cds_core.values import NOT_RECORDED, Unknown, get_known_values
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW


def get_tumour_facts(patient):
    return {
        name: fact.value
        for name, fact in get_known_values(find_tumour(build_chart_view(patient)).facts).items()
    }


def add_variant(patient, gene, result, change=None):
    coded_values = [("48018-6", gene), *([("48005-3", change)] if change else [])]
    components = [
        {"code": build_concept(LOINC, loinc), "valueCodeableConcept": {"text": text}}
        for loinc, text in coded_values
    ]
    patient.add_observation(
        "gene_variant", 300, valueCodeableConcept=build_concept(LOINC, result), component=components
    )


def test_a_gene_is_present_absent_or_untested():
    patient = make_patient()
    add_variant(patient, "KRAS", "LA9633-4", "p.G12C")
    add_variant(patient, "ALK", "LA9634-2")
    add_variant(patient, "EGFR", "LA9634-2", "p.T790M")
    patient.add_observation(
        "alt", 9, code={"text": "BRAF gene targeted mutation analysis"}, valueString="No mutation detected"
    )
    view = build_chart_view(patient)
    assert get_gene_variant_status(view, "KRAS", "MET").value == 1
    assert get_gene_variant_status(view, "ALK", "BRAF").value == 0
    assert (
        get_gene_variant_status(view, "EGFR") == get_gene_variant_status(view, "ALK", "MET") == NOT_RECORDED
    )


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("msi", "MSI-High", 1),
        ("msi", "MSI-High not detected", 0),
        ("msi", "Stable", 0),
        ("msi", "Indeterminate", None),
        ("mmr", "Loss of MLH1", 1),
        ("mmr", "Intact, no loss of expression", 0),
        ("mmr", "Positive", None),
        ("mmr", "MLH1 absent, MSH2 intact", None),
        ("mmr", "No loss of nuclear expression", 0),
        ("mmr", "Loss of MLH1 and PMS2; MSH2 and MSH6 intact", 1),
        ("mmr", "Loss of MLH1: not detected", None),
        ("hbsag", "Non-reactive", 0),
        ("hbsag", "Reactive", 1),
        ("pregnancy_test", "Equivocal", None),
    ],
)
def test_text_results(name, text, value):
    patient = make_patient()
    patient.add_observation(
        name, 400, valueString=text, **({"code": {"text": "MMR status"}} if name == "mmr" else {})
    )
    result = (
        get_msi_status(build_chart_view(patient))
        if name in ("msi", "mmr")
        else get_latest_binary_result(build_chart_view(patient), name)
    )
    assert isinstance(result, Unknown) if value is None else result.value == value


@pytest.mark.parametrize(
    ("text", "value"), [("L858R", 1), ("EGFR exon 19 deletion", 1), ("KRAS G12C", None), ("Q787Q", None)]
)
def test_an_answer_that_only_names_a_driver(text, value):
    patient = make_patient()
    patient.add_observation("alt", 9, code={"text": "EGFR mutation analysis"}, valueString=text)
    result = get_gene_variant_status(build_chart_view(patient), "EGFR")
    assert isinstance(result, Unknown) if value is None else result.value == value


def test_sites_come_from_body_sites_and_observations():
    patient = make_patient()
    lung, liver = ([build_concept(SNOMED, code)] for code in ("39607008", "10200004"))
    patient.add_condition("", "", 90, code=build_concept(SNOMED, "363346000"), bodySite=lung)
    assert get_tumour_facts(patient) == {"tumour_type": "non-small-cell lung", "tumour_group": "lung"}
    patient.add_condition("", "", 30, code=build_concept(SNOMED, "128462008"), bodySite=liver)
    site = build_concept(SNOMED, "385421009")
    patient.add_observation(
        "metastasis_site", 20, code=site, valueCodeableConcept=build_concept("urn:tnm", "OSS")
    )
    patient.add_observation("histology", 80, valueCodeableConcept=build_concept("urn:icd-o-3", "8070/3"))
    expected = {"metastatic_sites": "bone, liver", "histology": "squamous", "substage": "IV"}
    assert expected.items() <= get_tumour_facts(patient).items()


@pytest.mark.parametrize(
    ("code", "text", "substage", "sites"),
    [
        ("C34.90", "Non-small cell lung cancer metastatic to brain (CMS/HCC)", "IV", "brain"),
        ("C34.90", "Lung cancer with leptomeningeal disease", "IV", "brain"),
        ("C34.90", "Lung cancer, no brain metastases", None, None),
        ("C34.1", "Bronchialkarzinom mit Lebermetastasen", "IV", "liver"),
        ("C34.1", "Bronchialkarzinom ohne Hirnmetastasen, Stadium IIIA", "IIIA", None),
        ("C34.90", "ES-SCLC", "IV", None),
        ("C34.90", "Lung cancer, stage III vs IV", None, None),
        ("C34.90", "Lung cancer, stage IIIA/B", "IIIA", None),
        ("C50.911", "Breast cancer with axillary metastases", None, None),
        ("C53.9", "Cervical cancer, FIGO IIIC1", "IIIC1", None),
        ("C54.1", "Endometrial cancer, FIGO 2", None, None),
        ("C64.9", "Renal cell carcinoma, CKD stage 4", None, None),
        ("", "Lung cancer, r/o bone metastases", None, None),
    ],
)
def test_diagnosis_text_adds_stage_and_metastatic_sites(code, text, substage, sites):
    patient = make_patient()
    patient.add_condition("", "", 90, code={**(build_concept(ICD10, code) if code else {}), "text": text})
    tumour_facts = get_tumour_facts(patient)
    assert "tumour_type" in tumour_facts
    assert (tumour_facts.get("substage"), tumour_facts.get("metastatic_sites")) == (substage, sites)


@pytest.mark.parametrize(("suffix", "stage"), [(" A", None), ("V", None), (" V R", None), (" G", 4)])
def test_a_german_code_that_is_excluded_or_suspected(suffix, stage):
    patient = make_patient()
    patient.add_condition("C34.11", "", 90)
    code = build_concept("http://fhir.de/CodeSystem/bfarm/icd-10-gm", f"C78.7{suffix}")
    patient.add_condition("", "", 9, code={**code, "text": "Lebermetastasen"})
    assert get_tumour_facts(patient).get("stage") == stage


def test_an_earlier_cancers_stage_is_not_used():
    patient = make_patient()
    patient.add_condition("C34.11", "", 90)
    patient.add_observation("stage_group", 2000, valueCodeableConcept={"text": "Stage I"})
    assert get_tumour_facts(patient)["stage"] == 1
    patient.add_condition("Z85.46", "", 1000)
    assert "stage" not in get_tumour_facts(patient)


def compute_chest_radiotherapy(patient):
    view = build_chart_view(patient)
    name = "chest_radiotherapy"
    result = feature_set("ici").compute(view.chart, build_planned_start(view, ["nivolumab"]).episode, [name])[
        name
    ]
    return None if isinstance(result, Unknown) else result.value


@pytest.mark.parametrize(
    ("code", "site", "value"),
    [
        ("Radiation to mediastinum", None, 1),
        ("Proton therapy lung", None, 1),
        ("Bestrahlung Mamma links", None, 1),
        ("Total body irradiation", None, 1),
        ("Radiotherapy for lung cancer", None, 1),
        ("Radiotherapy", "Right upper lobe", 1),
        ("Radiotherapy", "Rib", None),
        ("Radiotherapy", "Lumbar spine", 0),
        ("Palliative RT to T6 spine and pelvis", None, None),
        (build_concept("http://www.ama-assn.org/go/cpt", "77523"), None, None),
        ("SRS to brain metastasis from lung cancer", None, 0),
        ("Whole brain radiation", None, 0),
        ("Radiation oncology follow-up", None, 0),
        ("Biopsy of rt lung", None, 0),
    ],
)
def test_whether_radiotherapy_reached_the_chest(code, site, value):
    patient = make_patient()
    code = {"text": code} if isinstance(code, str) else code
    sites = [{"text": site}] if site else []
    patient.add_resource(
        "Procedure",
        status="completed",
        performedDateTime=patient.format_days_ago(60),
        code=code,
        bodySite=sites,
    )
    assert compute_chest_radiotherapy(patient) == value


def test_radiation_pneumonitis_shows_chest_radiotherapy():
    patient = make_patient()
    patient.add_condition("J70.0", "", 90)
    assert compute_chest_radiotherapy(patient) == 1


def test_a_stage_belongs_to_the_tumour_in_its_focus():
    patient = make_patient()
    for code, stage, days_ago in [("C34.11", "Stage IIIB", 90), ("C44.91", "Stage I", 20)]:
        focus = [{"reference": f"Condition/{patient.add_condition(code, '', days_ago)['id']}"}]
        patient.add_observation("stage_group", days_ago, valueCodeableConcept={"text": stage}, focus=focus)
    assert {"stage": 3, "substage": "IIIB", "advanced_disease": 0}.items() <= get_tumour_facts(
        patient
    ).items()


def test_an_unrecognized_stage_code_is_unknown():
    patient = make_patient()
    patient.add_condition("C34.11", "", 90)
    patient.add_observation("stage_group", 9, valueCodeableConcept=build_concept(SNOMED, "1222999009"))
    assert isinstance(find_tumour(build_chart_view(patient)).facts["stage"], Unknown)


def test_results_by_name_and_inside_reports():
    patient = make_patient()
    patient.add_measurement("alt", 260, 3, code={"text": "ALT (SGPT)"})
    patient.add_measurement("albumin", 3, 3, code={"text": "Albumin"})
    patient.add_measurement("sodium", 20, 3, code={"text": "Sodium"}, specimen={"display": "Urine"})
    patient.add_observation("albumin", 3, code={"text": "Platelet estimate"}, valueString="Adequate")
    contained = patient.add_measurement("tsh", 48, 3, effectiveDateTime=None)
    patient.resources.remove(contained)
    patient.add_resource(
        "DiagnosticReport",
        status="final",
        effectiveDateTime=patient.format_days_ago(3),
        contained=[contained],
    )
    query_results = map(
        build_chart_view(patient).get_measurements, ("alt", "albumin", "sodium", "tsh", "platelets")
    )
    result = [
        ([measurement.value for measurement in query_result.records], len(query_result.gaps))
        for query_result in query_results
    ]
    assert result == [([260], 0), ([], 1), ([], 0), ([48], 0), ([], 0)]


def test_any_coding_gives_the_status_and_an_identifier_the_subject():
    patient = make_patient()
    patient.patient["identifier"] = [{"system": "urn:mrn", "value": "A"}]
    patient.add_condition(
        "K50.90", "", 9, verificationStatus={"coding": [{"code": "7"}, {"code": "refuted"}]}
    )
    for number, value in (("A", 30), ("B", 300)):
        patient.add_measurement(
            "alt", value, 3, subject={"identifier": {"system": "urn:mrn", "value": number}}
        )
    view = build_chart_view(patient)
    assert not view.get_diagnoses().records and [
        measurement.value for measurement in view.get_measurements("alt").records
    ] == [30]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jenny-m", {"tumour_type": "breast", "substage": "IIIC", "chest_radiotherapy": 1}),
        ("eve-anyperson", {"tumour_type": "breast", "substage": "IIIC"}),
        ("adam-everyman", {"histology": "leukaemia", "liver_metastases": 1}),
        ("adam-anyperson", {"msi_high": 1, "tmb": 57.1, "alk_variant": 1, "braf_variant": 0}),
        ("john-anyperson", {"histology": "adenocarcinoma", "stage": 4, "metastatic_sites": "brain"}),
        ("brian-l", {"histology": "leukaemia", "earlier_systemic_therapy": 1}),
    ],
)
def test_mcodes_example_patients(data_directory, name, expected):
    bundle_entries = flatten_entries(
        decode_resource((data_directory / f"fhir/mcode-4/assembled-{name}.json").read_bytes())
    )
    chart = Chart(
        bundle_entries,
        next(entry.resource.id for entry in bundle_entries if isinstance(entry.resource, Patient)),
    )
    episode = build_planned_start(chart.get_view(NOW), ["nivolumab"]).episode
    features = get_known_values(feature_set("ici").compute(chart, episode, expected))
    assert {name: feature.value for name, feature in features.items()} == expected
