"""Loading of a patient's chart from prefetch data and from the EHR's FHIR server."""
