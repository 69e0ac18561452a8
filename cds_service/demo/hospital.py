"""A simulated hospital in silent mode, with lower mortality than the shipped model predicts."""

import math
import random
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from cds_service.demo.fhir import Json, SimulatedPatient, build_bundle
from cds_service.settings import ServerOptions, Settings, build_open_client
from cds_service.web.app import create_app
from immune_cds_core.errors import SetupError
from immune_cds_core.values import Known
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model

ODDS_RATIO = 0.3  # of death within a year, relative to the shipped model
LOST_TO_FOLLOW_UP_RATE = 0.1  # within the first year
UNTESTED_RATE = 0.08  # the fraction of patients with no recent blood tests
MAX_FOLLOW_UP_DAYS = 800

_TUMOURS = (
    ("non-small-cell lung", "C34.90", "Adenocarcinoma of the lung"),
    ("melanoma", "C43.9", "Melanoma"),
    ("renal", "C64.9", "Renal cell carcinoma"),
)


def simulate_year(
    year: int, patient_count: int, output_directory: Path, model_directory: Path | None, today: datetime
) -> None:
    """Send each patient's first order to the service, and write the outcomes to the export."""
    export_directory = output_directory / "export"
    if (export_directory / f"Patient.{year}.ndjson").exists():
        raise SetupError(f"{output_directory} already contains an export for the year {year}.")
    export_directory.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        public_url="http://localhost",
        database=f"sqlite:///{output_directory / 'simulated.db'}",
        models=str(model_directory) if model_directory else None,
        silent=("ici-risk",),
    )
    app = create_app(settings, ServerOptions(open_client=build_open_client()))
    service = app.extensions["immune-cds"]
    client = app.test_client()
    shipped_model = Catalog().models["ici-death-1y"]
    rng = random.Random(year)
    resources_by_type: dict[str, list[Json]] = defaultdict(list)
    label_lines = [] if (output_directory / "labels.csv").exists() else ["patient,death,date\n"]
    for index in range(patient_count):
        index_time = datetime(year, 1, 1, 9, tzinfo=UTC) + timedelta(365 * index // patient_count)
        patient, risk = _simulate_patient(f"simulated-{year}-{index}", index_time, shipped_model, rng)
        if index == 0:
            bundle = build_bundle(patient.resources, "collection")
            (output_directory / "patient.json").write_bytes(msgspec.json.encode(bundle))
        options = msgspec.structs.replace(service.options, as_of=index_time)
        app.extensions["immune-cds"] = replace(service, options=options)
        request = patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")])
        if (response := client.post("/cds-services/ici-risk", json=request)).status_code != 200:
            raise SetupError(f"The service answered {response.status_code}: {response.text}")
        follow_up_days = min(MAX_FOLLOW_UP_DAYS, (today - index_time).days)
        label_lines.append(_simulate_follow_up(patient, risk, follow_up_days, rng))
        for resource in patient.resources:
            resources_by_type[resource["resourceType"]].append(resource)
    service.store.engine.dispose()
    for resource_type, resources in resources_by_type.items():
        path = export_directory / f"{resource_type}.{year}.ndjson"
        path.write_bytes(msgspec.json.Encoder().encode_lines(resources))
    with (output_directory / "labels.csv").open("a", encoding="utf-8") as file:
        file.writelines(label_lines)


def _simulate_patient(
    patient_id: str, index_time: datetime, model: Model, rng: random.Random
) -> tuple[SimulatedPatient, float]:
    """Return a random patient and their true risk of death within a year."""
    age = rng.randint(35, 85)
    tumour, code, text = rng.choice(_TUMOURS)
    patient = SimulatedPatient(patient_id, "Pat", rng.choice(["female", "male"]), age, index_time)
    patient.add_condition(code, text, 200)
    patient.add_condition("C79.51", "Bone metastases", 30)
    if rng.random() < 0.04:
        patient.add_condition("J84.10", "Pulmonary fibrosis", 400)
    albumin = round(rng.triangular(2.3, 5, 3.9), 1)
    nlr = round(rng.lognormvariate(1.5, 0.6), 1)
    hemoglobin = round(rng.triangular(8, 16, 12.5), 1)
    if rng.random() > UNTESTED_RATE:
        patient.add_measurements(3, albumin=albumin, neutrophils=round(1.2 * nlr, 2), lymphocytes=1.2)
        patient.add_measurements(3, hemoglobin=hemoglobin, ecog=1)
    values = {"age": age, "albumin": albumin, "nlr": nlr, "hemoglobin": hemoglobin, "ecog": 1}
    row = model.build_input_row(
        {name: Known(value) for name, value in values.items()}
        | {"tumour_type": Known(tumour), "earlier_systemic_therapy": Known(0)}
    )
    predicted_risk = float(model.run_graph([row])[0][0, 0])
    return patient, ODDS_RATIO * predicted_risk / (ODDS_RATIO * predicted_risk + 1 - predicted_risk)


def _simulate_follow_up(
    patient: SimulatedPatient, risk: float, follow_up_days: int, rng: random.Random
) -> str:
    """Record the treatment and the death or last contact, and return the line for labels.csv."""
    death_day = math.ceil(rng.expovariate(-math.log1p(-risk) / 365))
    last_contact_day = follow_up_days
    if rng.random() < LOST_TO_FOLLOW_UP_RATE:
        last_contact_day = min(follow_up_days, rng.randint(1, 365))
    patient.add_medication_request("pembrolizumab", 0)
    if death_day <= last_contact_day:
        patient.patient["deceasedDateTime"] = patient.format_days_ago(-death_day)
        return f"{patient.id},yes,{patient.format_days_ago(-death_day)}\n"
    patient.add_measurements(-last_contact_day, hemoglobin=12)
    return f"{patient.id},no,{patient.format_days_ago(-last_contact_day)}\n"
