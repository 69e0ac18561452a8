"""The analysis pipeline, from a recording's file to its findings and features."""

import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from eeg_features.block_selection import STANDARD_CLEAN_SECONDS, SelectedBlock, check_duration, select_block
from eeg_features.epochs import EPOCH_SECONDS
from eeg_features.errors import RecordingError
from eeg_features.eye_movements import remove_eye_movements
from eeg_features.features import extract_features
from eeg_features.formats import open_recording
from eeg_features.identity import RecordingIdentity
from eeg_features.interpretation import derive_findings
from eeg_features.pattern_classifier import classify_patterns
from eeg_features.patterns import detect_patterns
from eeg_features.prescan import Spectrogram, prescan_recording

type ProgressCallback = Callable[[str, float], None]  # a stage's description, and the completed fraction


class EegAnalysis(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `analyse`."""

    identity: RecordingIdentity
    duration_seconds: float  # from the start time to the end, gaps included
    is_last_record_truncated: bool  # if true, only the complete records were read
    block: SelectedBlock
    findings: dict[str, float]  # keys are in `findings.FINDING_LABELS`
    features: dict[str, float]  # keys are in `features.FEATURE_LABELS`
    spectrogram: Spectrogram
    uses_site_classifier: bool  # false if the built-in detectors gave the pattern scores


def analyse(
    path: str | os.PathLike[str],
    min_seconds: float = STANDARD_CLEAN_SECONDS,
    progress: ProgressCallback | None = None,
    pattern_classifier: Path | None = None,
) -> EegAnalysis:
    """Return the findings and features of the recording at `path`.

    `min_seconds` is the minimum duration of clean signal. `pattern_classifier` is an ONNX model that replaces
    the built-in pattern detectors. Raises `RecordingError` for any file that cannot be scored.
    """
    if not EPOCH_SECONDS <= min_seconds <= STANDARD_CLEAN_SECONDS:
        raise RecordingError(
            f"The minimum length must be from {EPOCH_SECONDS} to {STANDARD_CLEAN_SECONDS} seconds."
        )
    report_progress = progress or (lambda stage, fraction: None)
    try:
        with open_recording(Path(path)) as recording:
            check_duration(recording, min_seconds)
            scanned_segments, spectrogram = prescan_recording(
                recording, lambda fraction: report_progress("Searching the recording", 0.6 * fraction)
            )
            report_progress("Filtering the chosen block", 0.6)
            block, epochs = select_block(recording, scanned_segments, min_seconds)
    except OSError as error:
        # The error's message contains the file name, which may identify the patient.
        raise RecordingError(f"The recording cannot be read: {error.strerror}.") from None
    report_progress("Reading the findings", 0.7)
    corrected_epochs, blink_mask = remove_eye_movements(epochs)
    if pattern_classifier:
        scores = classify_patterns(epochs, pattern_classifier)
    else:
        scores = detect_patterns(corrected_epochs)
    findings = derive_findings(corrected_epochs, blink_mask, scores)
    report_progress("Computing the features", 0.8)
    features = extract_features(epochs, block.frontal_leads, scores)
    report_progress("Done", 1.0)
    return EegAnalysis(
        identity=recording.identity,
        duration_seconds=recording.duration_seconds,
        is_last_record_truncated=recording.is_last_record_truncated,
        block=block,
        findings=findings,
        features=features,
        spectrogram=spectrogram,
        uses_site_classifier=pattern_classifier is not None,
    )
