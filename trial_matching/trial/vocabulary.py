"""Parsers for the names and codes of diseases, drugs, procedures and tests in a trial file."""

import re
from collections.abc import Sequence

from fhir_mapping.clinical.calculations import DERIVATIONS
from fhir_mapping.clinical.codes import QueryCode
from fhir_mapping.clinical.diagnoses import DiseaseSelector
from fhir_mapping.clinical.medications import DrugSelector
from fhir_mapping.clinical.procedures import ProcedureQuery
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology import icd10cm
from fhir_mapping.terminology.concepts import (
    ABBREVIATIONS,
    CLASS_PLACEHOLDER_DRUGS,
    DIAGNOSES,
    DRUG_CLASSES,
    DRUG_NAMES,
    DRUGS,
    OBSERVATIONS,
    PROCEDURES,
)
from fhir_mapping.terminology.icd10cm import covers_equivalent
from fhir_mapping.terminology.ingredients import find_ingredient_by_code, find_ingredients_by_name
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import RXNORM, identify_standard
from trial_matching.trial.document import YamlNode, normalize_name

_DRUG_CLASS_NAMES = {name: name for name in DRUG_CLASSES} | {
    pool: drug_class for pool in CLASS_PLACEHOLDER_DRUGS for drug_class in DRUGS[pool].classes
}
_DRUG_CLASS_NAMES |= {"pd-1": "pd1", "pd-l1": "pdl1", "ctla-4": "ctla4", "lag-3": "lag3"}
_PROCEDURE_NAMES = {name: name for name in (*PROCEDURES, "chest_radiotherapy") if name != "chest"}
_LOINC_PATTERN = re.compile(r"[0-9]{1,7}-[0-9]")
_TERMS_COMMAND_HINT = " `immune-cds terms` lists the names."
_OTHER_ICD10_EDITION_PATTERN = re.compile(r"(?!.*(cm|6\.90)\|).+\|[A-Z]\d\d(\.?\d{1,2})?")
_ICD10_PATTERN = re.compile(r"[A-Z]\d[0-9A-Z](\.?[0-9A-Z]{1,4})?")
_ICD10_RANGE_PATTERN = re.compile(r"([A-Z])(\d\d) ?[-–] ?([A-Z])(\d\d)")
_SYSTEM_CODE_PATTERN = re.compile(r"(.+)\|(.+)|([\w -]+): ?(\S+)")


def parse_disease(node: YamlNode, terminology: Terminology) -> DiseaseSelector:
    """Return the selector for a diagnosis group, an ICD-10 code or range, or another code."""
    text = node.parse_text()
    groups = {normalize_name(name): [name] for name in DIAGNOSES.groups}
    # Cards distinguish these two groups, but a protocol's "autoimmune disease" includes both.
    groups[normalize_name("autoimmune_disease")].append("inflammatory_bowel_disease")
    if _ICD10_PATTERN.fullmatch(text.upper()):
        return _build_icd10_selector([_validate_icd10_code(node, text)])
    if normalize_name(text) in groups:
        return DiseaseSelector.from_groups(*groups[normalize_name(text)])
    if range_match := _ICD10_RANGE_PATTERN.fullmatch(text.upper()):
        first = range_match[1] + range_match[2]
        last = range_match[3] + range_match[4]
        codes = [
            f"{chr(letter)}{number:02}" for letter in range(ord("A"), ord("Z") + 1) for number in range(100)
        ]
        if first > last:
            node.raise_error(f"the range {text} runs backwards.")
        # ICD-10-CM sorts each of these categories after the numeric category given here.
        lettered_categories = {"C4A": "C43", "C7A": "C75", "C7B": "C75", "D3A": "D36", "M1A": "M10"}
        lettered_codes = [
            code
            for code, preceding_category in lettered_categories.items()
            if first <= preceding_category < last
        ]
        return _build_icd10_selector([code for code in codes if first <= code <= last] + lettered_codes)
    if re.fullmatch(r"\d{6,18}", text):
        system = "snomed"
        code = text
    elif re.fullmatch(r"\d{3}(\.\d{1,2})?", text):
        system = "icd9"
        code = text
    elif system_and_code := _parse_system_and_code(node, ("icd10", "icd9", "snomed")):
        system, code = system_and_code
    else:
        hint = " A code is written C34.1, C00-C97, snomed:254637007, icd9:162 or SYSTEM|CODE."
        group_names = {name: name for name in DIAGNOSES.groups}
        system = node.parse_choice(group_names, "condition", hint + _TERMS_COMMAND_HINT)
        code = ""
    normalized_code = code.upper().replace(".", "") if system.startswith("icd") else code
    if system == "icd10":
        # Only ICD-10-CM is bundled, so codes of the WHO's or a national edition are not validated.
        if _OTHER_ICD10_EDITION_PATTERN.fullmatch(text):
            return _build_icd10_selector([normalized_code])
        return _build_icd10_selector([_validate_icd10_code(node, code)])
    concept = CodeableConcept((Coding(system, code),))
    icd10_equivalents = terminology.find_icd10_codes(concept)
    # A site's own code means whatever the site has mapped it to.
    is_narrower = system in ("snomed", "icd9") and not covers_equivalent(system, normalized_code)
    is_cancer = any(prefix.startswith("C") for prefix in icd10_equivalents)
    histology = terminology.find_histology(concept) if is_cancer else None
    return DiseaseSelector(
        tuple(sorted(icd10_equivalents)),
        QueryCode(system, normalized_code),
        is_mapped=bool(icd10_equivalents),
        is_narrower=is_narrower,
        histology=histology,
    )


