"""Tables that parse without error but could be misinterpreted."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pandas as pd
import pytest

import immune_cds
from fhir_mapping.features import feature_set
from fhir_mapping.features.formatting import format_feature
from immune_cds.cli.train.cohorts import score_source
from immune_cds_core.errors import DataError
from immune_cds_core.values import Known
from model_artifacts.catalog import find_model
from tests.serving import NOW
from tests.training.covid_site import load_stays, simulate_panels
from tests.training.ici_site import invoke_train
from training.cohorts.cohort import CohortSource
from training.ici.site.cohort import read_ici_cohort
from training.ici.site.outcomes import COLITIS, DEATH
from training.ici.site.table_reader import read_table_cohort

FEATURE_NAMES = (
    "regimen",
    "tumour_group",
    "smoker",
    "nlr",
    "albumin_share_below",
    "neutrophil_percent",
)


def write_table(directory, content, name="a.csv"):
    (directory / name).write_text(content, encoding="utf-8")
    return directory / name


def read_ici_table(directory, content, outcome=DEATH):
    source = CohortSource(path=write_table(directory, content), now=datetime(2025, 1, 1, tzinfo=UTC))
    return read_table_cohort(source, outcome, FEATURE_NAMES).frame


def test_tumours_and_drugs_get_the_names_that_the_service_gives_them(tmp_path):
    rows = "NSCLC,Keytruda + carboplatin,1\nRenal cell,Ipi/Nivo,0\nC43.9,anti-PD-L1,0\nOther,PD-1,1\n"
    frame = read_ici_table(tmp_path, f"Cancer type,Regimen,death_1y\n{rows}")
    assert frame.tumour_type.tolist() == ["non-small-cell lung", "renal", "melanoma", "another site"]
    assert frame.tumour_group.tolist() == ["lung", "genitourinary", "melanoma", "other"]
    assert frame.regimen.tolist() == ["PD-1", "PD-(L)1 + CTLA-4", "PD-L1", "PD-1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("regimen,death_1y\nSmith,1\n", "Line 2 .* regimen is not known"),
        ("tumour_type,death_1y\nSmith,1\n", "Line 2 .* tumour_type is not known"),
        ("days;Death (0 = dead, 1 = alive)\n9;1\n", "other codes"),
        ("days;Died (alive: 1)\n9;1\n", "other codes"),
        ("days,Vital status\n9,1\n", "dead or alive"),
        ("days (weeks),died\n9,1\n", "cannot be converted to days"),
        ("smoker,death_1y\n2,1\n", "neither yes nor no"),
        ("albumin_share_below,death_1y\n50,1\n100,0\n", r"albumin_share_below \(%\)"),
        ("Neutrophils (%),death_1y\n" + "".join(f"0.{index},1\n" for index in range(60, 75)), "fractions"),
        (
            "age,nlr,death_1y\n" + "".join(f"{index + 20},{index},1\n" for index in range(50)) * 2,
            "Line 52 .* repeats an earlier one",
        ),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message) as error_info:
        read_ici_table(tmp_path, content)
    assert "smith" not in str(error_info.value).lower()


@pytest.mark.parametrize("header", ["Vital status (0=alive, 1=dead)", "Died (no = 0, yes = 1)", "Died (0/1)"])
def test_a_header_may_explain_the_usual_codes(tmp_path, header):
    assert read_ici_table(tmp_path, f"days;{header}\n9;1\n400;0\n").died.tolist() == [1, 0]


def test_a_percentage_is_converted_and_a_missing_value_sentinel_is_rejected(tmp_path):
    frame = read_ici_table(tmp_path, "albumin_share_below (%),NLR,death_1y\n50,-999,1\n100,3,0\n")
    assert frame.albumin_share_below.tolist() == [0.5, 1]
    assert frame.nlr.isna().tolist() == [True, False]


def test_rows_that_match_by_chance_are_not_duplicates(tmp_path):
    rows = "".join(f"{60 + index % 7},{index % 2}\n" for index in range(100))
    assert len(read_ici_table(tmp_path, f"age,death_1y\n{rows}")) == 100


def test_a_column_named_outcome_is_not_taken_for_colitis(tmp_path):
    with pytest.raises(DataError, match="has no outcome"):
        read_ici_table(tmp_path, "age,Outcome\n60,1\n", COLITIS)


def test_fahrenheit_and_short_names(tmp_path):
    table = write_table(tmp_path, "age,Temperature (°F),Hb (g/L),Lymphocytes (%),death\n60,102.2,120,15,no\n")
    row = load_stays(table).patients.iloc[0]
    assert (row.temperature, row.hemoglobin, row.lymphocyte_percent) == pytest.approx((39, 12, 15))


def test_labels_of_other_patients_are_bad_input(tmp_path):
    table = write_table(tmp_path, "id,age\na,60\n")
    labels = write_table(tmp_path, "id,death\nb,1\n", "labels.csv")
    with pytest.raises(DataError, match="No patient id"):
        load_stays(table, labels={"death": labels})


def test_validation_reports_unscored_patients(tmp_path):
    table = write_table(tmp_path, "age,tumour_type,death_1y\n9,melanoma,1\n8,melanoma,0\n")
    output = invoke_train("validate", "ici-death-1y", table, "--out", tmp_path).stdout
    assert "It did not score 2 of 2 (most often: under 18)" in output


def test_a_card_formats_a_share_as_a_percentage():
    use_case = SimpleNamespace(features=feature_set("ici"))
    assert (
        format_feature(use_case.features.definitions["albumin_share_below"], Known(1.0))
        == "albumin, share below normal 100%"
    )


def test_the_outcomes_own_column_comes_before_one_named_label(tmp_path):
    assert read_ici_table(tmp_path, "label,colitis\n1,0\n0,1\n", COLITIS).label.tolist() == [0, 1]
    assert read_ici_table(tmp_path, "label,death_1y\n1,0\n0,1\n").label.tolist() == [0, 1]
    assert read_ici_table(tmp_path, "label,nlr\n1,3\n0,4\n", COLITIS).label.tolist() == [1, 0]


def test_scoring_groups_samples_by_person(tmp_path):
    rows = simulate_panels(9, analyte_count=48, samples_per_person=2).rename(columns={"patient": "person"})
    rows.assign(id=range(18), age=50).to_csv(tmp_path / "a.csv", index=False)
    source = CohortSource(path=tmp_path / "a.csv", now=datetime(2025, 1, 1, tzinfo=UTC))
    assert len(set(score_source(find_model("covid-cytokine-severity", None), source, None).patient_ids)) == 9


def score_covid_row(**columns):
    table = pd.DataFrame([{"age": 70, "crp": 80, "lymphocytes": 0.9} | columns])
    return immune_cds.risks(table, "covid-death").risk[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"Urea (mmol/L)": 20},
        {"urea_mmol_l": 20},
        {"Urea (mg/dL)": 120.12},
        {"Urea (mmol/L)": 20, "BUN": None},
        {"Urea (mmol/L)": 4, "BUN": 56.028},
        {"Urea": 4, "BUN": 56.028},
    ],
)
def test_urea_is_converted_to_urea_nitrogen(columns):
    assert score_covid_row(**columns) == pytest.approx(score_covid_row(urea_nitrogen=56.028))
    assert score_covid_row(**columns) > score_covid_row()


def test_urea_with_no_unit_is_refused():
    with pytest.raises(immune_cds.InputError, match=r"Urea of the table needs its unit"):
        score_covid_row(Urea=20)


def read_outcomes(directory, table, labels=None, outcome=DEATH):
    """Return the label of each patient who stays in the cohort."""
    source = CohortSource(
        path=write_table(directory, table),
        labels=labels and write_table(directory, labels, "labels.csv"),
        now=NOW,
        data_end=NOW,
    )
    frame = read_ici_cohort(source, outcome, ()).frame
    return dict(zip(frame.patient, frame.label, strict=True))


@pytest.mark.parametrize(
    ("outcome", "header", "expected"),
    [
        (DEATH, "death", {"b": 1, "c": 1, "d": 0}),
        (COLITIS, "label", {"b": 1, "c": 1, "d": 0}),
        (DEATH, "death_1y", {"a": 1, "b": 1, "c": 1, "d": 0}),
    ],
)
def test_a_label_of_yes_dated_unknown_is_left_out(tmp_path, outcome, header, expected):
    table = "patient,start\n" + "".join(f"{patient},2023-01-01\n" for patient in "abcd")
    labels = f"patient,{header},date\na,yes,unknown\nb,yes,\nc,yes,unknown\nc,yes,2023-05-01\nd,no,unknown\n"
    assert read_outcomes(tmp_path, table, labels, outcome) == expected


def test_a_label_dated_unknown_stays_if_the_table_dates_the_death(tmp_path):
    rows = "a,2023-01-01,2023-02-01,2023-03-01\nb,2023-01-01,2023-02-01,\n"
    labels = "patient,death,date\na,yes,unknown\nb,yes,unknown\n"
    assert read_outcomes(tmp_path, f"patient,start,last_contact,death_date\n{rows}", labels) == {"a": 1}


@pytest.mark.parametrize(
    ("outcome", "columns"), [(DEATH, "died,death_date"), (COLITIS, "colitis,colitis_date")]
)
def test_an_event_dated_unknown_in_the_table_is_left_out(tmp_path, outcome, columns):
    rows = "a,2023-01-01,2023-02-01,1,unknown\nb,2023-01-01,2023-02-01,1,2023-02-01\n"
    assert read_outcomes(tmp_path, f"patient,start,last_contact,{columns}\n{rows}", None, outcome) == {"b": 1}
