"""Conversion of FHIR resources, other than Observations, to chart records."""

import re
from datetime import datetime, tzinfo
from functools import cached_property

from msgspec.structs import replace

from fhir_mapping.chart.drugs import build_drug_use, get_drug_classes
from fhir_mapping.chart.oncology import PRIMARY_CONDITION_EXTENSION, get_histology_concepts, get_icd10_codes
from fhir_mapping.chart.records import (
    Allergy,
    Diagnosis,
    DrugUse,
    EncounterRecord,
    OpenOrder,
    Person,
    ProcedureRecord,
)
from fhir_mapping.chart.resource_filter import FilteredResources, get_status_code
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.elements import to_tuple
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_end_time, parse_start_time
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.lookup import Terminology

DOSE_DUE_DAYS = 7  # the maximum delay between an order and its dose

_INFUSION_CLASSES = frozenset({"ici", "car_t", "t_cell_engager"})  # each dose usually has an order of its own
_IS_ACTIVE_BY_STATUS = {
    **dict.fromkeys(["active", "recurrence", "relapse"], True),
    **dict.fromkeys(["inactive", "remission", "resolved"], False),
}
_SEVERITIES = ("", "mild", "moderate", "severe")
_ANY_ICI = re.compile(r"checkpoint|\bpd-?l?1\b|ctla-?4")
_OUTSIDE_CHEST = re.compile(
    r"brain|crani|cerebr|\bwbrt|gamma ?knife|hirn|pelvi|prostat"
    r"|rectum|cervix|bladder|femur|\bhip\b|lumbar|sacr"
)
_MAY_REACH_CHEST = re.compile(
    r"(?<!lumbar )(?<!cervical )spin(e|al)|extracrani|(?<!lumbar )vertebra|\bt\d\d?\b|\bribs?\b"
    r"|axill|clavic|scapula|^(bone|lymph node)s?( structure)?\b(?! of| structure of)"
)
_RADIOTHERAPY_INDICATION = re.compile(
    r"\b(lung|breast|o?esophageal) (cancer|\w*carcinoma|primary)|\b(from|for)\b[^;]*"
)


