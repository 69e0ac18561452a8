"""Lookups of FHIR resources in fixtures, and of the codes in a card's extension."""

from cds_service.hooks.cards import GAPS_EXTENSION


def find_by_code(resources, code):
    """Return the only resource in `resources` that has a coding with `code`."""
    [match] = [
        resource
        for resource in resources
        if any(coding["code"] == code for coding in resource.get("code", {}).get("coding", ()))
    ]
    return match


def find_by_type(resources, resource_type):
    """Return the only resource in `resources` of `resource_type`."""
    [match] = [resource for resource in resources if resource["resourceType"] == resource_type]
    return match


def remove_by_code(patient, code):
    patient.resources.remove(find_by_code(patient.resources, code))


def get_reason_fields(assessment):
    """Return the coded fields of `assessment` that say why it has no score."""
    names = ("reason_codes", "missing", "excluded_by", "guard")
    return {name: assessment[name] for name in names if name in assessment}


def build_guard_reason(guard_id):
    return {"reason_codes": ["guard"], "guard": guard_id}


def build_exclusion_reason(feature):
    return {"reason_codes": ["outside-population"], "excluded_by": [feature]}


def build_missing_reason(feature):
    return {"reason_codes": ["missing-input"], "missing": [feature]}


def get_gap_causes(card, prefetch_key):
    return {gap["cause"] for gap in card["extension"].get(GAPS_EXTENSION, ()) if gap["part"] == prefetch_key}
