"""Diagnoses and genetic variants from mCODE and cancer registry Observations and body sites."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo

from msgspec.structs import replace

from fhir_mapping.chart import observations
from fhir_mapping.chart.observation_index import ObservationIndex, has_test_like_name, is_bare_code
from fhir_mapping.chart.records import CodedResult, Variant
from fhir_mapping.fhir.decoding import decode_concept, decode_field
from fhir_mapping.fhir.elements import to_tuple
from fhir_mapping.fhir.resources import (
    EMPTY_CONCEPT,
    CodeableConcept,
    Coding,
    Condition,
    Entry,
    Extension,
    Observation,
    Reference,
)
from fhir_mapping.terminology.concepts import ONCOLOGY
from fhir_mapping.terminology.diagnosis_text import split_statements
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.genes import expand_gene_families, replace_gene_aliases
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.polarity import parse_polarity
from fhir_mapping.terminology.systems import ICD10, is_icdo3
from immune_cds_core.caching import cache_with_size_limit

PRIMARY_CONDITION_EXTENSION = "condition-related"
# The observation concepts that hold diagnoses, and those that describe one.
METASTASIS_CONCEPTS = ("metastasis_site", "past_metastasis")
DIAGNOSIS_DETAIL_CONCEPTS = (*METASTASIS_CONCEPTS, "comorbidities", "histology")

_UNSPECIFIED_METASTASIS_CODES = {"C79", "C799", "C800"}
_UNSPECIFIED_CANCER_CODES = {"C80", "C801"}
_MALIGNANT = re.compile(r"malignan|cancer|carcinoma")
_SITE_QUALIFIER = re.compile(r"\(body structure\)|\b(structure of|structure|entire)\b")
_NO_SITE = re.compile(r"^(none|no|not|absent|negative|unknown|keine?|false)\b")
_GENE_LOINC = "48018-6"
_SIGNIFICANCE_LOINC = "53037-8"
# The protein change, the named variant, the coding DNA change and the genomic DNA change.
_CHANGE_LOINC_CODES = ("48005-3", "81252-9", "48004-6", "81290-9")
_PATHOGENIC = re.compile(r"pathogenic|oncogenic")
_BENIGN_OR_UNCERTAIN = re.compile(r"benign|uncertain|unknown|\bvus\b")
_SINGLE_GENE_TEST = re.compile(r"([A-Z][A-Z\d]{1,7}) (?:gene )?(.*?)(?i:mutation|rearrangement|fusion)")
# A result that consists only of a driver mutation, such as L858R or "exon 19 deletion".
_DRIVER_MUTATION = re.compile(
    r"(?:[a-z]{3,4} )?(?:p\.)?(l858r|l861q|g719[acs]|s768i|t790m|v600[ekdr]|g1[23][acdrsv]|q61[hklr]"
    r"|exon (?:19 del(?:etion)?|20 ins(?:ertion)?))(?: mutation)?"
)
# This splits EML4-ALK, but not NKX2-1 or HLA-DRB1.
_FUSION_SEPARATOR = re.compile(r"::|/|(?<=\w{3})(?<!HLA)[-–]+(?=[A-Z]\w\w)")
_WHOLE_GENE_QUALIFIERS = ("", "targeted", "full")


class StatedCondition(Condition, frozen=True):
    """A diagnosis that an Observation states."""

    @property
    def key(self) -> str:
        return f"Observation/{self.id}"


def iter_stated_conditions(observation_index: ObservationIndex) -> Iterator[Condition]:
    """Yield a Condition for each metastasis or comorbidity that an Observation states."""
    for name in (*METASTASIS_CONCEPTS, "comorbidities"):
        for observation, element in observation_index.by_concept.get(name, ()):
            if name == "comorbidities":
                # One that is given by reference is a Condition already.
                related_extensions = observations.find_extensions(
                    observation, observations.RELATED_CONDITION_EXTENSION
                )
                codes = [
                    extension.value_codeable_concept
                    for extension in related_extensions
                    if extension.value_codeable_concept != EMPTY_CONCEPT
                ]
                yield from (_build_stated_condition(observation, code) for code in codes)
            elif element.value_boolean is not False:
                site = element.value_codeable_concept
                site = CodeableConcept(text=element.value_string) if site == EMPTY_CONCEPT else site
                if site == EMPTY_CONCEPT:
                    site = decode_concept(observation.body_site) or EMPTY_CONCEPT
                is_stated = site != EMPTY_CONCEPT or name == "past_metastasis"
                if is_stated and not _NO_SITE.search(observations.get_value_text(site)):
                    yield _build_metastasis_condition(observation, site)


def _build_metastasis_condition(observation: Observation, site: CodeableConcept) -> Condition:
    codes = site.codes | (decode_concept(observation.code) or EMPTY_CONCEPT).codes
    icd10 = min(
        (ONCOLOGY.metastasis_sites[code] for code in codes if code in ONCOLOGY.metastasis_sites),
        default="C79.9",
    )
    name = add_displays(site).normalized_text
    concept = CodeableConcept((Coding(ICD10, icd10),), f"Metastasis: {name}".strip(": "))
    return _build_stated_condition(observation, concept, site)


def _build_stated_condition(
    observation: Observation, code: CodeableConcept, *sites: CodeableConcept
) -> Condition:
    return StatedCondition(
        id=observation.id,
        code=code,
        onset_date_time=observations.get_observation_date(observation),
        recorded_date=observation.issued,
        body_site=sites,
        extension=tuple(
            Extension(PRIMARY_CONDITION_EXTENSION, value_reference=reference)
            for reference in observations.get_focus_references(observation)
        ),
    )


def get_histology_concepts(condition: Condition) -> list[CodeableConcept]:
    return [
        extension.value_codeable_concept
        for extension in condition.extension
        if "histology" in extension.url or "morphology" in extension.url
    ]


def get_icd10_codes(condition: Condition, terminology: Terminology) -> frozenset[str]:
    """Return the ICD-10 codes of `condition`.

    A code for an unspecified cancer or metastasis is refined with the histology and body site.
    """
    codes = terminology.find_icd10_codes(condition.code)
    if not (condition.body_site or condition.extension):
        return codes
    sites = [
        _SITE_QUALIFIER.sub("", add_displays(site).normalized_text) for site in to_tuple(condition.body_site)
    ]
    names = [" ".join(name.split()) for site in sites for name in site.split(" ; ")]

    def find_cancer_codes(*texts: str) -> frozenset[str]:
        text_codes = (
            code for text in texts for code in terminology.find_icd10_codes(CodeableConcept(text=text))
        )
        return frozenset(code for code in text_codes if code[0] == "C")

    if codes and codes <= _UNSPECIFIED_METASTASIS_CODES:
        # Its code says distant spread, so a lymph node does not make it regional.
        return find_cancer_codes(*(f"metastatic to {name}" for name in names)) - {"C77"} or codes
    is_malignant = any(map(_MALIGNANT.search, split_statements(add_displays(condition.code).normalized_text)))
    if codes <= _UNSPECIFIED_CANCER_CODES and (codes or is_malignant):
        histology_texts = (add_displays(item).normalized_text for item in get_histology_concepts(condition))
        topography_codings = (
            Coding(ICD10, coding.code)
            for site in to_tuple(condition.body_site)
            for coding in site.coding
            if is_icdo3(coding.system)
        )
        return (
            find_cancer_codes(*histology_texts)
            or terminology.find_icd10_codes(CodeableConcept(tuple(topography_codings)))
            or find_cancer_codes(*(f"cancer of {name}" for name in names))
            or codes
        )
    return codes


def extract_variants(
    observation_index: ObservationIndex, zone: tzinfo, entries: Sequence[Entry] = ()
) -> list[Variant]:
    """Return the mCODE genomic variants, and the results of single-gene tests.

    The name of a single-gene test must start with the gene, as in LOINC. `entries` resolves references to a
    variant's `fullUrl`.
    """
    variants: list[Variant] = []
    implications = _find_implications(observation_index, zone, entries)
    for result in observation_index.by_concept.get("gene_variant", ()):
        components = [(component.code.codes, component) for component in result[0].component]
        genes = {
            _get_gene_symbol(component.value_codeable_concept, component.value_string)
            for codes, component in components
            if _GENE_LOINC in codes
        }
        if not any(genes):  # "EGFR variant", with no component
            test_name = (decode_concept(result[0].code) or EMPTY_CONCEPT).text[:200]
            name_words = re.findall(r"\w+", replace_gene_aliases(test_name))
            genes = set(ONCOLOGY.genes.values()).intersection(name_words)
        changes = (
            _get_original_text(component.value_codeable_concept) or component.value_string
            for change_code in _CHANGE_LOINC_CODES
            for codes, component in components
            if change_code in codes
        )
        own_significances = [
            (result[0], component) for codes, component in components if _SIGNIFICANCE_LOINC in codes
        ]
        significances = _read_significances(own_significances, zone) + implications.get(result[0].id, [])
        partners = {partner for gene in genes for partner in _FUSION_SEPARATOR.split(gene)}
        change = ", ".join(dict.fromkeys(filter(None, changes)))
        if not change and partners != genes:
            change = "fusion"
        variants += _apply_significances(_build_variant(result, partners - {""}, change, zone), significances)
    for code, code_results in observation_index.by_code.items():
        if test_match := _match_gene_test(code):
            change = "" if test_match[2].strip().lower() in _WHOLE_GENE_QUALIFIERS else test_match[2].strip()
            variants += (
                _build_variant(code_result, {test_match[1]}, change, zone)
                for code_result in code_results
                if observations.has_value(code_result[0])
            )
    return variants


def _find_implications(
    observation_index: ObservationIndex, zone: tzinfo, entries: Sequence[Entry]
) -> dict[str, list[CodedResult]]:
    """Return the clinical significances that derived Observations give, by the id of their variant."""
    implications: dict[str, list[CodedResult]] = defaultdict(list)
    if "gene_variant" not in observation_index.by_concept:
        return implications
    ids_by_url = {entry.full_url: entry.resource.id for entry in entries if entry.full_url and entry.resource}
    for code, code_results in observation_index.by_code.items():
        if _SIGNIFICANCE_LOINC not in code.codes:
            continue
        for observation, element in code_results:
            for source in decode_field(observation.derived_from, tuple[Reference, ...]) or ():
                variant_id = source.target.removeprefix("Observation/").removeprefix("urn:uuid:")
                if variant_id.startswith("#"):  # Both are contained in one report, whose id prefixes theirs.
                    variant_id = observation.id.partition("#")[0] + variant_id
                variant_id = ids_by_url.get(source.reference, variant_id)
                implications[variant_id] += _read_significances([(observation, element)], zone)
    return implications


def _read_significances(results: Sequence[observations.ObservationResult], zone: tzinfo) -> list[CodedResult]:
    return list(observations.build_coded_results("gene_variant", results, zone, {}).records)


def _apply_significances(variant: Variant, significances: list[CodedResult]) -> Iterator[Variant]:
    """Yield a benign or uncertain `variant` as indeterminate, and again once it is reclassified."""
    benign_times = [
        significance.known_time
        for significance in significances
        if _BENIGN_OR_UNCERTAIN.search(significance.text)
    ]
    if not benign_times:
        yield variant
        return
    yield replace(variant, is_present=None)
    for significance in significances:
        if significance.known_time > max(benign_times) and _PATHOGENIC.search(significance.text):
            yield replace(variant, known_time=max(variant.known_time, significance.known_time))


def may_be_relevant(code: CodeableConcept, terminology: Terminology) -> bool:
    """Return whether a result whose `code` maps to no concept may still be used or cause a gap."""
    return bool(
        code == EMPTY_CONCEPT
        or _SIGNIFICANCE_LOINC in code.codes
        or has_test_like_name(code, terminology)
        or is_bare_code(code, terminology)
        or _match_gene_test(code)
    )


@cache_with_size_limit
def _match_gene_test(code: CodeableConcept) -> re.Match[str] | None:
    names = (code.text, *(coding.display for coding in code.coding))
    matches = (_SINGLE_GENE_TEST.match(replace_gene_aliases(name[:200])) for name in names)
    match = next(filter(None, matches), None)
    return match if match and match[1] != "DNA" and "tested for" not in code.normalized_text else None


def _build_variant(
    result: observations.ObservationResult, genes: set[str], change: str, zone: tzinfo
) -> Variant:
    [coded_result] = observations.build_coded_results("gene_variant", [result], zone, {}).records
    is_present = parse_polarity(coded_result.text)
    if is_present is None and (driver_match := _DRIVER_MUTATION.fullmatch(coded_result.text)):
        named_gene = replace_gene_aliases(coded_result.text.partition(" ")[0]).upper()
        if named_gene in genes or named_gene not in ONCOLOGY.genes.values():
            is_present = True
            change = change or driver_match[1].upper()
    if is_present is False:  # "No NTRK fusion" covers each member. A positive result does not say which.
        genes = set(expand_gene_families(genes))
    return Variant(
        coded_result.time,
        frozenset(genes),
        is_present,
        change,
        coded_result.known_time,
        coded_result.date,
        coded_result.source,
    )


def _get_gene_symbol(gene: CodeableConcept, text: str) -> str:
    coded_symbols = (ONCOLOGY.genes.get(coding.code, "") for coding in gene.coding)
    names = (*(coding.display for coding in gene.coding), gene.text, text, *coded_symbols)
    canonical_names = (replace_gene_aliases(name[:200].partition(" (")[0]) for name in names)
    symbols = (name.upper().removesuffix(" GENE").strip() for name in canonical_names)
    return next((symbol for symbol in symbols if symbol and " " not in symbol), "")


def _get_original_text(concept: CodeableConcept) -> str:
    """Return the text, first display or first code of `concept`, with its case preserved."""
    return concept.text or next((coding.display or coding.code for coding in concept.coding), "")
