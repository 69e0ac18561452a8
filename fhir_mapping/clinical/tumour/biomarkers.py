"""Microsatellite instability and gene variants. An untested patient is "not recorded", never negative."""

import re

from fhir_mapping.chart.gaps import build_indeterminate_gap
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.qualitative_results import get_latest_binary_result
from immune_cds_core.values import FeatureValue, Known, build_feature, merge_gaps

# Stricter than the pattern for test results, since a diagnosis may also say "high grade" or "weight loss".
_MSI_DIAGNOSIS_PATTERN = re.compile(
    r"(?<!non.)(?<!not )\b(msi.?h(igh)?|dmmr|mmr.?d(eficient)?|mismatch.repair.deficient"
    r"|microsatellite.(instability.high|unstable))\b(?!\W{0,2}(neg|not\b|no\b|pending|unknown))"
)


def get_msi_status(view: ChartView) -> FeatureValue:
    """Return 1 if the tumour is MSI-high or mismatch repair deficient.

    Either test is sufficient. Without a test result, the text of a diagnosis is used.
    """
    tests = [get_latest_binary_result(view, name) for name in ("msi", "mmr")]
    results = (test.known for test in tests if test.known)
    highest_result = max(results, key=lambda known: known.value, default=None)
    if highest_result and highest_result.value:
        return highest_result
    gaps = merge_gaps(test.gaps for test in tests)
    if highest_result:
        return build_feature(highest_result, (gap for gap in gaps if gap not in highest_result.gaps))
    for diagnosis in view.get_diagnoses("cancer").records:
        text = diagnosis.concept.normalized_text[:500]
        if not diagnosis.is_provisional and _MSI_DIAGNOSIS_PATTERN.search(text):
            return Known.from_record(1.0, diagnosis)
    return build_feature(None, gaps)


def get_gene_variant_status(view: ChartView, *genes: str) -> FeatureValue:
    """Return 1 if any of `genes` has a variant, and 0 only if each was tested and has none."""
    variants = view.get_variants(*genes)
    if present_variants := [variant for variant in variants.records if variant.is_present]:
        latest_variant = present_variants[-1]
        note = f"{'-'.join(sorted(latest_variant.genes))} {latest_variant.change}".strip()
        return Known.from_record(1.0, latest_variant, note=note)
    # The absence of one specific change says nothing about the rest of its gene.
    negative_results = [
        variant for variant in variants.records if variant.is_present is False and not variant.change
    ]
    ambiguous_gaps = (
        build_indeterminate_gap("gene_variant", variant.source, None)
        for variant in variants.records
        if variant.is_present is None
    )
    gaps = (*variants.gaps, *ambiguous_gaps)
    tested_genes = {gene for variant in negative_results for gene in variant.genes}
    if negative_results and not gaps and all(gene.upper() in tested_genes for gene in genes):
        return Known.from_record(0.0, negative_results[-1])
    return build_feature(None, gaps)
