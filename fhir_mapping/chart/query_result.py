"""The result of a chart query: records in time order, with the gaps that could hide more."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NoReturn

from msgspec import Struct

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.records import ChartRecord, EncounterRecord
from fhir_mapping.fhir.times import MAX_DATETIME
from immune_cds_core.values import (
    FeatureValue,
    Gap,
    GapCause,
    Gaps,
    Known,
    Unknown,
    build_feature,
)


class QueryResult[T: ChartRecord | EncounterRecord](Struct, frozen=True):
    """Records in time order, and the gaps that could hide more.

    It is not iterable and has no truth value, so that an empty result is not mistaken for "no".
    """

    records: Sequence[T] = ()
    gaps: Gaps = ()

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "QueryResult has no truth value, because gaps may hide records; "
            "use aggregate_any(), aggregate_all() or select_latest()"
        )

    def __add__[U: ChartRecord | EncounterRecord](self, other: QueryResult[U]) -> QueryResult[T | U]:
        return QueryResult([*self.records, *other.records], self.gaps + other.gaps)

    def filter(self, predicate: Callable[[T], object]) -> QueryResult[T]:
        """Return the records for which `predicate` is true, with all of the gaps."""
        return QueryResult([record for record in self.records if predicate(record)], self.gaps)

    def filter_by_time(
        self,
        start: datetime,
        end: datetime = MAX_DATETIME,
        get_time: Callable[[T], datetime | None] = lambda record: record.time,
    ) -> QueryResult[T]:
        """Return the records and gaps from `start` to `end`, inclusive.

        An undated record may be in that interval, so it becomes a gap.
        """
        timed_records = [(get_time(record), record) for record in self.records]
        gaps = [gap for gap in self.gaps if gap.time is None or start <= gap.time <= end]
        gaps += [
            build_record_gap(record.source, GapCause.UNDATED, "no date")
            for time, record in timed_records
            if time is None
        ]
        records = [record for time, record in timed_records if time and start <= time <= end]
        return QueryResult(records, tuple(gaps))

    def drop_not_exported_gaps(self) -> QueryResult[T]:
        """Return the result without the gaps for resource types that an export omitted.

        Use this for records that only supplement another source.
        """
        gaps = tuple(gap for gap in self.gaps if gap.cause != GapCause.NOT_EXPORTED)
        return QueryResult(self.records, gaps)

    def drop_unsent_gaps(self) -> QueryResult[T]:
        """Return the result without the gaps for data that an export or a hook request omitted.

        Use this for records that only supplement another source. Gaps from failed queries are kept.
        """
        return QueryResult(self.records, tuple(gap for gap in self.gaps if not gap.is_unsent))

    def aggregate_any(self, build_value: Callable[[T], Known]) -> Known | Unknown:
        """Return `build_value` of the last record, or 0 if there are no records and no gaps.

        A positive result is valid despite gaps. With gaps and no records, the result is `Unknown`.
        """
        if self.records:
            return build_value(self.records[-1])
        return Unknown(self.gaps) if self.gaps else Known(0.0)

    def aggregate_all(self, summarize: Callable[[Sequence[T]], Known | None]) -> FeatureValue:
        """Return the feature value that `summarize` computes from the records, with all of the gaps."""
        return build_feature(summarize(self.records) if self.records else None, self.gaps)

    def select_latest(self, select: Callable[[Sequence[T]], Known | None]) -> FeatureValue:
        """Return the value that `select` picks, with the gaps that could hide a later value."""
        value = select(self.records) if self.records else None
        time = value and value.time
        return build_feature(value, (gap for gap in self.gaps if not (time and _is_superseded(gap, time))))

    def select_earliest(self, select: Callable[[Sequence[T]], Known | None]) -> FeatureValue:
        """Return the value that `select` picks, with the gaps that could hide an earlier value."""
        value = select(self.records) if self.records else None
        time = value and value.time
        gaps = (gap for gap in self.gaps if not (time and gap.time and gap.time >= time))
        return build_feature(value, gaps)


def _is_superseded(gap: Gap, time: datetime) -> bool:
    """Return whether a result at `time` makes `gap` irrelevant.

    A rejected number at the same instant is not superseded, because it may be the worse value.
    """
    if gap.time == time:
        return gap.cause != GapCause.UNREADABLE and not any(map(str.isdigit, gap.raw_value or ""))
    return gap.time is not None and gap.time < time
