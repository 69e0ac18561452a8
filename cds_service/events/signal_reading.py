"""Conversion of a recording's analysis to a reading, with its date checked against the report."""

from datetime import datetime, timedelta, tzinfo
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cds_service.events.reading import (
    ROUTINE_EEG_DURATION,
    EegReading,
    RecordingHeader,
    SpectrogramThumbnail,
    UnusableError,
    get_recording_period,
    get_result_references,
)
from eeg_features.analysis import EegAnalysis, analyse
from eeg_features.errors import RecordingError
from eeg_features.patterns import CLASSIFIER_FLAG_FEATURE
from fhir_mapping.chart.eeg_report import get_recording_date
from fhir_mapping.fhir.resources import DiagnosticReport
from fhir_mapping.fhir.times import parse_start_time

# A header's time has no time zone, and no zone's UTC offset exceeds this.
MAX_UTC_OFFSET = timedelta(hours=14)
THUMBNAIL_COLUMNS = 72
BINS_PER_ROW = 2


def read_signal(path: Path, report: DiagnosticReport, zone: tzinfo, classifier: Path | None) -> EegReading:
    try:
        analysis = analyse(path, pattern_classifier=classifier)
    except RecordingError as error:
        cause = str(error).rstrip(".")
        raise UnusableError(cause[0].lower() + cause[1:] if cause[1].islower() else cause) from error
    reading = build_signal_reading(analysis, *_resolve_start_time(analysis, report, zone))
    return replace(reading, result_references=get_result_references(report))


def build_signal_reading(
    analysis: EegAnalysis, recording_start: datetime, has_time_of_day: bool = True
) -> EegReading:
    block = analysis.block
    identity = analysis.identity
    start = recording_start + timedelta(seconds=block.start_seconds)
    has_time_of_day = has_time_of_day and block.is_start_exact
    return EegReading(
        source="signal",
        start=start,
        end=start + (timedelta(seconds=block.duration_seconds) if has_time_of_day else timedelta(days=1)),
        has_time_of_day=has_time_of_day,
        findings=analysis.findings,
        features=analysis.features | {CLASSIFIER_FLAG_FEATURE: float(analysis.uses_site_classifier)},
        header=RecordingHeader(
            patient_id=identity.patient_id,
            name=identity.name,
            birth_date=identity.birth_date,
            free_text=identity.free_text,
        ),
        thumbnail=_build_thumbnail(analysis),
        is_truncated=analysis.is_last_record_truncated,
    )


def _resolve_start_time(
    analysis: EegAnalysis, report: DiagnosticReport, zone: tzinfo
) -> tuple[datetime, bool]:
    """Return when the recording started, and whether the time of day is known."""
    header_start = analysis.identity.start
    period = get_recording_period(report, zone)
    has_time_of_day = len(get_recording_date(report)) > 10
    mismatch_error = UnusableError("the date in the recording contradicts the report")
    if period is None:
        if header_start is None:
            raise UnusableError("neither the report nor the recording says on which day it was made")
        issued = parse_start_time(report.issued, zone)
        if issued and header_start.replace(tzinfo=zone) > issued + MAX_UTC_OFFSET:
            raise mismatch_error
        return header_start.replace(tzinfo=zone), True
    start, end = period
    if header_start is None:
        return start, has_time_of_day
    duration = timedelta(seconds=analysis.duration_seconds)

    def overlaps_report(recording_start: datetime, tolerance: timedelta) -> bool:
        return recording_start - tolerance <= end and start <= recording_start + duration + tolerance

    for recording_start in (header_start.replace(tzinfo=start.tzinfo), header_start.replace(tzinfo=zone)):
        if overlaps_report(recording_start, ROUTINE_EEG_DURATION):
            return recording_start, True
    # A report time in UTC does not reveal the recorder's zone. Any other offset is close to the hospital's.
    tolerance = MAX_UTC_OFFSET if has_time_of_day and not start.utcoffset() else timedelta(hours=3)
    recording_start = header_start.replace(tzinfo=start.tzinfo)
    if overlaps_report(recording_start, tolerance):
        return (start, True) if has_time_of_day else (recording_start, True)
    raise mismatch_error


def _build_thumbnail(analysis: EegAnalysis) -> SpectrogramThumbnail:
    """Return the spectrogram, downsampled by averaging power over time and frequency bins."""
    spectrogram = analysis.spectrogram
    block = analysis.block
    power = np.ma.masked_invalid(10 ** (spectrogram.decibels / 10))
    time_bin_count = power.shape[1]
    column_indices = np.arange(time_bin_count) * min(THUMBNAIL_COLUMNS, time_bin_count) // time_bin_count
    columns = np.ma.stack(
        [power[:, column_indices == index].mean(axis=1) for index in range(column_indices[-1] + 1)], axis=1
    )
    row_count = len(spectrogram.frequencies_hz) // BINS_PER_ROW
    cells = columns[: row_count * BINS_PER_ROW].reshape(row_count, BINS_PER_ROW, -1).mean(axis=1)
    frequencies_hz = spectrogram.frequencies_hz[: row_count * BINS_PER_ROW].reshape(row_count, -1)
    return SpectrogramThumbnail(
        seconds=float(spectrogram.edge_seconds[-1]),
        hertz=tuple(frequencies_hz.mean(axis=1).tolist()),
        decibels=tuple(map(tuple, (10 * np.ma.log10(cells)).round().astype(int).tolist())),
        block=(float(block.start_seconds), float(block.start_seconds + block.duration_seconds)),
    )
