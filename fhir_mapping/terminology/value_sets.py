"""Loading of the ValueSets that a site's terminology server has expanded.

The id, name or title of each ValueSet says what its codes map to.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fhir_mapping.terminology import icd10cm
from fhir_mapping.terminology.concepts import (
    CLASS_PLACEHOLDER_DRUGS,
    DRUG_NAMES,
    DRUGS,
    OBSERVATIONS,
    PROCEDURES,
)
from fhir_mapping.terminology.lookup import normalize_name, translate_to_icd10
from fhir_mapping.terminology.systems import identify_standard
from fhir_mapping.terminology.typos import suggest_correction

_VALUE_SET_NAME = re.compile(r"(observation|diagnosis|drug|procedure)[-_. ](.+)", re.IGNORECASE)
_TABLES_BY_TARGET_TYPE = {"observation": "observations", "drug": "drugs", "procedure": "procedures"}
_TARGETS_BY_TYPE = {
    "observation": {name: name for name in OBSERVATIONS},
    "drug": DRUG_NAMES | {name: drug for drug in CLASS_PLACEHOLDER_DRUGS for name in DRUGS[drug].classes},
    "procedure": {name: name for name in PROCEDURES},
}

type CodeMapping = tuple[str, tuple[str, str], str]  # a field of LocalCodes, (system, code), and the target


class _ExpansionEntry(msgspec.Struct):
    system: str = ""
    code: str = ""
    contains: list[_ExpansionEntry] = []


class _Expansion(msgspec.Struct):
    total: int = 0
    offset: int = 0
    contains: list[_ExpansionEntry] = []


class _BundleEntry(msgspec.Struct):
    resource: _Resource


class _Resource(msgspec.Struct, rename="camel"):
    resource_type: str
    id: str = ""
    name: str = ""
    title: str = ""
    expansion: _Expansion | None = None
    entry: list[_BundleEntry] = []


def read_mappings(path: Path) -> Iterator[CodeMapping]:
    """Yield the code mappings in the ValueSet, or Bundle of ValueSets, at `path`.

    Raise ValueError for invalid content, with a message that is meant to follow the file name.
    """
    try:
        root = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Resource)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not a FHIR resource in JSON: {error}") from error
    resources = [entry.resource for entry in root.entry] if root.resource_type == "Bundle" else [root]
    for resource in resources:
        if resource.resource_type != "ValueSet":
            raise ValueError(f"only ValueSets are read, and it holds a {resource.resource_type[:40]}")
        try:
            yield from _iter_mappings(resource)
        except ValueError as error:
            raise ValueError(f"the ValueSet {(resource.id or resource.name)[:80]!r} {error}") from error


def _iter_mappings(value_set: _Resource) -> Iterator[CodeMapping]:
    table, target = _parse_target(value_set)
    if value_set.expansion is None:
        raise ValueError("has no expansion; save the result of the server's $expand")
    entries = list(_flatten_entries(value_set.expansion.contains))
    if value_set.expansion.offset or len(entries) < value_set.expansion.total:
        raise ValueError("holds one page of its expansion; expand it with a larger count")
    if not any(entry.code for entry in entries):
        raise ValueError("has no codes")
    for entry in entries:
        if not entry.code:
            continue  # a heading
        if not entry.system:
            raise ValueError(f"gives no system for the code {entry.code[:40]}")
        key = identify_standard(entry.system) or entry.system, entry.code
        yield table, key, target
        # The standard mapping still applies, so a liver metastasis in a set of all metastases keeps its site.
        if table == "diagnoses" and (standard_codes := translate_to_icd10(entry.system, entry.code)):
            yield table, key, " ".join(standard_codes)


def _parse_target(value_set: _Resource) -> tuple[str, str]:
    """Return the `LocalCodes` field and the target that the id, name or title of `value_set` gives."""
    names = (value_set.id, value_set.name, value_set.title)
    name_match = next(filter(None, map(_VALUE_SET_NAME.fullmatch, names)), None)
    if not name_match:
        raise ValueError(
            "does not say what it stands for; give it an id, name or title such as observation-albumin, "
            "diagnosis-K50, drug-osimertinib or procedure-radiotherapy"
        )
    target_type = name_match[1].lower()
    text = name_match[2][:80]
    if target_type == "diagnosis":
        code = normalize_name(text).upper()
        if len(code) < 3 or not icd10cm.is_valid_prefix(code):
            raise ValueError(f"names {text!r}, which is not an ICD-10-CM code")
        return "diagnoses", code
    for name, target in _TARGETS_BY_TYPE[target_type].items():
        if normalize_name(name) == normalize_name(text):
            return _TABLES_BY_TARGET_TYPE[target_type], target
    suggestion = suggest_correction(text, _TARGETS_BY_TYPE[target_type])
    hint = f" (the nearest is {suggestion})" if suggestion else ""
    raise ValueError(f"names the unknown {target_type} {text!r}{hint}; `immune-cds terms` lists the names")


def _flatten_entries(entries: list[_ExpansionEntry]) -> Iterator[_ExpansionEntry]:
    for entry in entries:
        yield entry
        yield from _flatten_entries(entry.contains)
