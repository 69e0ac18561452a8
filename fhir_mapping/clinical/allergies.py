"""Drug allergies."""

from fhir_mapping.chart.gaps import UNUSED_CONCEPT
from fhir_mapping.chart.records import Allergy
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.medications import DrugSelector
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalEvidence,
    QueryWindow,
    RecordQuery,
    Uncertainty,
    match_record,
)


class AllergyQuery(RecordQuery, frozen=True):
    """Whether the patient has had an allergic reaction to one of `drugs`."""

    drugs: DrugSelector
    requires_severe: bool = False

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        allergies = view.get_allergies()
        matches = (
            match_record(
                allergy,
                (self.drugs.match_drug(allergy), Uncertainty.UNSPECIFIC),
                (self._match_severity(allergy), Uncertainty.NO_SEVERITY),
            )
            for allergy in allergies.records
        )
        # An unreadable allergy to a drug that we do not know matters only if it is sought by code or text.
        gaps = tuple(
            gap for gap in allergies.gaps if gap.concept != UNUSED_CONCEPT or not self.drugs.query_classes
        )
        return ClinicalEvidence.from_matches(matches, gaps)

    def _match_severity(self, allergy: Allergy) -> bool | None:
        if not self.requires_severe or allergy.is_severe:
            return True
        return False if allergy.criticality == "low" or allergy.severity else None