def _validate_icd10_code(node: YamlNode, code: str) -> str:
    """Return `code` in upper case without its dot. It must exist in ICD-10-CM."""
    if not (_ICD10_PATTERN.fullmatch(code.upper()) and icd10cm.is_valid_prefix(code)):
        node.raise_error(
            f"{code[:40]} is not an ICD-10 code in ICD-10-CM. "
            "Write another edition's code with its system, as in http://hl7.org/fhir/sid/icd-10|E14."
        )
    return code.upper().replace(".", "")


def _build_icd10_selector(prefixes: Sequence[str]) -> DiseaseSelector:
    is_mapped = any(
        equivalent.startswith(prefix) or prefix.startswith(equivalent)
        for prefix in prefixes
        for equivalent in DIAGNOSES.equivalents
    )
    return DiseaseSelector(tuple(prefixes), is_mapped=is_mapped)


def _parse_system_and_code(node: YamlNode, allowed_systems: Sequence[str]) -> tuple[str, str] | None:
    """Return the parts of `SYSTEM|CODE` or `system:CODE`, or None for any other text."""
    match = _SYSTEM_CODE_PATTERN.fullmatch(node.parse_text())
    if not match:
        return None
    system = (identify_standard(match[1]) or match[1]) if match[1] else identify_standard(match[3])
    if system is None or (identify_standard(system) and system not in allowed_systems):
        node.raise_error(f"the code systems here are {', '.join(allowed_systems)}, or a local SYSTEM|CODE.")
    return system, match[2] or match[4]


def parse_drugs(nodes: Sequence[YamlNode], terminology: Terminology) -> DrugSelector:
    classes = set[str]()
    names = set[str]()
    codes = []
    phrases = []
    ingredients = []
    for node in nodes:
        if phrase := _parse_phrase(node):
            phrases.append(phrase)
            ingredients += find_ingredients_by_name(phrase)
        elif system_and_code := _parse_drug_code(node):
            system, code = system_and_code
            if identify_standard(system):
                code = code.upper()
            coding = Coding(RXNORM if system == "rxnorm" else system, code)
            matched_drugs = terminology.find_drugs(CodeableConcept((coding,)))
            if len(matched_drugs) == 1 and not matched_drugs & CLASS_PLACEHOLDER_DRUGS:
                names |= matched_drugs
            elif system == "rxnorm" and (ingredient := find_ingredient_by_code(code)):
                ingredients.append(ingredient)
            else:
                codes.append(QueryCode(system, code))
        else:
            hint = f"{_TERMS_COMMAND_HINT} Any other drug is written text:metformin, rxnorm:CODE or atc:CODE."
            name = node.parse_choice(DRUG_NAMES | _DRUG_CLASS_NAMES, "drug or class", hint)
            if name in DRUG_CLASSES:
                classes |= DRUG_CLASSES[name]
            else:
                names.add(name)
    return DrugSelector(
        frozenset(classes), frozenset(names), tuple(codes), tuple(phrases), tuple(ingredients)
    )


