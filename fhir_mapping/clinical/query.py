"""The types that clinical queries share: windows, evidence, policies and data requirements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.gaps import UNNAMED_CONCEPT, build_record_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Allergy, Diagnosis, DrugUse, ProcedureRecord
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.implied_diagnoses import ImpliedDiagnosis, find_visit_diagnoses
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_end_time
from immune_cds_core.formatting import append_date
from immune_cds_core.values import GapCause, Gaps, Known

type ClinicalRecord = Diagnosis | DrugUse | ProcedureRecord | Allergy
# A resource type, and a predicate for the codes to read besides known and unidentified ones.
type CodeSelector = tuple[str, Callable[[CodeableConcept], object]]


class DataRequirements(Struct, frozen=True):
    """The records that a query needs, and that an export reader would otherwise skip."""

    lookback_days: Mapping[str, float | None] = {}  # by observation concept; None means no limit
    code_filters: tuple[CodeSelector, ...] = ()


class QueryWindow(NamedTuple):
    """A time interval that includes both of its ends."""

    start: datetime = MIN_DATETIME
    end: datetime = MAX_DATETIME

    @classmethod
    def from_days(cls, index_time: datetime, days: float | None) -> QueryWindow:
        """Return the window from `days` before `index_time`, or all time if `days` is None."""
        return cls() if days is None else cls(index_time - timedelta(days))

    def contains(self, time: datetime | None, date: str) -> bool | None:
        """Return whether an event at `time` is in the window, or None if it may be.

        `date` is the date as received. A month or a year may span the start of the window.
        """
        if self == WHOLE_HISTORY:
            return True
        if time is None:
            return None
        if time >= self.start:
            return time <= self.end
        latest_time = parse_end_time(date, self.start.tzinfo or UTC) if len(date) < 10 else None
        return None if latest_time and latest_time >= self.start else False

    def filter_gaps(self, gaps: Gaps) -> Gaps:
        """Return the `gaps` that are undated or in the window."""
        return tuple(gap for gap in gaps if gap.time is None or self.start <= gap.time <= self.end)


WHOLE_HISTORY = QueryWindow()


class Uncertainty(Enum):
    """Why a record is only possible evidence."""

    UNIDENTIFIED = auto()  # it has no name or code that we know
    UNSPECIFIC = auto()  # its code or text may denote something broader or related
    UNDATED = auto()  # its date is missing, or too imprecise for the window
    PROVISIONAL = auto()  # a diagnosis that is not confirmed
    HELD = auto()  # an order on hold, which may have led to no dose
    OPEN_ORDER = auto()  # an order from before the window that was never closed
    UNCLEAR_ROUTE = auto()  # the drug may not have been systemic
    MENTIONED = auto()  # the procedure is only context, as in "Echocardiogram before chemotherapy"
    NO_SITE = auto()  # radiotherapy that may have been to the chest
    NO_SEVERITY = auto()  # an allergy that may be severe
    INDIRECT = auto()  # another kind of record suggests it, such as a billing code


class RecordMatch(Struct, frozen=True, gc=False):
    """A record that answers a query. It is confirmed if it has no `uncertainties`, and else possible."""

    record: ClinicalRecord
    uncertainties: tuple[Uncertainty, ...] = ()


class EvidencePolicy(Struct, frozen=True):
    """How a caller treats possible evidence. A match that is neither accepted nor ignored is a gap."""

    accepted: frozenset[Uncertainty] = frozenset()
    ignored: frozenset[Uncertainty] = frozenset()


_GAPS_BY_UNCERTAINTY = {
    Uncertainty.UNDATED: (GapCause.UNDATED, "no date"),
    Uncertainty.NO_SITE: (GapCause.UNSPECIFIC, "radiotherapy with no site"),
}
_DEFAULT_GAP = (GapCause.UNSPECIFIC, "it is not specific enough")


class ClinicalEvidence(Struct, frozen=True):
    """The records that answer a query, with the most relevant last, and the gaps that could hide more."""

    matches: Sequence[RecordMatch] = ()
    gaps: Gaps = ()

    @classmethod
    def from_matches(cls, matches: Iterable[RecordMatch | None], gaps: Gaps) -> ClinicalEvidence:
        return cls(list(filter(None, matches)), gaps)

    def __add__(self, other: ClinicalEvidence) -> ClinicalEvidence:
        return ClinicalEvidence([*self.matches, *other.matches], self.gaps + other.gaps)

    @property
    def confirmed(self) -> list[ClinicalRecord]:
        return [match.record for match in self.matches if not match.uncertainties]

    @property
    def possible(self) -> list[ClinicalRecord]:
        return [match.record for match in self.matches if match.uncertainties]

    def apply_policy(self, policy: EvidencePolicy, view: ChartView) -> QueryResult[ClinicalRecord]:
        """Return the records that count under `policy`, with a gap for each that remains uncertain."""
        records = []
        gaps = list(self.gaps)
        for match in self.matches:
            if not policy.ignored.isdisjoint(match.uncertainties):
                continue
            remaining = [item for item in match.uncertainties if item not in policy.accepted]
            if not remaining:
                records.append(match.record)
            elif Uncertainty.UNIDENTIFIED in remaining:
                gaps.append(view.build_unidentified_gap(match.record))
            else:
                cause, detail = _GAPS_BY_UNCERTAINTY.get(remaining[0], _DEFAULT_GAP)
                gaps.append(build_record_gap(match.record.source, cause, detail))
        return QueryResult(records, tuple(gaps))


class RecordQuery(Struct, frozen=True, dict=True):
    """A question of the form "does the chart show X?". Features and trial criteria ask the same ones."""

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        """Return the records of X itself in `window`."""
        raise NotImplementedError

    def find_indirect_evidence(
        self, view: ChartView, window: QueryWindow = WHOLE_HISTORY
    ) -> ClinicalEvidence:
        """Return the records of other kinds that show or suggest X, such as "history of chemotherapy"."""
        return ClinicalEvidence()

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements()

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        """Return whether `diagnosis` could change the evidence."""
        return False

    def select_implied_diagnoses(self, view: ChartView) -> list[ImpliedDiagnosis]:
        """Return the diagnoses that the chart only implies, and that could change the evidence."""
        return [item for item in find_visit_diagnoses(view) if self.depends_on_diagnosis(item.diagnosis)]


def merge_requirements(requirements: Iterable[DataRequirements]) -> DataRequirements:
    """Return the union of `requirements`, with the longest lookback of each concept."""
    lookback_days: dict[str, float | None] = {}
    code_filters: list[CodeSelector] = []
    for requirement in requirements:
        code_filters += requirement.code_filters
        for name, days in requirement.lookback_days.items():
            longest = lookback_days.get(name, 0.0)
            lookback_days[name] = None if longest is None or days is None else max(longest, days)
    return DataRequirements(lookback_days, tuple(code_filters))


def match_record(record: ClinicalRecord, *checks: tuple[bool | None, Uncertainty]) -> RecordMatch | None:
    """Return None if a check is False, or else a match with the uncertainty of each check that is None."""
    uncertainties = []
    for outcome, uncertainty in checks:
        if outcome is None:
            uncertainties.append(uncertainty)
        elif not outcome:
            return None
    return RecordMatch(record, tuple(uncertainties))


def drop_unidentified_gaps(gaps: Gaps) -> Gaps:
    """Return `gaps` without those of unidentified records, which a query reports as matches instead."""
    return tuple(gap for gap in gaps if gap.concept != UNNAMED_CONCEPT) if gaps else ()


def match_history_diagnosis(diagnosis: Diagnosis, window: QueryWindow, is_exact: bool) -> RecordMatch | None:
    """Return the match for a diagnosis of past treatment, such as "history of irradiation".

    It shows only that treatment ended before it was recorded. It is therefore confirmed only if it names
    the treatment exactly (`is_exact`) and `window` is the whole history.
    """
    recorded_time = diagnosis.time and max(diagnosis.time, diagnosis.known_time)
    if window.contains(recorded_time, diagnosis.date) is False:
        return None
    return match_record(
        diagnosis,
        ((is_exact and window == WHOLE_HISTORY) or None, Uncertainty.INDIRECT),
        (not diagnosis.is_provisional or None, Uncertainty.PROVISIONAL),
    )


def build_present_value(record: ClinicalRecord) -> Known:
    """Return the value 1 for `record`, with its display name as the note."""
    names = [record.concept.text, *(coding.display for coding in record.concept.coding)]
    if isinstance(record, DrugUse | Allergy):
        # A code without text is displayed as the name of its drug.
        names = [name for name in names if not name.isdigit()]
        names.append(", ".join(sorted(record.drugs)).replace("_", " "))
    name = next(filter(None, [*names, *(coding.code for coding in record.concept.coding)]), None)
    known = Known.from_record(1.0, record, note=name)
    return replace(known, gaps=record.gaps) if isinstance(record, DrugUse) and record.gaps else known


def describe_record(record: ClinicalRecord) -> str:
    """Return the name of `record` as the chart gives it, with its date."""
    concept = record.concept
    name = concept.text or next((coding.display or coding.code for coding in concept.coding), "")
    name = name[:80] or f"the unnamed {record.source}"
    if isinstance(record, Diagnosis) and record.is_provisional:
        name = f"unconfirmed {name}"
    return append_date(name, record.date)
