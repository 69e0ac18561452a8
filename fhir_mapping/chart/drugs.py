"""Conversion of medication orders, administrations, statements and dispenses to `DrugUse` records."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta, tzinfo

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.records import DoseEvidence, DrugUse
from fhir_mapping.fhir.elements import to_tuple
from fhir_mapping.fhir.resources import (
    CodeableConcept,
    Coding,
    ContainedResource,
    Dosage,
    DoseAndRate,
    Medication,
    MedicationAdministration,
    MedicationDispense,
    MedicationRequest,
    MedicationStatement,
    MedicationUse,
    Period,
    Procedure,
    Reference,
    Resource,
    ServiceRequest,
    Timing,
    Unreadable,
)
from fhir_mapping.fhir.times import MIN_DATETIME, parse_end_time, parse_start_time
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, DRUGS
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.drugs import infer_classes_from_codes, is_local_use, is_systemic_use
from fhir_mapping.terminology.lookup import MAX_TEXT_LENGTH, Terminology, is_text_too_long
from fhir_mapping.terminology.routes import Route, classify_route
from fhir_mapping.terminology.systems import identify_standard
from immune_cds_core.values import GapCause, Gaps

type MedicationsByReference = Mapping[str, Resource]

ICI_CLASSES = frozenset({"ici", "pd1", "pdl1", "ctla4", "lag3"})

_OTHER_CANCER_DRUG_CLASSES = ANTICANCER_CLASSES - {"ici"}
_OTHER_CANCER_DRUG_CLASSES |= {"t_cell_engager", "vegf_tki", "egfr_tki", "alk_tki", "imid"}
_NON_ADMINISTRATION = re.compile(
    r"level|concentration|antibodies|educat|teach|consent|refer|authori[sz]|monitor|labs?\b"
    r"|measurement|assay|trough|\btest|screen|counsel|discuss|eligib|planning|eluting"
)
_PROCEDURE_DRUG_CLASSES = ANTICANCER_CLASSES | {"t_cell_engager", "immunosuppressant"}
_ADMINISTRATION_TERMS = """
administration administered given infusion injection inj intravenous subcutaneous push dose cycle day week
hour first initial additional subsequent maintenance therapy treatment chemotherapy chemo immunotherapy
antineoplastic monoclonal antibody drug agent procedure regime and plus with via route gabe von
"""
_ADMINISTRATION_WORDS = frozenset(_ADMINISTRATION_TERMS.split())
_DRUG_NAME_WORDS = frozenset(
    word for key, drug in DRUGS.items() for name in (key, *drug.names) for word in re.findall("[a-z]+", name)
)
_ROUTE_DEPENDENT_CLASSES = ("corticosteroid", "immunosuppressant")
_PLACEHOLDER_NAME = re.compile(
    r"\b(unknown|unk|unspecified|unmapped|masked|redacted|other|no information|not available|null|none|n/a"
    r"|non.?formulary|misc(ellaneous)?|medication|medicine|drug|rxnorm|rxcui|ndc|code)\b"
)
_PHRASE = re.compile(r"[A-Za-z]{2} [A-Za-z]{2}")
# An allergy in these words may be to any antibody drug.
ANTIBODY_PATTERN = re.compile(r"monoclonal|\bmabs?\b|immunotherap|biologic")


class ServiceOrder(MedicationRequest, frozen=True):
    """A drug that was ordered as a ServiceRequest."""

    @property
    def key(self) -> str:
        return f"ServiceRequest/{self.id}"


def build_ici_order(request: ServiceRequest, terminology: Terminology) -> ServiceOrder | None:
    """Return `request` as a medication order if it orders a checkpoint inhibitor, or else None.

    Other drugs are not converted, because most service requests that name one measure its level.
    """
    classes = get_drug_classes(terminology.find_drugs(request.code))
    if "ici" not in classes or _NON_ADMINISTRATION.search(request.code.normalized_text):
        return None
    due_date = request.occurrence_date_time or request.occurrence_period.start
    dose = DoseAndRate(dose_quantity=request.quantity_quantity)
    return ServiceOrder(
        id=request.id,
        status=request.status,
        subject=request.subject,
        intent=request.intent,
        do_not_perform=request.do_not_perform,
        authored_on=request.authored_on,
        note=request.note,
        extension=request.extension,
        reason_code=request.reason_code,
        reason_reference=request.reason_reference,
        medication_codeable_concept=request.code,
        dosage_instruction=(Dosage(timing=Timing((due_date,) if due_date else ()), dose_and_rate=(dose,)),),
    )


class ProcedureDose(MedicationAdministration, frozen=True):
    """A dose that was recorded as a Procedure."""

    @property
    def key(self) -> str:
        return f"Procedure/{self.id}"


def build_procedure_dose(procedure: Procedure, terminology: Terminology) -> ProcedureDose | None:
    """Return the dose of a cancer drug or an immunosuppressant that `procedure` records, if any.

    One that may only mention its drug, as "Nivolumab port placement" does, is returned as on hold.
    """
    for code in (procedure.code, *procedure.used_code):
        classes = get_drug_classes(terminology.find_drugs(code))
        # CAR-T has procedures of its own, which tell its infusion from its collection.
        if (
            classes & _PROCEDURE_DRUG_CLASSES
            and "car_t" not in classes
            and not _NON_ADMINISTRATION.search(code.normalized_text)
        ):
            is_given = procedure.status != "on-hold" and (
                code is not procedure.code or _is_administration_name(code)
            )
            return ProcedureDose(
                id=procedure.id,
                status="completed" if is_given else "on-hold",
                medication_codeable_concept=code,
                effective_date_time=procedure.performed_date_time or procedure.performed_period.start,
                effective_period=procedure.performed_period if is_given else Period(),
            )
    return None


def _is_administration_name(code: CodeableConcept) -> bool:
    """Return whether every word of a procedure's name is a drug name or an administration term."""
    words = set(re.findall(r"[a-z]{3,}", code.normalized_text[:MAX_TEXT_LENGTH]))
    return words <= _ADMINISTRATION_WORDS | _DRUG_NAME_WORDS


