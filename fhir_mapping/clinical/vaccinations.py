"""Vaccinations, and whether a vaccine is live."""

import re

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalEvidence,
    DataRequirements,
    QueryWindow,
    RecordMatch,
    RecordQuery,
    Uncertainty,
    match_record,
)
from fhir_mapping.fhir.elements import CodeableConcept

_LIVE_VACCINE_PATTERN = re.compile(
    r"\blive\b|attenuated|\bmmrv?\b|measles|mumps|rubella|^varicella(?!.zoster)|yellow fever|\bbcg\b"
    r"|rotavirus|flumist|zostavax|varivax"
)
_NON_LIVE_VACCINE_PATTERN = re.compile(
    r"non.?live|non.?replicating|inactivated|recombinant|mrna|toxoid|conjugate|polysaccharide|injectable"
    r"|split|globulin|\bhep(atitis)? ?[ab]\b|pneumococc|meningococc|covid|sars-cov"
    r"|\b(td|tdap|dtap|hib|hpv\d?|ipv|shingrix)\b"
)


class VaccinationQuery(RecordQuery, frozen=True):
    """Whether the patient had a vaccine or, with `requires_live`, a live one."""

    requires_live: bool

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        vaccinations = view.get_vaccinations()
        matches = (
            match_record(
                vaccination,
                (self._match_name(vaccination.concept.normalized_text), Uncertainty.UNSPECIFIC),
                (window.contains(vaccination.time, vaccination.date), Uncertainty.UNDATED),
            )
            for vaccination in vaccinations.records
        )
        return ClinicalEvidence.from_matches(matches, vaccinations.gaps)

    def find_indirect_evidence(
        self, view: ChartView, window: QueryWindow = WHOLE_HISTORY
    ) -> ClinicalEvidence:
        """Return the orders for such a vaccine, which do not prove that it was given."""
        matches = [
            RecordMatch(order, (Uncertainty.INDIRECT,))
            for order in view.get_drugs().records
            if self._is_matching_vaccine(order.concept)
            and window.contains(order.time, order.date) is not False
        ]
        return ClinicalEvidence(matches)

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(
            code_filters=(("Immunization", lambda _: True), ("Medication", self._is_matching_vaccine))
        )

    def _is_matching_vaccine(self, drug: CodeableConcept) -> bool:
        return "vaccine" in drug.normalized_text and self._match_name(drug.normalized_text) is True

    def _match_name(self, text: str) -> bool | None:
        if not self.requires_live:
            return True
        is_live = bool(_LIVE_VACCINE_PATTERN.search(text))
        is_non_live = bool(_NON_LIVE_VACCINE_PATTERN.search(text))
        return is_live if is_live != is_non_live else None
