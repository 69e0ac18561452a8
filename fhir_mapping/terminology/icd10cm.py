"""Checks of ICD-10-CM codes: whether one exists, and whether another system's code covers it."""

from bisect import bisect_left
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fhir_mapping.datafiles import load_toml
from fhir_mapping.terminology.concepts import DIAGNOSES


def covers_equivalent(standard: str, code: str) -> bool:
    """Return whether `code` includes every diagnosis under its ICD-10 equivalent, apart from histology.

    An ICD-9 `code` has no dot. Trailing zeros and nines mean "unspecified", and do not narrow it.
    """
    if standard == "snomed":
        return code in load_toml("broad_snomed.toml", dict[str, frozenset[str]])["codes"]
    prefixes = (prefix for equivalent in DIAGNOSES.equivalents.values() for prefix in equivalent.icd9)
    return standard == "icd9" and any(
        len(prefix) > 2 and code.startswith(prefix) and not code.removeprefix(prefix).strip("09")
        for prefix in prefixes
    )


def is_valid_prefix(code: str) -> bool:
    """Return whether `code` is an ICD-10-CM code or a prefix of one."""
    normalized_code = code.replace(".", "").upper()
    codes = _load_codes()
    index = bisect_left(codes, normalized_code)
    return index < len(codes) and codes[index].startswith(normalized_code)


@cache
def _load_codes() -> list[str]:
    # Importing the library builds its whole tree, which takes 2 s and 180 MB. Its list of codes is enough.
    data_directory = Path(str(distribution("simple-icd-10-cm").locate_file("simple_icd_10_cm/data")))
    [code_list_path] = data_directory.glob("code-list-*.txt")
    return sorted(code_list_path.read_text(encoding="utf-8").split())