def get_drug_classes(drugs: frozenset[str]) -> frozenset[str]:
    return frozenset().union(*(DRUGS[drug].classes for drug in drugs))


def get_dosages(use: MedicationUse) -> tuple[Dosage, ...]:
    if isinstance(use, (MedicationRequest, MedicationDispense)):
        return use.dosage_instruction
    assert isinstance(use, MedicationAdministration | MedicationStatement)
    return to_tuple(use.dosage)


def build_drug_use(
    use: MedicationUse, medications: MedicationsByReference, terminology: Terminology, zone: tzinfo
) -> DrugUse:
    concept = terminology.add_formulary_names(build_drug_concept(use, medications))
    routed_concept, is_route_unknown = _apply_route(concept, use)
    drugs = terminology.find_drugs(routed_concept)
    classes = get_drug_classes(drugs)
    uncertainty, possible_classes = _get_uncertainty(use, routed_concept, medications, terminology)
    gaps: Gaps = ()
    if is_route_unknown and not classes.isdisjoint(_ROUTE_DEPENDENT_CLASSES):
        detail = "its route is unclear, and is taken as systemic"
        gaps = (build_record_gap(use.key, GapCause.UNRECOGNISED_CODE, detail),)
    period, events, recorded_date = _get_schedule(use, zone)
    doses = sorted((time, text) for text in events if (time := parse_start_time(text, zone)))
    dates = (text for text in (period.start, recorded_date, period.end) if parse_start_time(text, zone))
    date = doses[0][1] if doses else next(dates, "")
    time = parse_start_time(date, zone)
    return DrugUse(
        time=time,
        drugs=drugs,
        classes=classes,
        concept=concept,
        uncertainty=uncertainty,
        dose_times=tuple(time for time, _ in doses),
        end=parse_end_time(period.end, zone),
        known_time=parse_start_time(recorded_date, zone) or time or MIN_DATETIME,
        date=date[:10],
        source=use.key,
        resource=use,
        possible_classes=possible_classes,
        evidence=_get_dose_evidence(use),
        gaps=gaps,
    )


