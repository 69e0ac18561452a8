"""Reading of a Bulk FHIR export, one chart at a time."""
