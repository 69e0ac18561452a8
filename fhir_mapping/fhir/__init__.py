"""FHIR R4 JSON as typed resources."""
