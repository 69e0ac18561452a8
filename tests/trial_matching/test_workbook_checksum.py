"""A second run keeps a workbook that was edited."""

import openpyxl
import pytest

from tests.exports import invoke_prescreen, make_default_patient, write_export

TRIAL = "include: [{name: adult, age: {min: 18}}, {name: consent, manual: Can give consent}]"


@pytest.fixture
def export(tmp_path):
    return write_export(tmp_path / "export", make_default_patient().resources)


def test_each_edited_workbook_is_kept_and_named(tmp_path, export):
    path = tmp_path / "result.worklist.xlsx"
    invoke_prescreen(tmp_path, export, TRIAL)
    entries = {"result.worklist.edited-1.xlsx": "Called", "result.worklist.edited-2.xlsx": "Declined"}
    for name, entry in entries.items():
        workbook = openpyxl.load_workbook(path)
        workbook.active["L4"] = entry
        workbook.save(path)
        assert name in invoke_prescreen(tmp_path, export, TRIAL, "--previous", tmp_path / "result.csv").stderr
    assert {name: openpyxl.load_workbook(tmp_path / name).active["L4"].value for name in entries} == entries
    assert openpyxl.load_workbook(path).active["L4"].value is None


def test_unedited_workbook_is_replaced_silently(tmp_path, export):
    invoke_prescreen(tmp_path, export, TRIAL)
    assert not invoke_prescreen(tmp_path, export, TRIAL).stderr
    assert [path.name for path in tmp_path.glob("*.xlsx")] == ["result.worklist.xlsx"]


def test_workbook_that_is_not_a_zip_archive_is_kept(tmp_path, export):
    (tmp_path / "result.worklist.xlsx").write_bytes(b"password-protected")
    invoke_prescreen(tmp_path, export, TRIAL)
    assert (tmp_path / "result.worklist.edited-1.xlsx").read_bytes() == b"password-protected"
