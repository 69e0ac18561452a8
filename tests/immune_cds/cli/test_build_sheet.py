"""The build sheet requires only what Epic offers."""

from click.testing import CliRunner

from immune_cds.cli.main import main


def test_drug_records_other_than_orders_are_optional():
    sheet = CliRunner().invoke(main, ["build-sheet", "ici-monitor"]).output
    required_apis = sheet[sheet.index("APIs to authorise") : sheet.index("Optional APIs")]
    required_prefetch = sheet[sheet.index("Needed prefetch") : sheet.index("Optional prefetch")]
    for section in (required_apis, required_prefetch):
        assert "MedicationRequest" in section and "MedicationStatement" not in section
    assert "MedicationStatement.Search" in sheet and "safety_tests_1" in required_prefetch


def test_discovery_offers_the_safety_test_keys(service):
    services = service.get("/cds-services").json["services"]
    service_ids = {entry["id"] for entry in services if "safety_tests_1" in entry["prefetch"]}
    assert service_ids == {"ici-risk", "ici-monitor"}
