"""The `immune-cds eeg` command."""

import json
from dataclasses import replace
from datetime import date, datetime

import pytest
from click.testing import CliRunner

from eeg_features.simulate import simulate
from immune_cds.cli.main import main
from tests.eeg_features.edf_writer import build_edf_bytes, simulate_channels


def run_eeg_command(*arguments):
    return CliRunner().invoke(main, ["eeg", *map(str, arguments)])


def create_clip_arguments(directory, severity, **header):
    """Write a 60-second simulated recording and return the command arguments that score it."""
    return simulate(directory / "clip.edf", severity, seconds=60, **header), "--min-seconds", 30


def test_the_command_writes_json_and_an_image(tmp_path):
    output = json.loads(
        run_eeg_command(
            *create_clip_arguments(tmp_path, 3), "--json", "--picture", tmp_path / "eeg.png"
        ).stdout
    )
    assert (tmp_path / "eeg.png").stat().st_mode & 0o777 == 0o600
    assessment = output["assessment"]
    assert (assessment["evidence"], output["findings"]["gpds"], output["block"]["start"]) == (
        "experimental",
        1,
        0,
    )
    assert assessment["score"] > 2 and len(output["features"]) >= 92
    assert not any("time" in model_input for model_input in assessment["inputs"]), "the header gives no date"
    assert (tmp_path / "eeg.png").read_bytes().startswith(b"\x89PNG")


def test_burst_suppression_is_a_warning_with_no_number(tmp_path):
    output = run_eeg_command(*create_clip_arguments(tmp_path, 4), "--picture", tmp_path / "eeg.svg").stdout
    assert "warning" in output and "top of the scale" in output and "%" not in output


def test_a_truncated_recording_is_scored_with_a_note(tmp_path):
    path, *options = create_clip_arguments(tmp_path, 0)
    assert "cut short" not in run_eeg_command(path, *options).stdout
    path.write_bytes(path.read_bytes()[:-1000])
    output = " ".join(run_eeg_command(path, *options).stdout.replace("│", " ").split())
    assert "expected grade 0.3" in output and "cut short" in output
    assert "cut short" in json.loads(run_eeg_command(path, *options, "--json").stdout)["notes"][-1]


def test_an_unclear_background_is_left_to_a_clinician(tmp_path):
    low_amplitude_channels = [
        replace(channel, microvolts=channel.microvolts / 10) for channel in simulate_channels(0)
    ]
    (tmp_path / "faint.edf").write_bytes(build_edf_bytes(low_amplitude_channels))
    output = json.loads(run_eeg_command(tmp_path / "faint.edf", "--min-seconds", 10, "--json").stdout)
    assert output["assessment"]["reason_codes"] == ["eeg-unclear"]
    assert "needs a clinician's reading" in output["assessment"]["reason"]


def test_a_child_in_the_header_is_not_scored(tmp_path):
    header = {"birth_date": date(2016, 2, 29), "start": datetime.fromisoformat("2026-11-05T09:00")}
    result = run_eeg_command(*create_clip_arguments(tmp_path, 2, **header), "--json")
    assessment = json.loads(result.stdout)["assessment"]
    assert (assessment["reason_codes"], assessment["excluded_by"]) == (["outside-population"], ["age"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [((), "lasts 60 s, and 540 s"), (("--picture", "eeg.doc"), ".png"), (("--min-seconds", 1), "range")],
)
def test_an_error_names_its_cause(tmp_path, options, cause):
    result = run_eeg_command(create_clip_arguments(tmp_path, 0)[0], *options)
    assert result.exit_code and cause in result.stderr and not result.stdout


def test_a_healthy_volunteer_scores_at_most_1(data_directory):
    result = run_eeg_command(data_directory / "eeg/healthy/Subject00_1.edf", "--min-seconds", 120, "--json")
    assert json.loads(result.stdout)["assessment"]["score"] <= 1
