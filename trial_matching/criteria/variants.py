"""The predicate on gene variants."""

from fhir_mapping.clinical.query import DataRequirements
from fhir_mapping.clinical.tumour.biomarkers import get_gene_variant_status
from fhir_mapping.clinical.tumour.variants import GeneQuery
from immune_cds_core.formatting import append_date
from trial_matching.criteria.predicate import (
    CriterionResult,
    PatientContext,
    Predicate,
    build_unknown_result,
    build_untested_result,
    describe_gap,
)


class VariantPredicate(Predicate, frozen=True):
    """Met if one of the genes of `query` has a variant."""

    query: GeneQuery
    changes: tuple[str, ...]  # protein changes such as V600; empty matches any variant
    is_unmet_if_untested: bool  # the trial key `known`

    @property
    def data_requirements(self) -> DataRequirements:
        return self.query.data_requirements

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        gene_names = ", ".join(self.query.genes)
        missing_item = f"a closer look at the tests of {gene_names}"
        status = self.query.get_status(view)
        known = status.known
        if known and known.value and not self.changes:
            return CriterionResult(True, append_date(f"a variant: {known.note}", known.date))
        if known and known.value:
            variant, is_met = self.query.match_changes(view, self.changes)
            name = f"{'-'.join(sorted(variant.genes))} {variant.change}"
            reason = append_date(f"a variant: {name}".strip(), variant.date)
            if is_met is None:
                return build_unknown_result(reason, missing_item)
            return CriterionResult(is_met, reason)
        if status.gaps:
            return build_unknown_result(describe_gap(status.gaps[0]), missing_item)
        if record := next(self.query.describe_possible_variants(view, is_tested=bool(known)), None):
            return build_unknown_result(f"cannot tell from {record}", missing_item)
        if known:
            return CriterionResult(False, append_date(f"no variant in {gene_names}", known.date))
        untested_genes = ", ".join(
            gene for gene in self.query.genes if get_gene_variant_status(view, gene).known is None
        )
        reason = f"no test of {untested_genes}"
        if self.is_unmet_if_untested:
            return CriterionResult(False, reason)
        return build_untested_result(reason, f"a test of {untested_genes}")
