"""The peer: a HealthChain service that maps the same requests and explains the same kind of model.

It runs in its own environment. It reads the same tests as we do, and syncs an audit row for each card. Its
models are fitted to noise, since only their cost matters. It converts no units and applies no rules.
"""

import json
import sqlite3
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import numpy as np
import shap
import uvicorn
from healthchain.fhir import calculate_age_from_birthdate, prefetch_to_bundle
from healthchain.gateway import CDSHooksService, HealthChainAPI
from healthchain.models.requests.cdsrequest import CDSRequest
from healthchain.models.responses.cdsresponse import Card, CDSResponse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

INPUT_COUNT = 6  # of each model, as in benchmarks/forests.py


def fit_model(family, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2000, INPUT_COUNT))
    y = rng.random(2000) < 0.3
    if family == "linear":
        model = LogisticRegression().fit(x, y)
        return model, shap.LinearExplainer(model, x[:100])
    model = RandomForestClassifier(100, max_depth=4, random_state=seed).fit(x, y)
    return model, shap.TreeExplainer(model)


def extract_features(prefetch, tests_by_code):
    """Return the age and the latest value of each test. HealthChain leaves this step to its user."""
    latest_results = {}
    for entry in prefetch_to_bundle(prefetch)["entry"]:
        resource = entry["resource"]
        if resource["resourceType"] == "Patient":
            age = calculate_age_from_birthdate(resource["birthDate"])
        elif "valueQuantity" in resource and resource["status"] != "entered-in-error":
            for coding in resource["code"].get("coding", ()):
                if name := tests_by_code.get(coding["code"]):
                    time = datetime.fromisoformat(resource["effectiveDateTime"])
                    if name not in latest_results or time > latest_results[name][0]:
                        latest_results[name] = time, resource["valueQuantity"]["value"]
    return {"age": age} | {name: value for name, (_, value) in latest_results.items()}


def build_card(values, models):
    names = list(values)[:INPUT_COUNT]
    row = np.array([[values[name] for name in names]], float)
    lines = []
    for model, explainer in models:
        top_indices = np.argsort(-abs(explainer.shap_values(row).reshape(INPUT_COUNT, -1)[:, -1]))[:3]
        lines.append(f"{model.predict_proba(row)[0, 1]:.0%}: {', '.join(names[i] for i in top_indices)}")
    lines += [f"{name}: {value}" for name, value in values.items()]
    return Card(summary="Risks", detail="\n".join(lines), indicator="info", source={"label": "peer"})


class PeerAuditLog:
    """An audit table in SQLite, with the same durability settings as the project's."""

    def __init__(self, path):
        self.database = sqlite3.connect(path, check_same_thread=False)
        self.lock = threading.Lock()
        self.database.executescript("""
            PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;
            CREATE TABLE cards (uuid TEXT PRIMARY KEY, recorded TEXT, patient TEXT, card TEXT, inputs TEXT);
            CREATE INDEX by_patient ON cards (patient, recorded);
        """)

    def add_card(self, patient_id, card, values):
        row = (
            str(uuid4()),
            datetime.now(UTC).isoformat(),
            patient_id,
            card.model_dump_json(),
            json.dumps(values),
        )
        with self.lock, self.database:
            self.database.execute("INSERT INTO cards VALUES (?, ?, ?, ?, ?)", row)


def run_server(port, family, directory):
    models = [fit_model(family, seed) for seed in range(4)]
    tests_by_code = json.loads((directory / "tests.json").read_text())
    audit = PeerAuditLog(directory / "peer.db")
    # A HealthChain service has one handler for each hook.
    hooks = CDSHooksService()

    def build_response(request, service, models):
        values = extract_features(request.prefetch, tests_by_code[service])
        card = build_card(values, models)
        audit.add_card(request.context.patientId, card, values)
        return CDSResponse(cards=[card])

    @hooks.hook("order-sign", id="ici-risk")
    def handle_ici(request: CDSRequest) -> CDSResponse:
        return build_response(request, "ici-risk", models)

    @hooks.hook("patient-view", id="covid-risk")
    def handle_covid(request: CDSRequest) -> CDSResponse:
        conditions = request.prefetch["conditions"].get("entry", [])
        has_covid = any(
            entry["resource"]["code"]["coding"][0]["code"] in ("U07.1", "J12.82") for entry in conditions
        )
        return build_response(request, "covid-risk", models[:2]) if has_covid else CDSResponse(cards=[])

    app = HealthChainAPI(enable_events=False)
    app.register_service(hooks)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    run_server(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
