"""A reader for a Bulk FHIR export or a directory of Bundles, by patient and in bounded memory.

    with open_export(directory) as export:
        for chart in export.iter_charts():
            ...
        export.summary.malformed_lines

The first pass indexes the lines by patient, as Arrow files in a private directory. The second pass builds the
charts. Both consist of independent tasks: `map_tasks` runs those of the first pass, and
`BulkExport.build_shards` returns those of the second.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, tzinfo
from functools import partial
from itertools import pairwise
from pathlib import Path

from fhir_mapping.bulk.cache import IndexCache, get_shared_index_name, lock_cache_directory
from fhir_mapping.bulk.export_summary import ExportSummary, get_possible_file_types
from fhir_mapping.bulk.files import BulkExportError, FileSpan, find_spans
from fhir_mapping.bulk.index_segments import HASH_SLOT_COUNT
from fhir_mapping.bulk.indexer import IndexTaskResult, index_spans
from fhir_mapping.bulk.prefilter import ExportRequirements, ResourcePrefilter
from fhir_mapping.bulk.shard_reader import Shard
from fhir_mapping.bulk.shared_index import build_shared_index, is_index_intact
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY, Chart
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.files import create_scratch_directory

SPAN_BYTES = 64 << 20
MAX_SHARD_ROWS = 1_500_000

_DATA_FILE_PATTERN = re.compile(r"json|\.(xml|zip|7z|tar|bz2|xz|zst|part|crdownload)$", re.IGNORECASE)

type TaskMapper = Callable[
    [Callable[[list[FileSpan]], IndexTaskResult], list[list[FileSpan]]], Iterable[IndexTaskResult]
]


class BulkExport:
    """An indexed export: its summary, and access to its charts."""

    def __init__(self, directory: Path, results: Sequence[IndexTaskResult], other_files: list[str]) -> None:
        self.summary = ExportSummary(other_files=other_files)
        # For example, a file that is still zipped. Documentation files are not lost data.
        unread_data_files = [path for path in other_files if _DATA_FILE_PATTERN.search(Path(path).name)]
        self.summary.damaged_types.update(*map(get_possible_file_types, unread_data_files))
        line_counts: Counter[str] = Counter()
        file_kinds: set[tuple[str, str]] = set()
        spans = [span for result in results for span in result.spans]
        sorted_spans = sorted(spans, key=lambda item: (item[0].path, item[0].start))
        for span, line_count, span_summary in sorted_spans:
            self.summary.merge_span_summary(span_summary, line_counts[span.path])
            line_counts[span.path] += line_count
            file_kinds.update((name, span.path) for name in span_summary.get_file_kinds())
        self.summary.finalize(Counter(name for name, _ in file_kinds))
        self._segment_paths = [directory / name for result in results for name in result.segment_names]
        self._row_count = sum(result.row_count for result in results)
        self._fingerprints = {span.path: span.fingerprint for span, *_ in spans if not span.is_gzipped}
        self._shared_file_names = [name for result in results for name in result.shared_file_names]
        self._shared_index_path = directory / get_shared_index_name(results)
        if not is_index_intact(self._shared_index_path):
            build_shared_index(self._shared_index_path, self._shared_file_names)

    def build_shards(self, min_count: int = 1) -> list[Shard]:
        """Return at least `min_count` shards that partition the patients, up to `HASH_SLOT_COUNT`."""
        shard_count = min(max(min_count, math.ceil(self._row_count / MAX_SHARD_ROWS)), HASH_SLOT_COUNT)
        slot_boundaries = [HASH_SLOT_COUNT * index // shard_count for index in range(shard_count + 1)]
        common_arguments = (
            self._segment_paths,
            self._fingerprints,
            self._shared_index_path,
            bool(self._shared_file_names),
        )
        gaps = self.summary.gaps, self.summary.patient_gaps
        return [
            Shard(*common_arguments, range(*slot_range), *gaps) for slot_range in pairwise(slot_boundaries)
        ]

    def iter_charts(
        self,
        terminology: Terminology = STANDARD_TERMINOLOGY,
        zone: tzinfo = UTC,
        requirements: ExportRequirements | None = None,
    ) -> Iterator[Chart]:
        """Yield every patient's chart, in arbitrary order.

        Without `requirements`, the charts contain every resource.
        """
        prefilter = ResourcePrefilter(requirements, terminology) if requirements else None
        for shard in self.build_shards():
            yield from shard.iter_charts(terminology, zone, prefilter)


@contextmanager
def open_export(
    directory: Path,
    *,
    scratch_directory: Path | None = None,
    cache_directory: Path | None = None,
    map_tasks: TaskMapper = map,
    span_bytes: int = SPAN_BYTES,
) -> Iterator[BulkExport]:
    """Index the export in `directory` and yield it.

    The index segments are stored in `cache_directory`, or else in a temporary directory inside
    `scratch_directory`.
    """
    try:
        spans, other_files = find_spans(directory.absolute(), span_bytes)
    except OSError as error:
        raise BulkExportError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if cache_directory:
        directory_context = lock_cache_directory(cache_directory, directory)
    else:
        directory_context = create_scratch_directory(scratch_directory)
    with directory_context as index_directory:
        index_cache = IndexCache(index_directory)
        results = index_cache.load_valid_results(spans)
        indexed_spans = {span for result in results for span, *_ in result.spans}
        pending_spans = [span for span in spans if span not in indexed_spans]
        if tasks := _group_spans_into_tasks(pending_spans, span_bytes):
            new_results = map_tasks(partial(index_spans, directory=str(index_directory)), tasks)
            results += map(index_cache.save_result, new_results)
        export = BulkExport(index_directory, results, other_files)
        if not export.summary.resource_counts["Patient"]:
            message = f"{directory} holds no readable Patient, as NDJSON or in a Bundle."
            if export.summary.malformed_lines:
                first = export.summary.malformed_lines[0]
                message += f" {first.file}, line {first.line}: {first.reason}."
            raise BulkExportError(message)
        yield export


def _group_spans_into_tasks(spans: list[FileSpan], task_bytes: int) -> list[list[FileSpan]]:
    """Return `spans` grouped into tasks of about `task_bytes` each, largest first.

    A gzipped span counts as ten times its size, which is FHIR's usual compression ratio.
    """
    estimated_bytes = {span: span.size * (10 if span.is_gzipped else 1) for span in spans}
    tasks: list[list[FileSpan]] = []
    remaining_bytes = 0
    for span in sorted(spans, key=lambda span: -estimated_bytes[span]):
        if estimated_bytes[span] > remaining_bytes or not tasks:
            tasks.append([])
            remaining_bytes = task_bytes
        tasks[-1].append(span)
        remaining_bytes -= estimated_bytes[span]
    return tasks
