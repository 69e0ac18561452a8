"""Reading of the charts in a Bulk FHIR export, with local codes and notes for the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from fhir_mapping.bulk.export import open_export
from fhir_mapping.bulk.export_summary import ExportSummary
from fhir_mapping.chart.chart import Chart
from fhir_mapping.terminology.local_codes import read_local_codes
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.errors import DataError
from immune_cds_core.progress import print_progress, track_progress

MAX_INDEX_TIME = datetime(3000, 1, 1, tzinfo=UTC)


@contextmanager
def open_export_charts(
    path: Path, local_codes: Path | None, zone: tzinfo, *, require_complete: bool = True
) -> Iterator[tuple[Iterator[Chart], list[str]]]:
    """Open the export at `path`, and yield its charts and the notes for the report.

    With `require_complete`, an export with a missing file is rejected: surviving patients would appear lost
    to follow-up, which would bias the outcomes.
    """
    print_progress("Sorting the export by patient")
    terminology = Terminology(read_local_codes(local_codes, print_progress) if local_codes else None)
    with open_export(path) as export:
        if require_complete:
            _check_export_complete(export.summary)
        patient_count = export.summary.resource_counts["Patient"]
        charts = track_progress(export.iter_charts(terminology, zone), "Reading charts", patient_count)
        yield iter(charts), _build_export_notes(export.summary)


def _check_export_complete(summary: ExportSummary) -> None:
    """Raise `DataError` if files are missing or empty, and warn of any other data loss."""
    if not summary.incomplete_types:
        return
    problems = [
        *(f"{file_name} is empty" for file_name in summary.empty_files),
        *(f"a page beside {page.file} is missing" for page in summary.pages if not page.patient_id),
        *(
            f"a file of {resource_type} in its manifest is missing"
            for resource_type in summary.missing_file_kinds
        ),
        *(
            f"it has {count:,} fewer {name} than its manifest"
            for name, count in summary.missing_resource_counts.items()
        ),
    ]
    if problems:
        raise DataError(
            f"The export is incomplete, so its outcomes would be wrong: {problems[0]}. "
            "Fetch it again, or remove an empty file if the server had nothing to send."
        )
    resource_types = " and ".join(summary.incomplete_types)
    print_progress(f"Some {resource_types} records were lost, so follow-up may look shorter than it was.")


def _build_export_notes(summary: ExportSummary) -> list[str]:
    values_by_description = {
        "Lines that could not be read": summary.malformed_line_count,
        "Errors that the server reported while exporting": summary.server_error_count,
        "Types of which records were lost": ", ".join(summary.incomplete_types),
        "Types that the export lacks": ", ".join(summary.absent_types),
    }
    return [f"{description}: {value}." for description, value in values_by_description.items() if value]
