"""Agreement between the findings detected in the signal and labelled public recordings."""

import csv
import tempfile
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import edfio

from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from eeg_features.findings import FINDING_LABELS
from eeg_features.montage import find_montage
from eeg_features.simulate import simulate_eye_movements
from immune_cds_core.values import Known
from model_artifacts.model import Model
from model_artifacts.rules import Rule
from model_artifacts.scoring import assess
from training.evaluation.metrics import ReportTable, build_discrimination_entry

FINDING_BY_CAPTION = {
    "Diffuse delta": "delta",
    "GRDA": "grda",
    "GPD": "gpds",
    "Moderately low voltage": "low_voltage",
    "Extreme low voltage": "extreme_low_voltage",
    "Burst suppression": "burst_suppression",
}
REPORTED_FINDINGS = {"slowing": "Background below 8 Hz", "delta": "Background in the delta band"} | {
    name: label for name, label in FINDING_LABELS.items() if name != "background_frequency"
}
NORMAL_LABELS = dict.fromkeys(REPORTED_FINDINGS, False) | {"posterior_dominant_rhythm": True}
WORST_SEVERITY = "20"
VOLUNTEER_FILES = [f"healthy/Subject{n:02}_1.edf" for n in range(4)] + [
    f"healthy-more/Subject{n:02}.edf" for n in (4, 11, *range(16, 21), *range(23, 36))
]
# Each group's recordings alternate between these splits, by name. Tune detectors on the second only.
SPLIT_NAMES = ("Held out", "Development")
BLINK_MICROVOLTS = 200
GAZE_SHIFT_MICROVOLTS = 100

type LabelledRecording = tuple[Path, dict[str, bool]]


class Clip(NamedTuple):
    """A labelled recording and the findings detected in it."""

    split_name: str
    labels: dict[str, bool]  # only those that its source gives
    findings: dict[str, float]  # empty if the recording was rejected
    eye_artifact_findings: dict[str, float] | None  # for healthy recordings, with simulated eye movements

    @property
    def is_healthy(self) -> bool:
        return self.labels == NORMAL_LABELS

    def get_detection(self, name: str) -> bool | None:
        """Return whether the finding `name` was detected, or None if it could not be assessed."""
        if threshold_hertz := {"slowing": 8, "delta": 4}.get(name):
            hertz = self.findings.get("background_frequency")
            return None if hertz is None else hertz < threshold_hertz
        return bool(self.findings[name]) if name in self.findings else None


def read_clips(data_directory: Path) -> list[Clip]:
    return [
        Clip(
            SPLIT_NAMES[index % 2],
            labels,
            _detect_findings(path),
            _detect_with_eye_artifacts(path, index) if labels == NORMAL_LABELS else None,
        )
        for group in _group_recordings(data_directory / "eeg")
        for index, (path, labels) in enumerate(sorted(group))
    ]


def tabulate_agreement(clips: list[Clip]) -> ReportTable:
    """Return the confusion counts of each finding, for each split."""
    table = []
    for split_name, (name, label) in product(SPLIT_NAMES, REPORTED_FINDINGS.items()):
        pairs = [
            (clip.labels[name], clip.get_detection(name))
            for clip in clips
            if clip.split_name == split_name and name in clip.labels
        ]
        table.append(
            {
                "half": split_name,
                "finding": label,
                "found": pairs.count((True, True)),
                "missed": pairs.count((True, False)),
                "false_alarms": pairs.count((False, True)),
                "rightly_absent": pairs.count((False, False)),
                "not_judged": sum(detection is None for _, detection in pairs),
            }
        )
    return table


