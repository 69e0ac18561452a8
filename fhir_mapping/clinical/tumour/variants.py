"""Gene variants: protein changes, and the records that suggest a variant without stating one."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from fhir_mapping.chart import observations
from fhir_mapping.chart.records import Variant
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.query import DataRequirements, describe_record
from fhir_mapping.clinical.tumour.biomarkers import get_gene_variant_status
from fhir_mapping.clinical.unrecognized_results import (
    CodeFilter,
    find_answers,
    is_unidentified,
    lacks_results,
    matches_name_pattern,
    split_sentences,
)
from fhir_mapping.fhir import resources
from fhir_mapping.terminology.genes import expand_gene_families, find_gene_symbols
from fhir_mapping.terminology.polarity import parse_polarity
from immune_cds_core.formatting import append_date
from immune_cds_core.values import FeatureValue

_ALTERATION_PATTERN = re.compile(r"\b[a-z]\d+[a-z]\b|exon|fusion|rearrang|amplif|mutat|equivocal|\b[23]\+")
_AMINO_ACIDS = dict(
    zip(
        re.findall("...", "ALAARGASNASPCYSGLNGLUGLYHISILELEULYSMETPHEPROSERTHRTRPTYRVAL"),
        "ARNDCQEGHILKMFPSTWYV",
        strict=True,
    )
)


class GeneQuery(Struct, frozen=True):
    """Whether one of `genes` has a variant."""

    genes: tuple[str, ...]

    def get_status(self, view: ChartView) -> FeatureValue:
        return get_gene_variant_status(view, *self._get_symbols(view))

    def describe_possible_variants(self, view: ChartView, *, is_tested: bool) -> Iterator[str]:
        """Describe the records that suggest a variant which `get_status` does not show."""
        yield from self._describe_diagnoses(view)
        yield from self._describe_other_results(view)
        if not is_tested:
            yield from self._describe_unrecognized(view)

    def match_changes(self, view: ChartView, changes: Sequence[str]) -> tuple[Variant, bool | None]:
        """Return a variant that is present, and whether it has one of the protein `changes`.

        The match is None if no variant has one and the notations cannot be compared.
        """
        variants = view.get_variants(*self._get_symbols(view))
        present = [
            (variant, normalize_protein_change(variant.change))
            for variant in variants.records
            if variant.is_present
        ]
        pattern = re.compile("|".join(rf"(?<![A-Z\d]){re.escape(change)}(?!\d)" for change in changes))
        for variant, change in present:
            if pattern.search(change):
                return variant, True
        is_comparable = all(re.search(r"(?<![A-Z\d])[A-Z]\d+[A-Z]\b", change) for _, change in present)
        is_exact = all(re.fullmatch(r"[A-Z]\d+[A-Z]?", change) for change in changes)
        return present[-1][0], False if is_comparable and is_exact and not variants.gaps else None

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(
            code_filters=(("Observation", self._may_report_gene), ("DiagnosticReport", self._is_genetic_test))
        )

    def _get_symbols(self, view: ChartView) -> set[str]:
        """Return the genes, and each family name in the chart whose members are all among them."""
        recorded_symbols = {
            symbol for variant in view.chart.variants if variant.is_present for symbol in variant.genes
        }
        genes = set(self.genes)
        return genes | {
            symbol for symbol in recorded_symbols if genes.issuperset(expand_gene_families([symbol]))
        }

    def _has_gene_in_text(self, text: str) -> bool:
        return not find_gene_symbols(text).isdisjoint(self.genes)

    def _has_gene_in_code(self, test_code: resources.CodeableConcept) -> bool:
        return not _find_concept_genes(test_code).isdisjoint(self.genes)

    def _is_genetic_test(self, test_code: resources.CodeableConcept) -> bool:
        return self._has_gene_in_code(test_code) or matches_name_pattern(test_code, "genetic")

    def _may_report_gene(self, test_code: resources.CodeableConcept) -> bool:
        return _may_report_genes(test_code, self.genes)

    def _describe_diagnoses(self, view: ChartView) -> Iterator[str]:
        """Describe diagnoses such as "EGFR exon 19 deletion", often from another hospital's test."""
        codes = {condition.code for condition in view.chart.filtered_resources.by_type[resources.Condition]}
        if not any(map(self._has_gene_in_code, codes)):
            return
        for diagnosis in view.get_diagnoses().records:
            if (
                self._has_gene_in_code(diagnosis.concept)
                and parse_polarity(_get_original_text(diagnosis.concept).lower()) is not False
            ):
                yield describe_record(diagnosis)

    def _describe_other_results(self, view: ChartView) -> Iterator[str]:
        """Describe the results that suggest a variant and are not read as one, such as a stain for ALK."""
        for variant in view.get_variants().records:
            if variant.is_present is not False and set(self.genes) & set(expand_gene_families(variant.genes)):
                yield append_date(f"a variant in {'-'.join(sorted(variant.genes))}", variant.date)
        yield from _describe_abnormal_answers(view, self._has_gene_in_code)
        variant_sources = _get_variant_sources(view)
        for observation, component in view.chart.find_results_by_code(self._may_report_gene)[0]:
            if not (text := component.value_string or _get_original_text(component.value_codeable_concept)):
                continue
            date = observations.get_observation_date(observation)
            if observation.key in variant_sources or not view.is_known_since(date):
                continue
            for sentence in filter(self._has_gene_in_text, split_sentences(text)):
                if _is_abnormal(sentence.lower()):
                    yield append_date(f"the result '{sentence[:80]}' of {observation.key}", date[:10])

    def _describe_unrecognized(self, view: ChartView) -> Iterator[str]:
        """Describe what may be a test of the genes: a result with no name, or a report with no results."""
        terminology = view.chart.terminology
        yield from _describe_abnormal_answers(
            view, lambda test_code: not test_code.normalized_text and is_unidentified(test_code, terminology)
        )
        for answer in find_answers(view, self._may_report_gene):
            if answer.text.upper() in self.genes and answer.source not in _get_variant_sources(view):
                yield append_date(f"{answer.source}, which names the gene as studied", answer.date)
        for report, date in view.iter_reports():
            sentences = filter(self._has_gene_in_text, split_sentences(report.conclusion))
            for sentence in (report.conclusion,) if self._has_gene_in_code(report.code) else sentences:
                if sentence and parse_polarity(sentence.lower()) is not False:
                    yield append_date(f"'{sentence[:80]}' in {report.key}", date)
            if lacks_results(report) and self._is_genetic_test(report.code):
                yield append_date(f"{report.key}, a genetic report with no readable result", date)


