"""The three states of a feature value, and the gaps that could hide a record."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

# The sections of a chart. Each comes from its own query, and so can be missing independently.
# Not a `type` statement, which `get_args` cannot see through.
PrefetchKey = Literal[
    "patient",
    "encounters",
    "conditions",
    "labs",
    "vitals",
    "social",
    "assessments",
    "exams",
    "medications",
    "administrations",
    "statements",
    "procedures",
    "reports",
    "locations",
    "allergies",
    "immunizations",  # read only from an export
    "dispenses",
    "service_requests",
    "lab_reports",
]


class GapCause(StrEnum):
    QUERY_FAILED = "query-failed"
    INCOMPLETE = "incomplete"
    READ_FAILED = "read-failed"
    NOT_EXPORTED = "not-exported"
    OTHER_PATIENT = "other-patient"
    UNREADABLE = "unreadable"
    UNRECOGNISED_CODE = "unrecognised-code"
    UNSPECIFIC = "unspecific"
    UNDATED = "undated"
    WRONG_UNIT = "wrong-unit"
    INVALID_VALUE = "invalid-value"
    NOT_SENT = "not-sent"
    UNAVAILABLE = "unavailable"


type Severity = Literal["expected", "doubt", "failure", "fatal"]

_VERBS_BY_CAUSE = {
    GapCause.UNDATED: "date",
    GapCause.UNRECOGNISED_CODE: "interpret",
    GapCause.UNSPECIFIC: "interpret",
}


class Gap(Struct, frozen=True):
    """Missing or unusable data: a whole prefetch key or, if `source` is set, one record.

    Any gap prevents a negative result. Each severity has the effects of the previous one, and more:

    - `expected`: the site does not send it. An input with no value is imputed, and a rule is unknown.
    - `doubt`: a record is ambiguous. A population criterion that reads it is not assumed to be met.
    - `failure`: records are missing. A value that they could replace is not used, and a guard fires.
    - `fatal`: an essential part of the chart is missing. No model that reads it gives an estimate.

    `detail` never contains patient data. `raw_value` may contain it.
    """

    severity: Severity
    label: str  # the display name of the missing data, for use inside a sentence
    prefetch_key: PrefetchKey
    cause: GapCause
    detail: str
    concept: str | None = None  # None if it may affect any concept of its prefetch key
    time: datetime | None = None  # None if the missing data may have any date
    source: str | None = None
    raw_value: str | None = None
    unit: str | None = None

    @property
    def is_unsent(self) -> bool:
        """Whether the data of the whole prefetch key was omitted without an error."""
        return self.severity == "expected" or self.cause == GapCause.NOT_EXPORTED

    @property
    def is_failure(self) -> bool:
        return self.severity in ("failure", "fatal")

    @property
    def verb(self) -> str:
        """The action that failed, for display, such as "date" in "could not date diagnoses"."""
        return _VERBS_BY_CAUSE.get(self.cause, "read")


type Gaps = tuple[Gap, ...]


class Provenance(Protocol):
    """The part of a chart record that says where a value came from."""

    @property
    def time(self) -> datetime | None: ...
    @property
    def source(self) -> str: ...
    @property
    def date(self) -> str: ...


class SentValue(Struct, frozen=True, gc=False):
    """A result in the unit that the laboratory sent, and the value to which it was converted."""

    value: float
    unit: str
    converted_value: float


class Known(Struct, frozen=True, gc=False):
    """A feature value with its provenance.

    Any of `gaps` could hide a record that would replace the value.
    """

    value: float | str
    comparator: str | None = None
    time: datetime | None = None
    source: str | None = None
    date: str | None = None  # the date string as received
    note: str | None = None  # a description of the finding
    gaps: Gaps = ()
    origin: tuple[str, Known] | None = None  # the test and result from which a ratio or grade derives
    tied: tuple[Known, ...] = ()  # other results of the same instant, any of which may meet a safety rule
    sent: SentValue | None = None

    @classmethod
    def from_record(
        cls, value: float | str, record: Provenance, comparator: str | None = None, note: str | None = None
    ) -> Known:
        return cls(value, comparator, record.time, record.source, record.date or None, note)

    @property
    def known(self) -> Known:
        return self


class NotRecorded(Struct, frozen=True):
    """A feature that has no value, although every source that could hold one was read."""

    known: None = None
    gaps: tuple[()] = ()


class Unknown(Struct, frozen=True):
    """A feature that has no value, where `gaps` could hide one."""

    gaps: Gaps
    known: None = None


type FeatureValue = Known | NotRecorded | Unknown
NOT_RECORDED = NotRecorded()


type Features = Mapping[str, FeatureValue]  # one that is absent was not recorded
type Values = Mapping[str, Known]


def merge_gaps(groups: Iterable[Iterable[Gap]]) -> Gaps:
    """Return the distinct gaps of all `groups`, in order of first occurrence."""
    return tuple(dict.fromkeys(gap for group in groups for gap in group))


def drop_unavailable_gaps(gaps: Iterable[Gap]) -> Gaps:
    """Return `gaps` without those for data that the site has declared unavailable."""
    return tuple(gap for gap in gaps if gap.cause != GapCause.UNAVAILABLE)


def build_feature(value: Known | None, gaps: Iterable[Gap]) -> FeatureValue:
    """Return `value` with `gaps` added, or `Unknown` or `NOT_RECORDED` if `value` is None."""
    if not (gaps := tuple(gaps)):
        return value or NOT_RECORDED
    return replace(value, gaps=value.gaps + gaps) if value else Unknown(gaps)


def get_known_values(features: Mapping[str, FeatureValue]) -> dict[str, Known]:
    return {name: feature for name, feature in features.items() if isinstance(feature, Known)}


def get_feature_gaps(features: Features, names: Iterable[str], *severities: str) -> list[Gap]:
    """Return the gaps of the features in `names` that have one of `severities`."""
    gaps = (gap for name in names if name in features for gap in features[name].gaps)
    return [gap for gap in gaps if gap.severity in severities]


def get_reliable_values(features: Features) -> dict[str, Known]:
    """Return the values that no missing record could replace."""
    return {
        name: feature.known
        for name, feature in features.items()
        if feature.known and not (feature.gaps and get_feature_gaps(features, [name], "failure", "fatal"))
    }
