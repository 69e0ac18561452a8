from datetime import UTC, datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from training.cohorts.labels import read_labels

FIELDS = [
    PATIENT_FIELD,
    Field("start", kind="date"),
    Field("albumin", "Albumin", unit="g/dL"),
    Field("ldh", "LDH", unit="U/L"),
    Field("spo2", "Oxygen saturation", unit="%"),
    Field("died", kind="flag"),
    *DEMOGRAPHIC_FIELDS,
]
CLEAN_CSV = (
    "patient,start,albumin,ldh,died,sex\n007,2021-03-14,3.55,1250,1,female\nb,2022-11-02,,230.5,0,male\n"
)
EXPECTED = {
    "patient": ["007", "b"],
    "start": [datetime(2021, 3, 14, tzinfo=UTC), datetime(2022, 11, 2, tzinfo=UTC)],
    "albumin": [3.55, None],
    "ldh": [1250, 230.5],
    "died": [1, 0],
    "sex": ["female", "male"],
}


def write_and_read_table(directory, content, encoding="utf-8"):
    (directory / "table.csv").write_bytes(content.encode(encoding))
    return read_table(directory / "table.csv", FIELDS)


def to_column_lists(table):
    return table.frame.astype(object).where(table.frame.notna(), None).to_dict("list")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "Étude 2024\r\n\r\nPatient ID;START;Albumin (g/L);LDH [U/L];Died;Gender\r\n"
        "007;14.03.2021;35,5;1.250;Yes;F\r\n;;;;;\r\nb;02.11.2022;n/a;230,5;no;M\r\nTotal;;;;1;\r\n",
        "sex\tdied\tldh\talbumin_g_l\tstart\tMRN\nFemale\tdead\t1,250\t35.5\t3/14/2021\t007\n"
        "MALE\talive\t<230.5\t-\t11/2/2022\tb\nExported by the registry\n",
        CLEAN_CSV.replace("2021-03-14", "14 Mar 2021").replace("2022-11-02", "44867"),
        CLEAN_CSV.replace("sex\n", "sex\n,,(g/L),U/L,yes/no,\n").replace("3.55", "35.5") + "-,-,-\n",
        '"Cohort of 2024\n' + CLEAN_CSV.replace("albumin", '"Albumin\n(g/dL)"') + "# a, b, c, d, e, f, g\n",
    ],
    ids=["clean", "continental", "american", "other dates", "a row of units", "a heading on two lines"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    assert to_column_lists(write_and_read_table(tmp_path, content, encoding)) == EXPECTED


def test_a_workbook_is_read_from_the_sheet_that_fits(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this file"])
    sheet = workbook.create_sheet("Data")
    for row in (["Cohort"], ["patient", "albumin", "SpO2"], [12, 3.125, 0.95], [13, "3,5", None]):
        sheet.append(row)
    sheet["C3"].number_format = "0%"
    workbook.save(tmp_path / "a.xlsx")
    expected = {"patient": ["12", "13"], "albumin": [3.125, 3.5], "spo2": [95, None]}
    assert to_column_lists(read_table(tmp_path / "a.xlsx", FIELDS)) == expected

    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="--sheet"):
        read_table(tmp_path / "a.xlsx", FIELDS)
    assert to_column_lists(read_table(tmp_path / "a.xlsx", FIELDS, sheet="data")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("albumin\n3\n", "no column for patient"),
        ("patient,albumin\n", "no rows"),
        ("patient,start\na,01/02/2024\n", "Line 2 .* day or the month"),
        ("patient,start\na,March 2024\n", "not a whole date"),
        ("patient;ldh\na;1,250\n", "decimal mark or a thousands separator"),
        ("patient,albumin\na,3\nb,Smith\n", "Line 3 .* albumin is not a number"),
        ("patient,albumin\na,3,5\n", "Line 2 .* more cells than the header"),
        ("patient,albumin,ldh\na,3,200\nSmith,200\n", "Line 3 .* fewer cells than the header"),
        ("patient,albumin\nSmith J\nb,3\n", "Line 2 .* fewer cells than the header"),
        ('patient,albumin\na,3\n"Smith,4\nc,5\n', "Line 3 of table.csv is not a CSV row"),
        ('patient,albumin\n"Smith" J,4\n', "Line 2 of table.csv is not a CSV row"),
        ("patient,albumin (U/L)\na,3\n", "cannot be converted to g/dL"),
        ("patient,age (months)\na,30\n", "cannot be converted to years"),
        ("patient,albumin\na,35\nb,41\n", "Put its unit in the header"),
        ("patient,albumin,Albumin\na,3,4\n", "more than one column"),
        ("patient,died\na,Smith\n", "neither yes nor no"),
        ("patient,sex\na,1\n", "is a code"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named_without_the_value(tmp_path, content, message):
    with pytest.raises(DataError, match=message) as error_info:
        write_and_read_table(tmp_path, content)
    assert "Smith" not in str(error_info.value)


def test_one_impossible_value_is_rejected_and_reported(tmp_path):
    table = write_and_read_table(tmp_path, "patient,albumin,shoe\na,3,1\nb,99,2\n")
    assert to_column_lists(table)["albumin"] == [3, None]
    assert "set aside: 1" in table.notes[0] and "shoe" in table.notes[1]


@given(st.text('0123456789.,;-+e<%" \n/:aT', max_size=30))
def test_any_cells_give_a_table_or_a_plain_error(tmp_path, text):
    for column in ("ldh", "start", "died"):
        try:
            assert column in write_and_read_table(tmp_path, f"patient;{column}\na;{text}").frame
        except DataError as error:
            assert "table.csv" in str(error)


def test_a_blank_label_is_unknown_and_a_contradiction_is_refused(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("id,Colitis,onset\nPatient/a,yes,2021-05-01\na,yes,2021-02-01\nb,no,\nc,,\n")
    labels = read_labels(path, "colitis")
    assert labels.label.to_dict() == {"a": 1, "b": 0}
    assert labels.date["a"] == datetime(2021, 2, 1, tzinfo=UTC)
    path.write_text("id,colitis\na,1\na,0\n")
    with pytest.raises(DataError, match=r"Line 3 .* contradicts"):
        read_labels(path, "colitis")


def test_one_invalid_cell_does_not_silently_drop_an_extra_column(tmp_path):
    path = tmp_path / "table.csv"
    rows = "".join(f"p{index},{index}.5,ward {index}\n" for index in range(20))
    path.write_text(f"patient,power,place\n{rows}")
    assert list(read_table(path, [PATIENT_FIELD], include_other_columns=True).frame) == ["patient", "power"]
    path.write_text(f"patient,power,place\n{rows}q,#DIV/0!,ward 3\n")
    with pytest.raises(DataError, match=r"Line 22 of table\.csv: power"):
        read_table(path, [PATIENT_FIELD], include_other_columns=True)


def test_a_dash_in_a_table_of_one_column_keeps_its_row(tmp_path):
    (tmp_path / "grades.csv").write_text("grade\n1\n-\n3\n")
    assert to_column_lists(read_table(tmp_path / "grades.csv", [Field("grade")])) == {"grade": [1, None, 3]}