class RecordConverter:
    """A converter from FHIR resources to chart records.

    It holds no reference to its chart, so that the chart is freed as soon as its request ends.
    """

    def __init__(self, filtered_resources: FilteredResources, terminology: Terminology, zone: tzinfo) -> None:
        self.filtered_resources = filtered_resources
        self.terminology = terminology
        self.zone = zone

    def convert_patient(self, patient: resources.Patient) -> Person:
        """Return the demographics of `patient`, taking the midpoint of a partial birth date."""
        earliest_birth = parse_start_time(patient.birth_date, self.zone)
        latest_birth = parse_end_time(patient.birth_date, self.zone)
        birth_time = None
        if earliest_birth and latest_birth:
            birth_time = earliest_birth + (latest_birth - earliest_birth) / 2
        races = [
            race
            for extension in patient.extension
            if extension.url.endswith("us-core-race")
            for race in extension.extension
        ]
        return Person(
            birth_time=birth_time,
            sex=patient.gender.lower() if patient.gender.lower() in ("female", "male") else None,
            is_deceased=patient.deceased_boolean or bool(patient.deceased_date_time),
            death_time=self._parse_time(patient.deceased_date_time),
            race=next((race.value_coding.display or race.value_string for race in races), None),
            name=next(map(format_full_name, patient.name), ""),
            identifiers=frozenset({patient.id, *(identifier.value for identifier in patient.identifier)}),
        )

    def convert_medication_use(self, use: resources.MedicationUse) -> DrugUse:
        """Return the record for `use`, marking an infusion order as held if its dose was not given."""
        record = build_drug_use(use, self.filtered_resources.shared, self.terminology, self.zone)
        is_infusion_order = (
            isinstance(use, resources.MedicationRequest) and record.classes & _INFUSION_CLASSES
        )
        if is_infusion_order and self._has_omitted_dose(record):
            return replace(record, evidence="held")
        return record

    def _has_omitted_dose(self, order: DrugUse) -> bool:
        """Return whether a not-given dose references `order`, or has its drug and was due soon after it."""
        if not self.filtered_resources.omitted_doses:
            return False
        order_keys, drug_days = self._omitted_doses
        if order.source in order_keys:
            return True
        start_day = order.time and order.time.date().toordinal()
        days = range(start_day, start_day + DOSE_DUE_DAYS + 1) if start_day else ()
        return any((drug, day) in drug_days for drug in order.drugs for day in days)

    @cached_property
    def _omitted_doses(self) -> tuple[set[str], set[tuple[str, int]]]:
        """The order keys that not-given doses reference, and the (drug, ordinal date) of the others."""
        omitted_doses = self.filtered_resources.omitted_doses
        unlinked_uses = (
            self.convert_medication_use(dose) for dose in omitted_doses if not dose.request.reference
        )
        drug_days = {
            (drug, use.time.date().toordinal()) for use in unlinked_uses if use.time for drug in use.drugs
        }
        return {dose.request.target for dose in omitted_doses}, drug_days

    def convert_condition(self, condition: resources.Condition) -> Diagnosis:
        asserted_dates = (
            item.value_date_time for item in condition.extension if item.url.endswith("assertedDate")
        )
        asserted_date = next(asserted_dates, "")
        dates = (
            condition.onset_date_time,
            condition.onset_period.start,
            asserted_date,
            condition.recorded_date,
        )
        date = next(filter(self._parse_time, dates), "")
        # A billing diagnosis often has no date but its encounter's.
        date = date or self._encounter_start_dates.get(condition.encounter.target, "")
        time = self._parse_time(date)
        primary_references = (
            extension.value_reference
            for extension in condition.extension
            if extension.url.endswith(PRIMARY_CONDITION_EXTENSION)
        )
        return Diagnosis(
            time=time,
            icd10=get_icd10_codes(condition, self.terminology),
            concept=add_displays(condition.code),
            details=(
                *(stage.summary for stage in to_tuple(condition.stage)),
                *get_histology_concepts(condition),
            ),
            is_active=_IS_ACTIVE_BY_STATUS.get(get_status_code(condition.clinical_status)),
            abatement_time=parse_end_time(condition.abatement_date_time, self.zone),
            known_time=max(
                time or MIN_DATETIME,
                self._parse_time(condition.recorded_date or asserted_date) or MIN_DATETIME,
            ),
            date=date[:10],
            source=condition.key,
            is_provisional=get_status_code(condition.verification_status) in ("provisional", "unconfirmed"),
            related_conditions=frozenset(
                self.filtered_resources.condition_keys.get(reference.reference, reference.target)
                for reference in primary_references
                if reference.reference
            ),
            clinical_status=get_status_code(condition.clinical_status),
        )

    def convert_procedure(self, procedure: resources.Procedure) -> ProcedureRecord:
        date = procedure.performed_date_time or procedure.performed_period.start
        time = self._parse_time(date)
        kinds = self.terminology.find_procedure_kinds(procedure.code)
        for category in to_tuple(procedure.category):
            kinds |= self.terminology.find_procedure_kinds(category) & {"radiotherapy", "surgery"}
        if "radiotherapy" in kinds:
            kinds |= self._classify_radiotherapy_site(procedure)
        end = parse_end_time(procedure.performed_period.end, self.zone)
        end = end or (MAX_DATETIME if procedure.status == "in-progress" else None)
        return ProcedureRecord(
            time, kinds, procedure.code, time or MIN_DATETIME, date[:10], procedure.key, end
        )

    def _classify_radiotherapy_site(self, procedure: resources.Procedure) -> set[str]:
        """Return the site-specific procedure kinds of a radiotherapy, or none if it spares the chest.

        An unrecognized site may be the chest, and gives "unsited_radiotherapy".
        """
        code = add_displays(procedure.code)
        # In "SRS to the brain for lung cancer", the lung is the primary tumour and not the irradiated site.
        site_text = _RADIOTHERAPY_INDICATION.sub("", code.normalized_text[:400])
        if non_chest_match := _OUTSIDE_CHEST.search(site_text):
            codings = tuple(Coding(coding.system, coding.code, " ") for coding in code.coding)
            code = CodeableConcept(codings, site_text)
        volumes = (
            subextension.value_reference
            for extension in procedure.extension
            for subextension in extension.extension
        )
        volume_concepts = [CodeableConcept(text=volume.display) for volume in volumes if volume.display]
        reasons = [CodeableConcept(text=reason.display) for reason in procedure.reason_reference]
        indications = () if non_chest_match else (*procedure.reason_code, *reasons)
        site_concepts = (code, *volume_concepts, *(procedure.body_site or indications))
        # The German registries number their target areas by region, and region 3 is the thorax.
        region_numbers = {
            coding.code.partition(".")[0]
            for concept in site_concepts
            for coding in concept.coding
            if "zielgebiet" in coding.system.lower()
        }
        if "3" in region_numbers or any(
            "chest" in self.terminology.find_procedure_kinds(site_concept) for site_concept in site_concepts
        ):
            return {"chest_radiotherapy"}
        site_texts = [add_displays(site).normalized_text[:400] for site in procedure.body_site]
        has_non_chest_site = all(site_texts) if site_texts else non_chest_match
        is_named_outside_chest = has_non_chest_site and not any(
            map(_MAY_REACH_CHEST.search, (site_text, *site_texts))
        )
        # Registry regions 6 and above, such as the skeleton and the lymph nodes, extend into the chest.
        is_outside_chest = (
            region_numbers <= {"1", "2", "4", "5"} if region_numbers else is_named_outside_chest
        )
        return set() if is_outside_chest else {"unsited_radiotherapy"}

    def convert_allergy(self, allergy: resources.AllergyIntolerance) -> Allergy:
        substances = [allergy.code, *(reaction.substance for reaction in allergy.reaction)]
        drugs = frozenset().union(*map(self.terminology.find_drugs, substances))
        names_ici_class = any(_ANY_ICI.search(substance.normalized_text) for substance in substances)
        severities = (
            reaction.severity.lower()
            for reaction in allergy.reaction
            if reaction.severity.lower() in _SEVERITIES
        )
        date = next(filter(self._parse_time, (allergy.onset_date_time, allergy.recorded_date)), "")
        named_substance = next((item for item in substances if item.coding or item.text), allergy.code)
        return Allergy(
            time=self._parse_time(date),
            drugs=drugs,
            classes=get_drug_classes(drugs) | ({"ici"} if names_ici_class else set()),
            concept=add_displays(named_substance),
            criticality=allergy.criticality.lower(),
            severity=max(severities, key=_SEVERITIES.index, default=""),
            reactions=tuple(
                add_displays(manifestation).normalized_text
                for reaction in allergy.reaction
                for manifestation in reaction.manifestation
            ),
            is_active=_IS_ACTIVE_BY_STATUS.get(get_status_code(allergy.clinical_status)),
            known_time=self._parse_time(allergy.recorded_date) or self._parse_time(date) or MIN_DATETIME,
            date=date[:10],
            source=allergy.key,
        )

    def convert_immunization(self, immunization: resources.Immunization) -> ProcedureRecord:
        date = immunization.occurrence_date_time[:10]
        time = self._parse_time(immunization.occurrence_date_time)
        concept = add_displays(immunization.vaccine_code)
        return ProcedureRecord(time, frozenset(), concept, time or MIN_DATETIME, date, immunization.key)

    def convert_service_request(self, request: resources.ServiceRequest) -> OpenOrder:
        dates = request.occurrence_date_time, request.occurrence_period.start, request.authored_on
        date = next(filter(self._parse_time, dates), "")
        terminology = self.terminology
        test = terminology.find_observation(request.code) or terminology.find_ordered_test(request.code)
        known_time = self._parse_time(request.authored_on) or MIN_DATETIME
        return OpenOrder(self._parse_time(date), test, request.code, known_time, date[:10], request.key)

    def convert_encounter(self, encounter: resources.Encounter) -> EncounterRecord | None:
        """Return the record for `encounter`, or None if it has no start time."""
        start = self._parse_time(encounter.period.start)
        end = parse_end_time(encounter.period.end, self.zone)
        return EncounterRecord(start, end, encounter.key, encounter) if start else None

    @cached_property
    def _encounter_start_dates(self) -> dict[str, str]:
        encounters: list[resources.Encounter] = self.filtered_resources.by_type[resources.Encounter]
        return {
            key: encounter.period.start
            for encounter in encounters
            for key in (encounter.key, f"urn:uuid:{encounter.id}")
        }

    def _parse_time(self, text: str) -> datetime | None:
        return parse_start_time(text, self.zone)


def format_full_name(name: resources.HumanName) -> str:
    family = [name.family] if isinstance(name.family, str) else name.family
    return name.text or " ".join([*name.given, *family]).strip()
