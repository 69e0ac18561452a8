import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata, spearmanr
from sklearn.feature_selection import f_regression

from cds_service.events.signal_reading import build_signal_reading
from cds_service.services.icans.grading import grade_reading
from eeg_features.analysis import analyse
from eeg_features.features import FEATURE_LABELS
from eeg_features.simulate import simulate
from immune_cds_core.errors import DataError
from model_artifacts.model import Model
from tests.eeg_features.test_findings import write_constant_classifier
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.serving import NOW, open_service
from tests.training.ici_site import invoke_train
from training.icans.site import pipeline, recordings
from training.icans.site.cohort import RecordingSource, read_graded_cohort
from training.icans.site.selection import select_mrmr_features

MODEL_ID = "icans-grade-signal"


@pytest.fixture(autouse=True)
def one_penalty(monkeypatch):
    monkeypatch.setattr(pipeline, "PENALTIES", (0.02,))


def simulate_random_features(patients=50, days=2):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((patients * days, len(FEATURE_LABELS))), columns=list(FEATURE_LABELS))
    return frame.assign(patient=np.repeat(np.arange(patients), days), grade=rng.integers(5, size=len(frame)))


def test_mrmr_agrees_with_a_plain_search():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 12)) @ rng.normal(size=(12, 12))
    grades = np.digitize(x[:, 0] + x[:, 5], [-3, 0, 3])
    relevance = f_regression(rankdata(x, axis=0), rankdata(grades))[0]
    redundancy = np.abs(spearmanr(x).statistic)
    selected_indices = [relevance.argmax()]
    while len(selected_indices) < 6:
        rest = set(range(12)) - set(selected_indices)
        selected_indices.append(
            max(rest, key=lambda i: relevance[i] / redundancy[i, selected_indices].mean())
        )
    assert select_mrmr_features(x, grades, 6) == selected_indices


def test_a_patient_does_not_leak_across_folds(tmp_path):
    """Each patient's days are copies, so any leak between folds would give a model."""
    frame = simulate_random_features(60, 1)
    pd.concat([frame] * 3).to_csv(tmp_path / "a.csv", index=False)
    assert "no better than chance" in invoke_train("eeg", tmp_path / "a.csv", "--out", tmp_path).stdout
    assert not (tmp_path / MODEL_ID).exists()


def test_features_that_the_service_cannot_compute_are_reported_only(tmp_path):
    frame = simulate_random_features()
    frame.assign(other=frame.grade + frame.variance)[["patient", "grade", "other", "skew"]].to_csv(
        tmp_path / "a.csv", index=False
    )
    output = invoke_train("eeg", tmp_path / "a.csv", "--out", tmp_path).stdout
    assert "cannot compute" in output and "Spearman 0.9" in output
    assert not (tmp_path / MODEL_ID).exists()