def normalize_protein_change(text: str) -> str:
    """Return `text` in upper case with one-letter amino acids: p.Val600Glu becomes P.V600E."""
    return re.sub(
        r"(?<![A-Z])[A-Z]{3}(?![A-Z])", lambda match: _AMINO_ACIDS.get(match[0], match[0]), text.upper()
    )


@lru_cache(4096)
def _may_report_genes(test_code: resources.CodeableConcept, genes: tuple[str, ...]) -> bool:
    return (
        not _find_concept_genes(test_code).isdisjoint(genes)
        or matches_name_pattern(test_code, "genetic")
        or is_unidentified(test_code)
    )


def _describe_abnormal_answers(view: ChartView, code_filter: CodeFilter) -> Iterator[str]:
    """Describe the abnormal results whose code passes `code_filter`, unless they were read as variants."""
    for answer in find_answers(view, code_filter):
        if _is_abnormal(answer.text) and answer.source not in _get_variant_sources(view):
            yield append_date(f"the result '{answer.text[:80]}' of {answer.source}", answer.date)


def _get_variant_sources(view: ChartView) -> set[str]:
    return {variant.source for variant in view.chart.variants}


def _is_abnormal(text: str) -> bool:
    is_positive = parse_polarity(text)
    return bool(_ALTERATION_PATTERN.search(text)) if is_positive is None else is_positive


def _get_original_text(concept: resources.CodeableConcept) -> str:
    """Return the text and displays of `concept` in their original case.

    Case distinguishes the gene MET from the word "met".
    """
    return " ".join([concept.text, *[coding.display for coding in concept.coding]])


@lru_cache(4096)
def _find_concept_genes(concept: resources.CodeableConcept) -> frozenset[str]:
    return find_gene_symbols(_get_original_text(concept)[:400])