def _apply_route(concept: CodeableConcept, use: MedicationUse) -> tuple[CodeableConcept, bool]:
    """Return the concept with its route as a word of its name, and whether that route is uncertain.

    A route that is not understood, or that contradicts the drug's form, is taken as systemic.
    """
    routes = {classify_route(dosage.route) for dosage in get_dosages(use)}
    if routes <= {None}:
        return concept, False
    has_systemic_form = is_systemic_use(concept.normalized_text[:MAX_TEXT_LENGTH])
    if routes == {Route.LOCAL} and not has_systemic_form:
        return CodeableConcept(concept.coding, f"topical ; {concept.text}"), False
    if Route.SYSTEMIC not in routes:
        return concept, Route.LOCAL in routes or not has_systemic_form
    if is_local_use(concept.normalized_text[:MAX_TEXT_LENGTH]):
        return CodeableConcept(concept.coding, f"intravenous ; {concept.text}"), True
    return concept, False


def _get_dose_evidence(use: MedicationUse) -> DoseEvidence:
    if isinstance(use, MedicationRequest) and not use.is_reported:
        if use.status == "on-hold":
            return "held"
        return "given" if use.status == "completed" else "ordered"
    if isinstance(use, MedicationAdministration):
        dosage = use.dosage
        is_zero = dosage.dose and dosage.dose.value == 0 and not (dosage.rate_quantity or dosage.rate_ratio)
        # An infusion that is on hold after it began was partly given.
        if is_zero or (use.status == "on-hold" and not use.effective_period.start):
            return "held"
    return "given"


def _get_uncertainty(
    use: MedicationUse,
    concept: CodeableConcept,
    medications: MedicationsByReference,
    terminology: Terminology,
) -> tuple[GapCause | None, frozenset[str] | None]:
    """Return why `use` may contain an unidentified drug, and that drug's possible classes.

    The cause is None if there is no such drug. The classes are None if any class is possible.
    """
    possible_classes: frozenset[str] = frozenset()
    if not terminology.find_drugs(concept):
        if isinstance(find_medication(use.medication_reference, use, medications), Unreadable):
            return GapCause.READ_FAILED, None
        if is_text_too_long(concept):
            return GapCause.UNRECOGNISED_CODE, None
        if not _has_drug_name(concept):
            if (code_classes := infer_classes_from_codes(concept)) is None:
                return GapCause.UNRECOGNISED_CODE, None
            possible_classes = code_classes
    if terminology.may_be_anticancer(concept):
        possible_classes |= _OTHER_CANCER_DRUG_CLASSES
        if terminology.may_be_ici(concept):
            possible_classes |= ICI_CLASSES
    return (GapCause.UNRECOGNISED_CODE, possible_classes) if possible_classes else (None, None)


def _has_drug_name(concept: CodeableConcept) -> bool:
    """Return whether `concept` has a drug name, and not only its code or a word such as "unknown"."""
    codes = {coding.code.lower() for coding in concept.coding if identify_standard(coding.system)}
    words = _PLACEHOLDER_NAME.sub("", add_displays(concept).normalized_text[:MAX_TEXT_LENGTH]).split()
    return any(any(map(str.isalpha, word)) for word in words if word not in codes)


