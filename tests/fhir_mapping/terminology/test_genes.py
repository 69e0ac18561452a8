"""The cards' variant features read aliases and derived significances as prescreening does."""

import msgspec
import pytest

from cds_service.demo.fhir import build_bundle, build_concept
from fhir_mapping.chart.chart import Chart
from fhir_mapping.clinical.tumour.biomarkers import get_gene_variant_status
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.terminology.genes import find_gene_symbols
from fhir_mapping.terminology.systems import LOINC
from immune_cds_core.values import Unknown
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW


def add_variant(patient, gene):
    component = {"code": build_concept(LOINC, "48018-6"), "valueString": gene}
    return patient.add_observation("gene_variant", 30, valueString="Present", component=[component])


def add_benign_implication(patient, reference):
    component = {
        "code": build_concept(LOINC, "53037-8"),
        "valueCodeableConcept": build_concept(LOINC, "LA6675-8"),
    }
    code = build_concept("urn:genomics", "diagnostic-implication")
    return patient.add_observation(
        "alt", 30, code=code, derivedFrom=[{"reference": reference}], component=[component]
    )


@pytest.mark.parametrize(("alias", "symbol"), [("K-ras", "KRAS"), ("B-RAF", "BRAF"), ("ERBB1", "EGFR")])
def test_alias_is_read_as_its_symbol(alias, symbol):
    patient = make_patient()
    add_variant(patient, alias)
    assert get_gene_variant_status(build_chart_view(patient), symbol).value == 1


def test_ordinary_words_are_not_symbols():
    assert find_gene_symbols("She met her 2 sisters; eGFR 60").isdisjoint({"MET", "ERBB2", "EGFR"})


def test_implication_refers_to_a_full_url():
    patient = make_patient()
    add_variant(patient, "EGFR")
    add_benign_implication(patient, "urn:uuid:0a1b")
    document = build_bundle(patient.resources)
    document["entry"][1]["fullUrl"] = "urn:uuid:0a1b"
    chart = Chart(flatten_entries(decode_resource(msgspec.json.encode(document))), patient.id)
    assert isinstance(get_gene_variant_status(chart.get_view(NOW), "EGFR"), Unknown)


def test_implication_refers_to_a_contained_variant():
    patient = make_patient()
    variant = add_variant(patient, "EGFR")
    implication = add_benign_implication(patient, f"#{variant['id']}")
    patient.resources.remove(variant)
    patient.resources.remove(implication)
    patient.add_resource("DiagnosticReport", status="final", contained=[variant, implication])
    assert isinstance(get_gene_variant_status(build_chart_view(patient), "EGFR"), Unknown)
