"""Mapping of codes and names to observation concepts, ICD-10 codes, drugs and procedure kinds."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property

import msgspec

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.terminology import lab_names
from fhir_mapping.terminology.concepts import (
    ANALYTES,
    DIAGNOSES,
    DRUGS,
    NEUROLOGY,
    OBSERVATIONS,
    OTHER_LOINC_CODES,
    PROCEDURES,
)
from fhir_mapping.terminology.diagnosis_text import (
    HISTORY_PREFIX,
    NON_ASSERTION_PATTERN,
    build_diagnosis_pattern,
    split_statements,
)
from fhir_mapping.terminology.displays import add_displays, parse_morphology
from fhir_mapping.terminology.drugs import find_drugs, resembles_anticancer, resembles_ici
from fhir_mapping.terminology.histology import find_histology
from fhir_mapping.terminology.lab_names import NameMatch
from fhir_mapping.terminology.systems import CYTOKINE_PANEL, NEUROTOXICITY, identify_standard
from immune_cds_core.caching import cache_with_size_limit

# No name is longer than this, and the cost of pattern matching is superlinear in the text length.
MAX_TEXT_LENGTH = 400

_DATA_ABSENT_SYSTEMS = ("data-absent-reason", "NullFlavor")
_LOINC_CODE = re.compile(r"\d{2,6}-\d")
_BLOOD_LONG_NAME = re.compile(r"(.+) \[Mass/volume\] in (Serum|Plasma)")
# The formats of diagnosis and procedure codes. ICD never uses I or O after the first letter.
_ICD_CODE_PATTERNS = {
    "icd10": re.compile(r"[A-Z]\d[\dA-HJ-NP-Z]{1,5}|[\dA-HJ-NP-Z]{7}"),
    "icd9": re.compile(r"[EV]?\d{2,5}"),
}
# A German code may be a pair in one field, with marks for its role, certainty and side: "J12.8 U07.1! G".
_ICD10_IN_FIELD = re.compile(r"[A-Z]\d[\dA-Z]+")
_EXCLUDED_OR_SUSPECTED = re.compile(r"\d[*!+†]? ?[AV]( ?[RLB])?$")
_NOT_TREATMENT = re.compile(
    r"^no |educat|counsel|\bplan|consult|simulation|\b(port|catheter|access)\b.* for "
)

# "History of Crohn's disease" is billed as Z87.19, and "nivolumab colitis" as K52.1, so the text is needed.
_TEXT_DEPENDENT_GROUPS = [
    DIAGNOSES.groups[name]
    for name in (
        "interstitial_lung_disease",
        "inflammatory_bowel_disease",
        "autoimmune_disease",
        "transplant",
        "myasthenia_or_thymoma",
        "immune_toxicity",
    )
]


# Epic bills "lung cancer metastatic to brain" as C34.90 and C79.31, and often sends only the first.
_METASTASIS = re.compile(r"metasta|\bmets\b|leptomening|carcinomatosis|malignant pleural e")
_METASTASIS_SITE_CODES = ("C780", "C782", "C786", "C787", "C792", "C793", "C795", "C797", "J910")


class LocalCodes(msgspec.Struct, frozen=True):
    """A site's code mappings, keyed by (system, code).

    Several targets for one code are separated by spaces. An empty system matches any local system, and a
    standard's name matches any URI of that standard.
    """

    observations: Mapping[tuple[str, str], str] = {}  # to a concept
    diagnoses: Mapping[tuple[str, str], str] = {}  # to ICD-10 codes
    drugs: Mapping[tuple[str, str], str] = {}  # to drugs' names
    procedures: Mapping[tuple[str, str], str] = {}  # to kinds of procedure
    other_tests: Mapping[tuple[str, str], str] = {}  # to a test that no model reads
    other_drugs: Mapping[tuple[str, str], str] = {}  # to the name of a drug that is not in DRUGS


class Terminology:
    """Cached lookups of a `CodeableConcept` in the standard tables and a site's local codes."""

    def __init__(self, local_codes: LocalCodes | None = None) -> None:
        self.local_codes = local_codes or LocalCodes()
        self._observations_by_code = {
            (standard, code): name
            for name, concept in OBSERVATIONS.items()
            for standard, codes in (("loinc", concept.loinc), ("snomed", concept.snomed))
            for code in codes
        }
        self._observations_by_name = {
            normalize_name(synonym): name
            for name, concept in OBSERVATIONS.items()
            for synonym in concept.names
        }
        self.find_observation = cache_with_size_limit(self._find_observation)
        self.find_icd10_codes = cache_with_size_limit(self._find_icd10_codes)
        self.find_drugs = cache_with_size_limit(self._find_drugs)
        self.find_procedure_kinds = cache_with_size_limit(self._find_procedure_kinds)
        self.find_histology = cache_with_size_limit(self._find_histology)
        self.may_be_anticancer = cache_with_size_limit(self._may_be_anticancer)
        self._cached_find_by_name = cache_with_size_limit(self._find_by_name)

    def find_observation_by_name(
        self, concept: CodeableConcept, specimen: str = "", unit: str = ""
    ) -> NameMatch | None:
        """Return the test that the text of `concept` suggests, for use when `find_observation` fails.

        `specimen` is the text of the result's specimen, and `unit` is its UCUM code or unit text.
        """
        return self._cached_find_by_name(concept, specimen[:MAX_TEXT_LENGTH].lower(), unit[:40].lower())

    def find_ordered_test(self, concept: CodeableConcept) -> str | None:
        """Return the test that an order's `concept` names exactly, or None.

        An order has no unit, so the test's own unit is used for the match.
        """
        candidate = self.find_observation_by_name(concept)
        unit = candidate and OBSERVATIONS[candidate.concept].unit
        match = self.find_observation_by_name(concept, "blood", unit) if unit else None
        return match.concept if match and match.is_certain else None

    def get_prednisone_equivalent(self, concept: CodeableConcept) -> float | None:
        """Return the mg of prednisone that equal 1 mg of the drug in `concept`.

        Return None unless `concept` names exactly one systemic steroid of known potency.
        """
        steroids = [
            DRUGS[name] for name in self.find_drugs(concept) if "corticosteroid" in DRUGS[name].classes
        ]
        return steroids[0].prednisone_equivalent if len(steroids) == 1 else None

    def add_formulary_names(self, concept: CodeableConcept) -> CodeableConcept:
        """Return `concept` with missing displays filled from the site's names for unlisted drugs.

        Such a drug is then classified by its name, and no longer counts as unidentified.
        """
        if not (names := self.local_codes.other_drugs):
            return concept
        codings = (
            Coding(
                coding.system,
                coding.code,
                coding.display or _find_local_mapping(names, coding.system, coding.code) or "",
            )
            for coding in concept.coding
        )
        return CodeableConcept(tuple(codings), concept.text)

    def may_be_ici(self, concept: CodeableConcept) -> bool:
        """Return whether a possible cancer drug, such as a study drug, may be a checkpoint inhibitor."""
        return self.may_be_anticancer(concept) and resembles_ici(concept, _get_truncated_text(concept))

    def is_unnamed(self, concept: CodeableConcept) -> bool:
        """Return whether `concept` has no text, and no code that can be named or classified."""
        if concept.text.strip():
            return False
        codings = tuple(
            coding for coding in concept.coding if not coding.system.endswith(_DATA_ABSENT_SYSTEMS)
        )
        if any(coding.display.strip() or _is_classifiable(coding) for coding in codings):
            return False
        non_icd_concept = CodeableConcept(
            tuple(coding for coding in codings if identify_standard(coding.system) not in _ICD_CODE_PATTERNS)
        )
        other_tests = self.local_codes.other_tests
        if any(_find_local_mapping(other_tests, coding.system, coding.code) for coding in codings):
            return False
        return not (
            _get_truncated_text(non_icd_concept)
            or self.find_icd10_codes(non_icd_concept)
            or self.find_procedure_kinds(non_icd_concept)
            or self.find_observation(non_icd_concept)
        )

    def has_truncated_diagnosis(self, concept: CodeableConcept) -> bool:
        """Return whether text beyond `MAX_TEXT_LENGTH` may name an additional diagnosis."""
        if not is_text_too_long(concept):
            return False
        text = _get_deduplicated_text(concept)
        bare_codings = tuple(Coding(coding.system, coding.code) for coding in concept.coding)
        if not self.find_icd10_codes(CodeableConcept(bare_codings)):
            return True
        # The windows overlap, so that no name is split. With a code present, only safety-related text counts.
        windows = (
            text[start : start + MAX_TEXT_LENGTH] for start in range(0, len(text), MAX_TEXT_LENGTH // 2)
        )
        return len(text) > 10 * MAX_TEXT_LENGTH or any(
            self._find_uncoded_safety_diagnoses(set(self.find_icd10_codes(concept)), window)
            for window in windows
        )

    def _find_observation(self, concept: CodeableConcept) -> str | None:
        for coding in concept.coding:
            if coding.system == CYTOKINE_PANEL and coding.code in ANALYTES:
                return coding.code
            if coding.system == NEUROTOXICITY and coding.code in NEUROLOGY:
                return coding.code
            standard = identify_standard(coding.system) if coding.system else "loinc"
            if name := _find_local_mapping(self.local_codes.observations, coding.system, coding.code):
                return name
            if name := self._observations_by_code.get((standard or "", coding.code.strip())):
                return None if lab_names.is_other_body_site(name, concept) else name
        if any(map(is_loinc, concept.coding)):
            # LOINC adds cytokines from time to time, and its long name says which, and in what.
            long_names = (
                _BLOOD_LONG_NAME.match(coding.display[:MAX_TEXT_LENGTH]) for coding in concept.coding
            )
            candidate_names = (
                self._observations_by_name.get(normalize_name(match[1])) for match in long_names if match
            )
            return next((name for name in candidate_names if name in ANALYTES), None)
        texts = (concept.text, *(coding.display for coding in concept.coding))
        matches = (self._observations_by_name.get(normalize_name(text)) for text in texts)
        return next(filter(None, matches), None)

    def _find_by_name(self, concept: CodeableConcept, specimen: str, unit: str) -> NameMatch | None:
        loinc_codings = [coding for coding in concept.coding if is_loinc(coding)]
        if any(coding.code in OTHER_LOINC_CODES for coding in loinc_codings):
            return None
        other_tests = self.local_codes.other_tests
        if any(_find_local_mapping(other_tests, coding.system, coding.code) for coding in concept.coding):
            return None
        texts = [text for text in _get_truncated_text(concept).split(" ; ") if text]
        # A local code with no text is often the test's abbreviation, but never gives a certain match.
        codes = []
        if not texts:
            codes = [item.code[:40].lower() for item in concept.coding if not identify_standard(item.system)]
        match = lab_names.find_by_name(texts or codes, specimen, unit)
        # An unlisted LOINC code may be for another specimen.
        if match and (codes or (loinc_codings and not any(map(lab_names.find_by_long_name, texts)))):
            return match._replace(is_certain=False)
        return match or lab_names.find_lookalike(texts or codes, unit)

    def _find_icd10_codes(self, concept: CodeableConcept) -> frozenset[str]:
        if any(map(_is_unconfirmed, concept.coding)):
            return frozenset({"R69"})
        codes_by_standard: dict[str | None, set[str]] = {}
        for coding in concept.coding:
            local_mapping = _find_local_mapping(self.local_codes.diagnoses, coding.system, coding.code)
            if local_mapping:
                mapped_codes = local_mapping.split()
            else:
                mapped_codes = translate_to_icd10(coding.system, coding.code)
            if mapped_codes:
                codes_by_standard.setdefault(identify_standard(coding.system), set()).update(mapped_codes)
        text = _get_truncated_text(concept)
        # A code that was sent as ICD-10 is more exact than any translation beside it.
        icd10_codes = codes_by_standard.get("icd10") or set().union(*codes_by_standard.values())
        if not icd10_codes:
            return frozenset(self._iter_codes_from_text(text))
        return frozenset(
            icd10_codes
            | self._find_uncoded_safety_diagnoses(icd10_codes, text)
            | self._find_metastasis_codes(icd10_codes, text)
        )

    def _find_metastasis_codes(self, icd10_codes: set[str], text: str) -> set[str]:
        """Return the metastasis site codes that `text` adds to a cancer's `icd10_codes`."""
        if not _METASTASIS.search(text) or not any(code[0] == "C" for code in icd10_codes):
            return set()
        if any(code.startswith(("C77", "C78", "C7B")) or "C790" <= code < "C799" for code in icd10_codes):
            return set()  # The code names the site itself.
        return {code for code in self._iter_codes_from_text(text) if code.startswith(_METASTASIS_SITE_CODES)}

    def _find_uncoded_safety_diagnoses(self, icd10_codes: set[str], text: str) -> set[str]:
        """Return the codes of the safety-related diagnoses that `text` names and `icd10_codes` omit."""
        if not any(map(self._safety_diagnosis_pattern.search, split_statements(text))):
            return set()
        groups = [
            group
            for group in _TEXT_DEPENDENT_GROUPS
            if not any(code.startswith(group) for code in icd10_codes)
        ]
        return {code for code in self._iter_codes_from_text(text) if any(map(code.startswith, groups))}

    def _iter_codes_from_text(self, text: str) -> Iterator[str]:
        """Yield the ICD-10 code of each diagnosis that `text` states."""
        for statement in split_statements(text):
            history_match = HISTORY_PREFIX.match(statement)
            for icd10, pattern in self._diagnosis_patterns:
                statement, match_count = pattern.subn("", statement)
                if match_count:
                    yield _to_history_code(icd10) if history_match else icd10

    def _find_histology(self, concept: CodeableConcept) -> str | None:
        return find_histology(concept, _get_truncated_text(concept), self.find_icd10_codes(concept))

    def _find_drugs(self, concept: CodeableConcept) -> frozenset[str]:
        local_drugs = _find_all_local_mappings(self.local_codes.drugs, concept)
        return find_drugs(concept, _get_truncated_text(concept), local_drugs)

    def _may_be_anticancer(self, concept: CodeableConcept) -> bool:
        """Return whether `concept` may contain a cancer drug that `find_drugs` does not identify."""
        return resembles_anticancer(concept, _get_truncated_text(concept), self.find_drugs(concept))

    def _find_procedure_kinds(self, concept: CodeableConcept) -> frozenset[str]:
        text = _get_truncated_text(concept)
        local_kinds = _find_all_local_mappings(self.local_codes.procedures, concept)
        icd_codes = [
            coding.code.replace(".", "")
            for coding in concept.coding
            if identify_standard(coding.system) in _ICD_CODE_PATTERNS
        ]
        other_codes = {
            coding.code
            for coding in concept.coding
            if identify_standard(coding.system) in ("snomed", "cpt", "hcpcs")
        }
        is_text_usable = not NON_ASSERTION_PATTERN.search(text) and not _NOT_TREATMENT.search(text)
        return frozenset(
            name
            for name, definition in PROCEDURES.items()
            if name in local_kinds
            or other_codes.intersection(definition.codes)
            or any(code.startswith(definition.prefixes) for code in icd_codes)
            or (is_text_usable and definition.text and re.search(definition.text, text))
        )

    @cached_property
    def _diagnosis_patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        patterns = {
            icd10: build_diagnosis_pattern(equivalent) for icd10, equivalent in DIAGNOSES.equivalents.items()
        }
        return [(icd10, re.compile(pattern)) for icd10, pattern in patterns.items() if pattern]

    @cached_property
    def _safety_diagnosis_pattern(self) -> re.Pattern[str]:
        """One pattern for the safety-related diagnoses, as a prefilter for the full pattern table."""
        prefixes = sum(_TEXT_DEPENDENT_GROUPS, ())
        patterns = (pattern for icd10, pattern in self._diagnosis_patterns if icd10.startswith(prefixes))
        return re.compile("|".join(pattern.pattern for pattern in patterns))


def translate_to_icd10(system: str, code: str) -> list[str]:
    """Return the ICD-10 codes, without dots, for an ICD-10, ICD-9 or SNOMED CT `code`."""
    normalized_code = code[:MAX_TEXT_LENGTH].replace(".", "").strip().upper()
    match identify_standard(system):
        case "icd10":
            return _ICD10_IN_FIELD.findall(normalized_code)
        case "snomed":
            keys = [normalized_code]
        case "icd9":
            keys = [normalized_code[:length] for length in (5, 4, 3, 2)]
        case _:
            return []
    table = _get_crosswalk(identify_standard(system))
    return [table[key] for key in keys if key in table][:1]


@cache
def _get_crosswalk(standard: str) -> dict[str, str]:
    rows = DIAGNOSES.equivalents.items()
    return {
        code: icd10
        for icd10, equivalent in rows
        for code in (equivalent.icd9 if standard == "icd9" else equivalent.snomed)
    }


def _is_unconfirmed(coding: Coding) -> bool:
    """Return whether an ICD-10-GM code has the suffix for an excluded or suspected diagnosis.

    In ICD-10-CM, a final A is part of the code, and no space precedes it.
    """
    code = coding.code[:40].strip()
    suffix_match = identify_standard(coding.system) == "icd10" and _EXCLUDED_OR_SUSPECTED.search(code)
    return bool(suffix_match and (" " in code or "gm" in coding.system.lower()))


def is_loinc(coding: Coding) -> bool:
    return identify_standard(coding.system) == "loinc" and _LOINC_CODE.fullmatch(coding.code) is not None


def normalize_name(name: str) -> str:
    """Return `name` in lower case with only letters and digits, so that "IL-1β" equals "il 1β"."""
    return "".join(filter(str.isalnum, normalize_text(name[:MAX_TEXT_LENGTH]).lower()))


def _find_local_mapping(table: Mapping[tuple[str, str], str], system: str, code: str) -> str | None:
    if not table:
        return None
    return table.get((system, code)) or table.get((identify_standard(system) or "", code))


def _find_all_local_mappings(table: Mapping[tuple[str, str], str], concept: CodeableConcept) -> set[str]:
    return {
        name
        for coding in concept.coding
        for name in (_find_local_mapping(table, coding.system, coding.code) or "").split()
    }


def is_text_too_long(concept: CodeableConcept) -> bool:
    """Return whether the text of `concept` exceeds `MAX_TEXT_LENGTH`, and so is truncated."""
    return len(_get_deduplicated_text(concept)) > MAX_TEXT_LENGTH


def _get_deduplicated_text(concept: CodeableConcept) -> str:
    text = add_displays(concept).normalized_text
    return " ; ".join(dict.fromkeys(text.split(" ; "))) if len(text) > MAX_TEXT_LENGTH else text


def _get_truncated_text(concept: CodeableConcept) -> str:
    return _get_deduplicated_text(concept)[:MAX_TEXT_LENGTH]


def _is_classifiable(coding: Coding) -> bool:
    """Return whether `coding` can be classified by its code alone, without a display."""
    standard = identify_standard(coding.system)
    code = coding.code.replace(".", "").strip().upper()
    if standard in _ICD_CODE_PATTERNS:
        return _ICD_CODE_PATTERNS[standard].fullmatch(re.split(r"[ *!+†-]", code)[0]) is not None
    # The tables list the billing and LOINC codes of every concept, so any other code matches no concept.
    return (
        bool(code and standard in ("cpt", "hcpcs"))
        or is_loinc(coding)
        or parse_morphology(coding) is not None
    )


def _to_history_code(icd10: str) -> str:
    """Return the Z85 history code for a primary tumour, or `icd10` for any other diagnosis."""
    for tumour_type in DIAGNOSES.tumours.values():
        if tumour_type.history and icd10.startswith(tumour_type.icd10):
            return tumour_type.history[0]
    return icd10
