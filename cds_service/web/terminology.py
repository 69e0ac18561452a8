"""The CodeSystems that the service publishes, for concepts with no standard code."""

from typing import Any

import flask

from cds_service.web.context import build_json_response
from fhir_mapping.terminology.concepts import ANALYTES, NEUROLOGY
from fhir_mapping.terminology.systems import CYTOKINE_PANEL, NEUROTOXICITY

routes = flask.Blueprint("terminology", __name__)


@routes.get("/fhir/CodeSystem/cytokine-panel")
def get_cytokine_code_system() -> flask.Response:
    concepts = [
        {
            "code": code,
            "display": analyte.label,
            "definition": f"{analyte.label}, mass per volume of serum or plasma",
        }
        | ({"designation": [{"value": name} for name in analyte.synonyms]} if analyte.synonyms else {})
        for code, analyte in ANALYTES.items()
    ]
    return _build_code_system_response(CYTOKINE_PANEL, "Analytes of the 48-plex cytokine panel", concepts)


@routes.get("/fhir/CodeSystem/neurotoxicity")
def get_neurotoxicity_code_system() -> flask.Response:
    value_descriptions = {None: "present or absent", "{score}": "as a whole number", "Hz": "in Hz"}
    concepts = [
        {
            "code": code,
            "display": concept.label,
            "definition": f"{concept.label}, {value_descriptions[concept.unit]}",
        }
        for code, concept in NEUROLOGY.items()
    ]
    return _build_code_system_response(
        NEUROTOXICITY, "EEG findings and bedside scores of neurotoxicity", concepts
    )


def _build_code_system_response(url: str, title: str, concepts: list[Any]) -> flask.Response:
    name = url.rpartition(":")[2]
    code_system = {
        "resourceType": "CodeSystem",
        "id": name,
        "url": url,
        "version": "1",
        "name": name.title().replace("-", ""),
        "title": title,
        "status": "active",
        "caseSensitive": True,
        "content": "complete",
        "count": len(concepts),
        "concept": concepts,
    }
    return build_json_response(code_system, mimetype="application/fhir+json")
