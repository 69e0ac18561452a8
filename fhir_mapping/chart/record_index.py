"""An index that converts resources to records lazily.

Most of a long chart is never queried, and so is never converted.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from fhir_mapping.chart.records import ChartRecord, EncounterRecord
from fhir_mapping.fhir.times import MIN_DATETIME

type TimedRecord = ChartRecord | EncounterRecord


class RecordIndex[Resource, Record: TimedRecord]:
    """Resources grouped by `get_group_key`, and looked up by the keys from `get_index_keys`.

    The resources of a group have the same index keys, so the keys are computed once per group.
    """

    def __init__(
        self,
        resources: Iterable[Resource],
        get_group_key: Callable[[Resource], Hashable],
        get_index_keys: Callable[[Resource], Iterable[str]],
        convert: Callable[[Resource], Record],
    ) -> None:
        groups: dict[Hashable, list[Resource]] = defaultdict(list)
        for resource in resources:
            groups[get_group_key(resource)].append(resource)
        self._groups = list(groups.values())
        self._index_entries = [
            (key, group_index)
            for group_index, group in enumerate(self._groups)
            for key in get_index_keys(group[0])
        ]
        self._convert: Callable[[Resource], Record] = convert
        self._records_by_group: dict[int, list[Record]] = {}

    def get_all(self) -> list[Record]:
        return self._get_records(range(len(self._groups)))

    def find_by_prefix(self, prefixes: tuple[str, ...]) -> list[Record]:
        """Return the records with an index key that starts with one of `prefixes`, in time order."""
        return self._get_records({index for key, index in self._index_entries if key.startswith(prefixes)})

    def find_by_keys(self, keys: Iterable[str]) -> list[Record]:
        """Return the records with an index key in `keys`, in time order."""
        return self._get_records({group_index for key, group_index in self._index_entries if key in keys})

    def _get_records(self, group_indexes: Iterable[int]) -> list[Record]:
        records: list[Record] = []
        for group_index in group_indexes:
            if group_index not in self._records_by_group:
                self._records_by_group[group_index] = list(map(self._convert, self._groups[group_index]))
            records += self._records_by_group[group_index]
        return sort_by_time(records) if len(records) > 1 else records


def sort_by_time[Record: TimedRecord](records: Iterable[Record]) -> list[Record]:
    """Return `records` sorted by time and then by source, with undated records first."""
    return sorted(records, key=lambda record: (record.time or MIN_DATETIME, record.source))
