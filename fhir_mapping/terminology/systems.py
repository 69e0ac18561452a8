"""Code systems, by the URIs and OIDs that name them."""

from immune_cds_core.caching import cache_with_size_limit

CYTOKINE_PANEL = "urn:immune-cds:cytokine-panel"  # project-defined: most analytes have no LOINC code
NEUROTOXICITY = "urn:immune-cds:neurotoxicity"  # project-defined: EEG findings, ICE score and ICANS grade
LOINC = "http://loinc.org"
SNOMED = "http://snomed.info/sct"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
UCUM = "http://unitsofmeasure.org"
ICD10 = "http://hl7.org/fhir/sid/icd-10-cm"

_HL7_OID = "2.16.840.1.113883.6."
_STANDARDS_BY_OID = {
    "1": "loinc",
    "96": "snomed",
    "88": "rxnorm",
    "73": "atc",
    "285": "hcpcs",
    "14": "hcpcs",
    "12": "cpt",
    "90": "icd10",
    "3": "icd10",
    "4": "icd10",
    "103": "icd9",
    "104": "icd9",
    "42": "icd9",
}
# HL7 version 2's table 0396, whose names interfaces pass on as the system.
_STANDARDS_BY_V2_NAME = {
    "LN": "loinc",
    "SCT": "snomed",
    "RXN": "rxnorm",
    "WC": "atc",
    "HPC": "hcpcs",
    "C4": "cpt",
    "I10": "icd10",
    "I10C": "icd10",
    "I10P": "icd10",
    "I9": "icd9",
    "I9C": "icd9",
    "I9CDX": "icd9",
    "I9CP": "icd9",
}
_STANDARD_NAMES = ("loinc", "snomed", "rxnorm", "hcpcs", "icd10", "icd9", "atc", "cpt")


@cache_with_size_limit
def identify_standard(system: str) -> str | None:
    """Return the standard that the URI `system` names, in any edition, or None for a local system."""
    if (oid := system.removeprefix("urn:oid:")).startswith(_HL7_OID):
        return _STANDARDS_BY_OID.get(oid.removeprefix(_HL7_OID))
    if system in _STANDARDS_BY_V2_NAME:
        return _STANDARDS_BY_V2_NAME[system]
    normalized_uri = system.lower().replace("-", "")
    # Three letters occur by chance in local URIs, so those must be a whole segment.
    segments = normalized_uri.split("/")
    matches = (name for name in _STANDARD_NAMES if name in (normalized_uri if len(name) > 3 else segments))
    return next(matches, None)


def is_icdo3(system: str) -> bool:
    return "icdo" in system.lower().replace("-", "") or system.endswith(f"{_HL7_OID}43.1")