def test_five_days_a_patient_are_kept_across_the_grades(tmp_path):
    frame = simulate_random_features(1, 11).assign(
        grade=[0] * 6 + [3] * 4 + [4], date=[f"2024-01-{d}" for d in [*range(10, 20), 19]]
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    cohort = read_graded_cohort(RecordingSource(path=tmp_path / "a.csv", cache=tmp_path)).cohort
    assert cohort.flow["One recording a day"] == 10
    assert sorted(cohort.frame.grade) == [0, 0, 0, 3, 3]


def test_the_named_grade_column_is_the_only_one_read(tmp_path):
    simulate_random_features(5, 1).assign(grade=1, neuro=3).to_csv(tmp_path / "a.csv", index=False)
    source = RecordingSource(path=tmp_path / "a.csv", cache=tmp_path, grade_column="Neuro")
    assert set(read_graded_cohort(source).cohort.frame.grade) == {3}
    with pytest.raises(DataError, match="no column for nero"):
        read_graded_cohort(replace(source, grade_column="nero"))


def build_graded_source(directory, *rows):
    (directory / "g.csv").write_text("\n".join(["file,patient,grade", *rows]))
    return RecordingSource(
        path=directory, grades=[directory / "g.csv"], cache=directory / "c", min_seconds=10, jobs=1
    )


@pytest.mark.parametrize(
    ("rows", "expected_patients"),
    [
        (["a/day1.edf,a,4", "b/day1.edf,b,0"], ["b"]),
        (["D:\\EEG\\b\\day1.edf,b,0", "D:\\EEG\\a\\day1.edf,a,4"], ["b"]),
        (["day1.edf,a,4", "b/day1.edf,b,0"], []),
        (["day1,b,0", "b/day1.edf,b,0"], ["b"]),
    ],
)
def test_a_recording_never_takes_another_patients_grade(rows, expected_patients, tmp_path):
    (tmp_path / "b").mkdir()
    simulate(tmp_path / "b/day1.edf", 0, seconds=12)
    assert (
        list(read_graded_cohort(build_graded_source(tmp_path, *rows)).cohort.frame.patient)
        == expected_patients
    )


def test_a_model_of_our_detectors_does_not_score_a_sites_classifier(tmp_path, monkeypatch):
    rows = simulate_random_features(100, 1).assign(
        pattern_gpd=lambda rows: rows.grade / 5 + rows.pattern_gpd / 10
    )
    measurements = [
        {"digest": i, **row} for i, row in enumerate(rows[list(FEATURE_LABELS)].to_dict("records"))
    ]
    monkeypatch.setattr("training.icans.site.cohort.analyse_recordings", lambda *_: measurements)
    for row in rows.index:
        (tmp_path / f"{row}.edf").touch()
    source = build_graded_source(tmp_path, *(f"{row},{row},{grade}" for row, grade in rows.grade.items()))
    model = pipeline.train_eeg(source, tmp_path / "out", pipeline.PENALTIES).model
    path = simulate(tmp_path / "new.edf", 2, seconds=20)
    classifier_path = write_constant_classifier(tmp_path / "site.onnx", [0.1, 0.15, 0.02, 0.6, 0.05, 0.08])
    for pattern_classifier, is_rejected in ((None, False), (classifier_path, True)):
        reading = build_signal_reading(analyse(path, 10, pattern_classifier=pattern_classifier), NOW)
        assessment = grade_reading({MODEL_ID: model}, [], reading).assessment
        assert ("pattern_classifier" in assessment.excluded_by) == is_rejected
        assert ("pattern classifier" in (assessment.reason or "")) == is_rejected
    open_service(tmp_path, models=str(tmp_path / "out"))


def test_recordings_are_read_once_and_bad_ones_are_counted(tmp_path, monkeypatch):
    directory = tmp_path / "eeg"
    (directory / "ward").mkdir(parents=True)
    first = simulate(directory / "ward/A.EDF", 0, seconds=20)
    simulate(directory / "b.edf", 2, seconds=20)
    (directory / "copy.edf").write_bytes(first.read_bytes())
    (directory / "bad.edf").write_text("not a recording")
    rows = "".join(f"{name};p;1\n" for name in ["ward\\a.edf", "b", "copy", "bad", "gone"])
    (tmp_path / "g.csv").write_text(f"File;Patient;ICANS\n{rows}")
    source = RecordingSource(
        path=directory, grades=[tmp_path / "g.csv"], cache=tmp_path / "c", min_seconds=10, jobs=1
    )
    cohort = read_graded_cohort(source).cohort
    assert list(cohort.flow.values()) == [5, 4, 3, 2, 2]
    assert cohort.frame.power_delta.iloc[0] == analyse(first, 10).features["power_delta"]

    files_read = []
    monkeypatch.setattr(
        recordings, "analyse", lambda path, *rest: files_read.append(path.name) or analyse(path, *rest)
    )
    pd.testing.assert_frame_equal(read_graded_cohort(source).cohort.frame, cohort.frame)
    assert files_read == ["bad.edf"]
    read_graded_cohort(replace(source, min_seconds=12))
    assert "b.edf" in files_read


def test_the_model_grades_a_new_recording_in_the_service(tmp_path):
    rng = np.random.default_rng(0)
    typical = [
        analyse(simulate(tmp_path / f"{severity}.edf", severity, seconds=30), 10).features
        for severity in range(4)
    ]
    typical = pd.DataFrame(typical)
    grades = np.tile(np.arange(4), 25)
    frame = typical.iloc[grades] + rng.normal(size=(100, typical.shape[1])) * typical.std().to_numpy() / 2
    frame["coherence_delta_fp1fp2_f7f8"] = frame.coherence_delta_fp1fp2_f7f8.abs()
    ferritin = np.repeat(np.tile([300, 900], 25), 2) + rng.normal(size=100)
    frame.assign(patient=np.arange(100) // 2, grade=grades, ferritin=ferritin).to_csv(
        tmp_path / "a.csv", index=False
    )
    invoke_train("eeg", tmp_path / "a.csv", "--out", tmp_path / "out")
    card = Model(tmp_path / "out" / MODEL_ID).card
    assert card.validation[0]["spearman"] > 0.9
    [clinical] = card.tables["Clinical columns against each patient's highest score"]
    assert (clinical["column"], clinical["n"]) == ("ferritin", 50) and clinical["spearman"] > 0.6

    eeg_service = EegServiceFixture(open_service(tmp_path, models=str(tmp_path / "out")))
    eeg_service.post_and_process(get_recording_resources(3))
    assessment = eeg_service.fetch_assessment()
    assert (assessment["model"], assessment["evidence"]) == (MODEL_ID, "local")
    assert assessment["score"] == pytest.approx(3, abs=0.5)


def test_the_ranking_reaches_the_target_on_e_cam_s(data_directory, tmp_path, monkeypatch):
    monkeypatch.undo()
    features, *grade_files = (
        data_directory / f"eeg/e-cam-s/{name}_alldata.csv" for name in ("features", "CAMS", "subjectIDs")
    )
    grades = [argument for grade_file in grade_files for argument in ("--grades", grade_file)]
    output = invoke_train("eeg", features, *grades, "--grade-column", "CAMS", "--out", tmp_path).stdout
    assert float(re.search(r"Spearman (\S+)", output)[1]) >= 0.64
    assert not (tmp_path / MODEL_ID).exists()