def _parse_drug_code(node: YamlNode) -> tuple[str, str] | None:
    """Return the system and code in `node`, or None for a name. A bare number is an RxNorm code."""
    if (text := node.parse_text()).isdigit():
        return "rxnorm", text
    return _parse_system_and_code(node, ("rxnorm", "atc", "hcpcs"))


def parse_procedure_query(nodes: Sequence[YamlNode]) -> ProcedureQuery:
    kinds = set[str]()
    codes = []
    phrases = []
    for node in nodes:
        if phrase := _parse_phrase(node):
            phrases.append(phrase)
        elif system_and_code := _parse_system_and_code(node, ("snomed", "cpt", "hcpcs", "icd10", "icd9")):
            system, code = system_and_code
            if identify_standard(system):
                code = code.upper().replace(".", "")
            codes.append(QueryCode(system, code))
        else:
            hint = " Any other is written text:lobectomy, snomed:CODE or cpt:CODE."
            kinds.add(node.parse_choice(_PROCEDURE_NAMES, "procedure", hint))
    return ProcedureQuery(frozenset(kinds), tuple(codes), tuple(phrases))


def parse_observation(node: YamlNode, is_numeric: bool) -> str | tuple[QueryCode, ...]:
    """Return the name of a built-in concept or derived value, or the codes of another test."""
    items = node.parse_list()
    codes = [QueryCode(*system_and_code) for item in items if (system_and_code := _parse_test_code(item))]
    builtin_concepts = {
        name: concept for name, concept in OBSERVATIONS.items() if concept.unit or not is_numeric
    }
    if len(codes) == len(items):
        # A built-in concept is matched under all its codes, and converted by its molar mass.
        if is_numeric and len(codes) == 1 and codes[0].system == "loinc":
            for name, concept in builtin_concepts.items():
                if codes[0].code in concept.loinc:
                    return name
        return tuple(codes)
    if len(items) > 1:
        node.raise_error("a list here holds the codes of one test. For several tests, use any_of.")
    synonyms = {
        synonym: name for name, concept in OBSERVATIONS.items() for synonym in (*concept.names, concept.label)
    }
    names = (
        ABBREVIATIONS
        | synonyms
        | {"crcl": "creatinine_clearance"}
        | {name: name for name in (*OBSERVATIONS, *DERIVATIONS)}
    )
    name = items[0].parse_choice(
        names, "observation", f"{_TERMS_COMMAND_HINT} Any other is written loinc:CODE or SYSTEM|CODE."
    )
    if is_numeric and name not in builtin_concepts and name not in DERIVATIONS:
        node.raise_error(
            f"{name} has a worded result. Write `result: positive`, or give its code to bound a number."
        )
    if not is_numeric and name in DERIVATIONS:
        node.raise_error(f"{name} is a number. Give bounds.")
    return name


def _parse_test_code(node: YamlNode) -> tuple[str, str] | None:
    text = node.parse_text()
    if _LOINC_PATTERN.fullmatch(text):
        system_and_code: tuple[str, str] | None = ("loinc", text)
    else:
        system_and_code = _parse_system_and_code(node, ("loinc", "snomed"))
    if system_and_code and system_and_code[0] == "loinc" and not _has_valid_check_digit(system_and_code[1]):
        node.raise_error(f"{system_and_code[1][:40]} is not a LOINC code. Check its digits.")
    return system_and_code


def _has_valid_check_digit(code: str) -> bool:
    """Return whether `code` is a LOINC code with a correct Luhn check digit."""
    if not _LOINC_PATTERN.fullmatch(code):
        return False
    digits = enumerate(map(int, reversed(code.replace("-", ""))))
    return sum(sum(divmod(digit * (1 + index % 2), 10)) for index, digit in digits) % 10 == 0


def _parse_phrase(node: YamlNode) -> str:
    """Return the lower-case phrase after `text:`, or an empty string if there is no such prefix."""
    text = node.parse_text().lower()
    return text[5:].strip() if text.startswith("text:") else ""