def tabulate_separation(clips: list[Clip], model: Model, max_grade_rule: Rule) -> ReportTable:
    """Return, for each split, how well the scores separate patients from healthy volunteers."""

    def compute_scores(recording_findings: Iterable[dict[str, float] | None]) -> list[float]:
        """Return the score of each recording that is scored."""
        inputs = [
            {name: Known(value) for name, value in findings.items()}
            for findings in recording_findings
            if findings
        ]
        max_grade = len(model.card.classes) - 1
        evaluations = (assess([model], [max_grade_rule], feature_values) for feature_values in inputs)
        all_scores = [
            max_grade if rule_result.is_met else result.score for [result], [rule_result] in evaluations
        ]
        return [score for score in all_scores if score is not None]

    table = []
    for split_name in SPLIT_NAMES:
        split_clips = [clip for clip in clips if clip.split_name == split_name]
        healthy_clips = [clip for clip in split_clips if clip.is_healthy]
        patient_clips = [clip for clip in split_clips if not clip.is_healthy]
        healthy_scores = compute_scores(clip.findings for clip in healthy_clips)
        patient_scores = compute_scores(clip.findings for clip in patient_clips)
        eye_artifact_scores = compute_scores(clip.eye_artifact_findings for clip in healthy_clips)
        y = [False] * len(healthy_scores) + [True] * len(patient_scores)
        entry = build_discrimination_entry(
            f"{split_name}: ill against healthy", y, healthy_scores + patient_scores
        )
        table.append(
            {
                **entry,
                "not_scored": len(healthy_clips + patient_clips) - len(healthy_scores + patient_scores),
                "healthy": len(healthy_clips),
                "healthy_1_or_less": sum(score <= 1 for score in healthy_scores),
                "healthy_above_1": sum(score > 1 for score in healthy_scores),
                "with_eyes_1_or_less": sum(score <= 1 for score in eye_artifact_scores),
                "with_eyes_above_1": sum(score > 1 for score in eye_artifact_scores),
                "highest_healthy_score": round(max(healthy_scores + eye_artifact_scores), 2),
                "ill_scored_1_or_less": sum(score <= 1 for score in patient_scores),
            }
        )
    return table


def _detect_with_eye_artifacts(path: Path, seed: int) -> dict[str, float]:
    edf = edfio.read_edf(path)
    electrodes = find_montage(edf.labels).channel_names
    artifacts = simulate_eye_movements(
        int(edf.duration) + 1,
        int(edf.signals[0].sampling_frequency),
        BLINK_MICROVOLTS,
        GAZE_SHIFT_MICROVOLTS,
        seed,
    )
    for channel, electrode in electrodes.items():
        signal = edf.signals[channel]
        signal.update_data(signal.data + artifacts[electrode][: len(signal.data)])
    with tempfile.NamedTemporaryFile() as temporary_file:
        edf.write(temporary_file.name)
        return _detect_findings(Path(temporary_file.name))


def _detect_findings(path: Path) -> dict[str, float]:
    path.stat()  # a missing file must fail the build; a rejected recording is only counted
    try:
        return analyse(path, min_seconds=10).findings
    except RecordingError:
        return {}


def _group_recordings(directory: Path) -> list[list[LabelledRecording]]:
    """Return the labelled recordings, grouped by source.

    The two suppressed pages form a separate group, so that each split has one.
    """
    pages = list(_iter_encephalopathy_clips(directory))
    suppressed_pages = [
        page for page in pages if page[1].get("burst_suppression") or page[1].get("extreme_low_voltage")
    ]
    volunteers = [(directory / name, NORMAL_LABELS) for name in VOLUNTEER_FILES]
    return [
        volunteers,
        suppressed_pages,
        [page for page in pages if page not in suppressed_pages],
        list(_iter_critical_care_clips(directory)),
    ]


def _iter_encephalopathy_clips(directory: Path) -> Iterator[LabelledRecording]:
    for row in _read_csv_rows(directory / "encephalopathy-clips/labels.csv"):
        captions = row["findings"].split("; ")
        labels = {name: caption in captions for caption, name in FINDING_BY_CAPTION.items()}
        labels["slowing"] = labels["delta"] or "Diffuse theta" in captions
        if row["ve_cam_s"] == WORST_SEVERITY:  # such a page lists only its worst findings
            labels = {name: True for name, is_present in labels.items() if is_present}
        path = directory / "encephalopathy-clips" / row["file"]
        yield path, NORMAL_LABELS if captions == ["Normal"] else labels


def _iter_critical_care_clips(directory: Path) -> Iterator[LabelledRecording]:
    for row in _read_csv_rows(directory / "iiic-clips/labels.csv"):
        votes = {column: int(count) for column, count in row.items() if column.startswith("votes_")}
        top_vote_column = max(votes, key=votes.__getitem__)
        labels = {"grda": top_vote_column == "votes_grda", "gpds": top_vote_column == "votes_gpd"}
        yield directory / f"iiic-clips/{row['name']}.edf", labels


def _read_csv_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