def build_drug_concept(use: MedicationUse, medications: MedicationsByReference) -> CodeableConcept:
    """Return one concept with every code and name that `use` gives for its drug."""
    if not (use.medication_reference.reference or use.medication_reference.display):
        return _copy_name_codes_to_displays(use.medication_codeable_concept)
    concepts = [
        use.medication_codeable_concept,
        *_iter_referenced_concepts(use.medication_reference, use, medications, set()),
    ]
    return CodeableConcept(
        tuple(coding for concept in concepts for coding in _copy_name_codes_to_displays(concept).coding),
        " ; ".join(dict.fromkeys(concept.text for concept in concepts if concept.text)),
    )


def _copy_name_codes_to_displays(concept: CodeableConcept) -> CodeableConcept:
    """Return `concept` with each code that is a drug name copied to its display.

    Other local codes, such as PEMB, are not copied, because they may mean anything.
    """
    if not any(map(_is_name_code, concept.coding)):
        return concept
    codings = (
        Coding(coding.system, coding.code, coding.code) if _is_name_code(coding) else coding
        for coding in concept.coding
    )
    return CodeableConcept(tuple(codings), concept.text)


def _is_name_code(coding: Coding) -> bool:
    if coding.display or not any(map(str.isalpha, coding.code)):
        return False
    return coding.system.endswith("name") or _PHRASE.search(coding.code) is not None


def find_medication(
    reference: Reference, use: MedicationUse, medications: MedicationsByReference
) -> Resource | ContainedResource | None:
    """Return the contained or shared resource that `reference` points to, or None."""
    if reference.reference.startswith("#"):
        contained_id = reference.reference[1:]
        return next((resource for resource in use.contained if resource.id.lstrip("#") == contained_id), None)
    return medications.get(reference.reference) or medications.get(reference.target)


def _iter_referenced_concepts(
    reference: Reference, use: MedicationUse, medications: MedicationsByReference, visited: set[str]
) -> Iterator[CodeableConcept]:
    """Yield the concepts of the referenced Medication and, recursively, of its ingredients."""
    yield CodeableConcept(text=reference.display)
    medication = find_medication(reference, use, medications)
    if (
        not isinstance(medication, Medication | ContainedResource)
        or reference.reference in visited
        or len(visited) > 20
    ):
        return
    visited.add(reference.reference)
    if isinstance(medication.code, CodeableConcept):
        yield medication.code
    if isinstance(medication, Medication):
        names = [
            identifier.value for identifier in medication.identifier if identifier.system.endswith("name")
        ]
        yield CodeableConcept(tuple(Coding(display=name) for name in names))
    for ingredient in medication.ingredient:
        yield ingredient.item_codeable_concept
        yield from _iter_referenced_concepts(ingredient.item_reference, use, medications, visited)


def _get_schedule(use: MedicationUse, zone: tzinfo) -> tuple[Period, list[str], str]:
    """Return the treatment period, the listed dose times, and the date on which `use` was recorded."""
    if isinstance(use, MedicationRequest):
        timings = [dosage.timing for dosage in use.dosage_instruction]
        periods = [timing.repeat.bounds_period for timing in timings]
        # A prescription's validity says when treatment may begin, but not how long it went on.
        starts = (period.start for period in periods if period.start)
        start = min(starts, default=use.dispense_request.validity_period.start)
        end = max((period.end for period in periods), default="")
        return Period(start, end), [event for timing in timings for event in timing.event], use.authored_on
    if isinstance(use, MedicationDispense):
        dispense_date = use.when_handed_over or use.when_prepared
        start_time = parse_start_time(dispense_date, zone)
        days = use.days_supply.value
        supply_end = ""
        if start_time and isinstance(days, float) and 0 < days < 1000:
            supply_end = (start_time + timedelta(days)).isoformat()
        return Period(dispense_date, supply_end), [], ""
    assert isinstance(use, MedicationAdministration | MedicationStatement)
    period = Period(use.effective_date_time or use.effective_period.start, use.effective_period.end)
    return period, [], use.date_asserted if isinstance(use, MedicationStatement) else ""
