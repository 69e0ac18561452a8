"""Loading of a site's local code mappings from CSV tables and expanded ValueSets."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology import icd10cm, value_sets
from fhir_mapping.terminology.concepts import ABBREVIATIONS, DRUG_NAMES, OBSERVATIONS, PROCEDURES
from fhir_mapping.terminology.lookup import LocalCodes, Terminology, normalize_name
from fhir_mapping.terminology.systems import LOINC, RXNORM, identify_standard
from fhir_mapping.terminology.typos import suggest_correction
from immune_cds_core.errors import DataError
from immune_cds_core.tables.delimited import RowError, read_csv

# The headings of each column, without case or punctuation. The longer ones are OMOP's and MIMIC's.
_HEADER_PATTERNS = {
    "code": r"(local)?code|.*sourcecode",
    "system": r"(local|source|code)?system",
    "concept": r"concept|mapsto|(omop|target)conceptcode",
    "vocabulary": r"(omop|target)?vocabulary(id)?",
    "loinc": r"loinc(code|num)?",
    "icd10": r"icd10(cm)?(code)?",
    "drug": r"drug(name)?",
    "rxnorm": r"rxnorm(code)?|rxcui",
}
_FILE_SUFFIXES = (".csv", ".tsv", ".json")
_TARGET_COLUMNS = ("concept", "loinc", "icd10", "drug", "rxnorm")
_LOINC = re.compile(r"\d{1,6}-\d")
_ICD10 = re.compile(r"[A-Z]\d[0-9A-Z](\.?[0-9A-Z]{1,4})?", re.IGNORECASE)
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
_NULL_VALUES = ("", "na", "null", "none", "nan")
_CONCEPTS_BY_NAME = {
    normalize_name(text): name for name, concept in OBSERVATIONS.items() for text in (concept.label, name)
}
_CONCEPTS_BY_NAME |= ABBREVIATIONS

type MappingTarget = tuple[str, str]  # a field of LocalCodes and its value
type MappingTables = dict[str, dict[tuple[str, str], str]]  # the fields of LocalCodes


class LocalCodesError(DataError):
    """An invalid local code file, with a message that names the file, the line and the fix."""


class _MalformedCodeError(ValueError):
    """A malformed standard code.

    Published tables contain a few, so the row is skipped and the rest of the table still loads.
    """


def read_local_codes(path: Path, warn: Callable[[str], None]) -> LocalCodes:
    """Read the mappings at `path`: a CSV file, a JSON file of ValueSets, or a directory of both."""
    tables: MappingTables = {name: {} for name in LocalCodes.__struct_fields__}
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _FILE_SUFFIXES)
    for file in files:
        try:
            is_json = file.suffix.lower() == ".json"
            mappings = value_sets.read_mappings(file) if is_json else _read_table_mappings(file, warn)
            for mapping in mappings:
                _add_mapping(tables, *mapping)
        except OSError as error:
            raise LocalCodesError(f"Cannot read {file}: {error.strerror}.") from error
        except ValueError as validation_error:
            raise LocalCodesError(f"{file}: {validation_error}.") from validation_error
    if not any(table for name, table in tables.items() if name != "other_tests"):
        raise LocalCodesError(f"{path} maps no code to anything that the models read.")
    return LocalCodes(**tables)


def _add_mapping(tables: MappingTables, field: str, key: tuple[str, str], target: str) -> None:
    """Add the mapping from `key` to `target` to `tables[field]`, merged with any existing target.

    A code can have several targets, as a combination product does. An observation code can have only one.
    """
    existing_target = tables[field].setdefault(key, target)
    if existing_target == target or field in ("other_tests", "other_drugs"):
        return
    if field == "observations":
        raise ValueError(f"{key[1]} is {target} here, and {existing_target} in an earlier file or ValueSet")
    targets = {*existing_target.split(), *target.split()}
    if field == "diagnoses":
        targets -= {code[:end] for code in targets for end in range(3, len(code))}
    tables[field][key] = " ".join(sorted(targets))


def _read_table_mappings(path: Path, warn: Callable[[str], None]) -> Iterator[value_sets.CodeMapping]:
    """Return the mappings in the CSV file at `path`.

    A row for a standard code that no model reads is not an error, so a site can supply its whole dictionary.
    """
    tables: MappingTables = {name: {} for name in LocalCodes.__struct_fields__}
    terminology = Terminology()
    first_mappings: dict[tuple[str, str], tuple[int, MappingTarget]] = {}
    for line_number, row in _read_rows(path):
        key = row.get("system", ""), row["code"]
        try:
            for target in _iter_targets(row, terminology):
                _check_code(key[1])
                first_line_number, first_target = first_mappings.setdefault(key, (line_number, target))
                if first_target != target:
                    raise ValueError(
                        f"{key[1]} is {target[1]} here, and {first_target[1]} on line {first_line_number}"
                    )
                tables[target[0]][key] = target[1]
                # Tools write whole numbers as 12.0. Only among diagnoses is that a code of its own.
                if target[0] != "diagnoses" and re.fullmatch(r"\d+\.0", key[1]):
                    tables[target[0]].setdefault((key[0], key[1].removesuffix(".0")), target[1])
            if key[1] and normalize_name(name := row.get("drug", "")) not in _NULL_VALUES:
                tables["other_drugs"].setdefault(key, name)
        except _MalformedCodeError as error:
            warn(f"{path}, line {line_number} is left out: {error}.")
        except ValueError as error:
            raise LocalCodesError(f"{path}, line {line_number}: {error}.") from error
    tables["other_drugs"] = {
        key: name for key, name in tables["other_drugs"].items() if key not in first_mappings
    }
    return ((field, key, target) for field, table in tables.items() for key, target in table.items())


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the recognized columns of each data row."""
    try:
        # Ignored columns, such as labels, may be in any encoding.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise LocalCodesError(f"Cannot read {path}: {error.strerror}.") from error
    table = read_csv(text, lambda cells: (_is_header(cells),))
    if not _is_header(table.header):
        raise LocalCodesError(
            f"{path} needs a header with the column code and one of {', '.join(_TARGET_COLUMNS)}. "
            "Save it as UTF-8 CSV."
        )
    columns = _find_columns(table.header)
    if duplicate_columns := [name for name in columns if len(_find_column_indexes(name, table.header)) > 1]:
        raise LocalCodesError(
            f"{path}, line {table.header_line_number} has more than one {duplicate_columns[0]} column."
        )
    try:
        for line_number, cells in table.rows:
            if _find_columns(cells) != columns:  # joined tables may spell their headers differently
                row = {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
                yield line_number, row
    except RowError as error:
        raise LocalCodesError(f"{path}, line {error.line_number} {error}.") from error


def _is_header(cells: list[str]) -> bool:
    columns = _find_columns(cells)
    return "code" in columns and not columns.keys().isdisjoint(_TARGET_COLUMNS)


def _find_columns(cells: list[str]) -> dict[str, int]:
    """Return the index of each recognized column in the header `cells`."""
    if "code" not in "".join(cells).lower():
        return {}
    return {name: index for name in _HEADER_PATTERNS for index in _find_column_indexes(name, cells)}


def _find_column_indexes(name: str, cells: list[str]) -> list[int]:
    pattern = _HEADER_PATTERNS[name]
    return [index for index, cell in enumerate(cells) if re.fullmatch(pattern, normalize_name(cell))]


def _check_code(code: str) -> None:
    if not code:
        raise ValueError("the code is empty")
    if "\ufffd" in code:
        raise ValueError("the code is not UTF-8; save the file as UTF-8 CSV")
    if _SCIENTIFIC_NOTATION.fullmatch(code):
        raise ValueError(f"a spreadsheet has rounded the code {code}; format the column as text")


def _iter_targets(row: dict[str, str], terminology: Terminology) -> Iterator[MappingTarget]:
    for target_type in _TARGET_COLUMNS:
        if normalize_name(text := row.get(target_type, "")) in _NULL_VALUES:
            continue
        if target_type == "concept" and (vocabulary := row.get("vocabulary")):
            target_type = identify_standard(vocabulary) or vocabulary
        if target_type in _TARGET_COLUMNS and (target := _parse_target(target_type, text, terminology)):
            yield target


def _parse_target(target_type: str, text: str, terminology: Terminology) -> MappingTarget | None:
    """Return the mapping target for the cell `text`, or None for a drug that no model reads."""
    if target_type == "concept" and normalize_name(text) in _CONCEPTS_BY_NAME:
        return "observations", _CONCEPTS_BY_NAME[normalize_name(text)]
    if target_type == "concept" and text.lower() in PROCEDURES:
        return "procedures", text.lower()
    if target_type == "loinc" or (target_type == "concept" and _LOINC.fullmatch(text)):
        if concept := terminology.find_observation(CodeableConcept((Coding(LOINC, text),))):
            return "observations", concept
        if not _is_loinc(text):
            raise _MalformedCodeError(
                f"{text!r} is not a LOINC code; a spreadsheet may have taken it for a date"
            )
        return "other_tests", f"LOINC {text}"
    if target_type in ("concept", "icd10") and _ICD10.fullmatch(text):
        if not icd10cm.is_valid_prefix(text):
            raise ValueError(
                f"{text} is not a code of ICD-10-CM; for another edition's code, give its category"
            )
        return "diagnoses", text.replace(".", "").upper()
    if target_type == "icd10":
        raise ValueError(f"{text!r} is not one ICD-10 code")
    if drugs := terminology.find_drugs(CodeableConcept((Coding(RXNORM, text),), text)):
        return "drugs", " ".join(sorted(drugs))
    if target_type == "concept":
        hint = _format_suggestion(text, {name: name for name in OBSERVATIONS} | DRUG_NAMES)
        raise ValueError(f"{text!r} is not a concept, a LOINC or ICD-10 code or a drug that we know{hint}")
    if target_type == "drug" and (hint := _format_suggestion(text.split()[0], DRUG_NAMES)):
        raise ValueError(f"{text!r} is not a drug that we know{hint}; correct the row or remove it")
    return None


def _is_loinc(code: str) -> bool:
    """Return whether `code` has the LOINC format and a valid mod 10 check digit."""
    if not _LOINC.fullmatch(code):
        return False
    digits = map(int, reversed(code.replace("-", "")))
    return sum(sum(divmod(digit * (1 + index % 2), 10)) for index, digit in enumerate(digits)) % 10 == 0


def _format_suggestion(text: str, names: dict[str, str]) -> str:
    return f" (the nearest is {suggestion})" if (suggestion := suggest_correction(text, names)) else ""
