"""The parser that turns one criterion of a trial file into a predicate."""

import re
from collections.abc import Iterable, Mapping

from fhir_mapping.clinical.allergies import AllergyQuery
from fhir_mapping.clinical.diagnoses import DiagnosisQuery
from fhir_mapping.clinical.infections import TESTS_BY_INFECTION, PositiveTest, build_infection_expression
from fhir_mapping.clinical.medications import DrugSelector, MedicationQuery
from fhir_mapping.clinical.tumour.progression import DISEASE_STATUS_PATTERNS
from fhir_mapping.clinical.tumour.variants import GeneQuery, normalize_protein_change
from fhir_mapping.clinical.vaccinations import VaccinationQuery
from fhir_mapping.terminology.concepts import DIAGNOSES, ONCOLOGY
from fhir_mapping.terminology.genes import expand_gene_families, replace_gene_aliases
from fhir_mapping.terminology.histology import load_histologies
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.expressions import AllOf, AnyOf, Expression, Not
from model_artifacts.card import ModelCard
from trial_matching.criteria import lab_results, pathology, patient_attributes, tumour, variants
from trial_matching.criteria.predicate import ManualPredicate, Predicate, Regimen
from trial_matching.criteria.records import InfectionPredicate, RecordPredicate, SteroidDosePredicate
from trial_matching.trial import bounds, vocabulary
from trial_matching.trial.bounds import BOUND_KEYS
from trial_matching.trial.document import YamlNode, normalize_name

# Each criterion type, with the additional keys that it accepts.
_OPTIONS_BY_CRITERION_TYPE = {
    "age": (),
    "sex": (),
    "tumour": (),
    "histology": (),
    "stage": (),
    "lines_of_therapy": (),
    "disease_status": ("within_days",),
    "another_cancer": ("except", "within_days"),
    "variant": ("change", "known"),
    "condition": ("within_days", "active"),
    "infection": ("active",),
    "medication": ("within_days", "active", "daily_dose"),
    "procedure": ("within_days",),
    "allergy": ("severe",),
    "vaccine": ("within_days",),
    "observation": ("within_days", "unit", "result", "known", *BOUND_KEYS),
    "risk": BOUND_KEYS,
    "manual": (),
    "not": (),
    "any_of": (),
    "all_of": (),
}
_QUALIFIER_KEYS = (
    *BOUND_KEYS,
    "unit",
    "result",
    "change",
    "daily_dose",
    "within_days",
    "except",
    "active",
    "severe",
    "known",
)
# In the order in which `describe_criterion` formats them.
CRITERION_KEYS = ("name", *_OPTIONS_BY_CRITERION_TYPE, *_QUALIFIER_KEYS)
_BOUNDED_CRITERION_TYPES = ("age", "stage", "lines_of_therapy")


class CriterionParser:
    """A parser of criteria, shared by all the trials of a run."""

    def __init__(self, cards: Mapping[str, ModelCard], terminology: Terminology) -> None:
        self._cards = cards
        self._terminology = terminology
        self._predicates: dict[Predicate, Predicate] = {}
        self.models = tuple(name for name, card in cards.items() if not _get_unsupported_reason(card))
        self.regimen: Regimen = ()  # of the trial that is being read

    def parse_expression(self, node: YamlNode) -> Expression[Predicate]:
        expression = self._build_expression(node)
        if isinstance(expression, Predicate):
            return self.intern_predicate(expression)
        return expression.map_leaves(self.intern_predicate)

    def intern_predicate(self, predicate: Predicate) -> Predicate:
        """Return the shared instance equal to `predicate`, so it is evaluated once per patient."""
        return self._predicates.setdefault(predicate, predicate)

    def _build_expression(self, node: YamlNode) -> Expression[Predicate]:
        fields = node.parse_mapping(CRITERION_KEYS)
        criterion_types = [key for key in fields if key in _OPTIONS_BY_CRITERION_TYPE]
        if len(criterion_types) != 1:
            node.raise_error(f"a criterion has exactly one of {', '.join(_OPTIONS_BY_CRITERION_TYPE)}.")
        criterion_type = criterion_types[0]
        value = fields[criterion_type]
        allowed_keys = {"name", criterion_type, *_OPTIONS_BY_CRITERION_TYPE[criterion_type]}
        for key in sorted(fields.keys() - allowed_keys):
            message = f"{key} does not go with {criterion_type}."
            if criterion_type in _BOUNDED_CRITERION_TYPES and key in BOUND_KEYS:
                message += f" Write {criterion_type}: {{{key}: …}}."
            fields[key].raise_error(message)
        days = None
        if "within_days" in fields:
            days = fields["within_days"].parse_number(0, 50_000, "within_days")
        requires_active, requires_severe, is_unmet_if_untested = (
            key in fields and fields[key].parse_boolean() for key in ("active", "severe", "known")
        )
        match criterion_type:
            case "age":
                return patient_attributes.AgePredicate(bounds.parse_integer_bounds(value, 150, "an age"))
            case "sex":
                sexes = {"female": "female", "male": "male", "f": "female", "m": "male"}
                return patient_attributes.SexPredicate(
                    frozenset(item.parse_choice(sexes, "sex") for item in value.parse_list())
                )
            case "tumour":
                return tumour.TumourTypePredicate(_parse_choices(value, DIAGNOSES.tumours, "tumour"))
            case "histology":
                return tumour.HistologyPredicate(_parse_choices(value, load_histologies(), "histology"))
            case "stage":
                return tumour.StagePredicate(bounds.parse_stage_bounds(value))
            case "lines_of_therapy":
                limits = bounds.parse_integer_bounds(value, 50, "a number of lines")
                return tumour.TherapyLinesPredicate(limits)
            case "disease_status":
                statuses = _parse_choices(value, [*DISEASE_STATUS_PATTERNS, "recurrent"], "disease status")
                return _build_status_predicate(statuses, days)
            case "another_cancer":
                excepted_types = frozenset[str]()
                if "except" in fields:
                    excepted_types = _parse_choices(fields["except"], DIAGNOSES.tumours, "tumour")
                predicate = tumour.OtherCancerPredicate(excepted_types, days)
                return predicate if value.parse_boolean() else Not((predicate,))
            case "variant":
                changes = fields["change"].parse_list() if "change" in fields else ()
                normalized_changes = (
                    normalize_protein_change(change.parse_text()).removeprefix("P.") for change in changes
                )
                genes = expand_gene_families(map(_parse_gene, value.parse_list()))
                return variants.VariantPredicate(
                    GeneQuery(tuple(genes)), tuple(normalized_changes), is_unmet_if_untested
                )
            case "condition":
                diseases = tuple(
                    vocabulary.parse_disease(item, self._terminology) for item in value.parse_list()
                )
                query = DiagnosisQuery(diseases, requires_active)
                hint = "" if query.is_mapped else "if the chart has no ICD-10, add snomed: or icd9: codes"
                return RecordPredicate(query, "diagnosis", days, hint)
            case "infection":
                names = sorted(_parse_choices(value, TESTS_BY_INFECTION, "infection"))
                evidence = build_infection_expression(names, requires_active)
                return InfectionPredicate(evidence.map_leaves(_build_infection_leaf))
            case "medication":
                selector = vocabulary.parse_drugs(value.parse_list(), self._terminology)
                return _parse_medication_predicate(selector, fields, days, requires_active)
            case "procedure":
                procedure_query = vocabulary.parse_procedure_query(value.parse_list())
                return RecordPredicate(procedure_query, "procedure", days)
            case "allergy":
                selector = vocabulary.parse_drugs(value.parse_list(), self._terminology)
                return RecordPredicate(AllergyQuery(selector, requires_severe), "allergy")
            case "vaccine":
                requires_live = _parse_choices(value, ("live", "any"), "kind of vaccine") == {"live"}
                return RecordPredicate(VaccinationQuery(requires_live), "vaccination", days)
            case "observation":
                return _parse_observation_predicate(node, fields, days, is_unmet_if_untested)
            case "risk":
                limits = bounds.parse_bounds(
                    node, fields, lambda bound_node: bound_node.parse_number(0, 1, "a risk (0.2 or 20%)")
                )
                return patient_attributes.RiskPredicate(self.parse_model_id(value), self.regimen, limits)
            case "manual":
                return ManualPredicate(value.parse_text())
            case "not":
                return Not((self._build_expression(value),))
            case "all_of":
                return AllOf(tuple(map(self._build_expression, value.parse_list())))
            case "any_of":
                return AnyOf(tuple(map(self._build_expression, value.parse_list())))
        raise NotImplementedError(f"The criterion type {criterion_type!r} has no `case` that builds it.")

    def parse_model_id(self, node: YamlNode) -> str:
        """Return the id of the model that `node` names, which must give a risk under a regimen."""
        for name, card in self._cards.items():
            is_requested = normalize_name(name) == normalize_name(node.parse_text())
            if is_requested and (reason := _get_unsupported_reason(card)):
                node.raise_error(f"{name} {reason}. Choose from {', '.join(self.models)}.")
        model = node.parse_choice({name: name for name in self.models}, "model")
        if not self.regimen:
            node.raise_error("a risk needs the trial's regimen, such as `regimen: [pembrolizumab]`.")
        return model


def _get_unsupported_reason(card: ModelCard) -> str | None:
    """Return why the model gives no risk under a regimen, or None if it gives one."""
    if card.service != "ici-risk":
        return f"cannot be scored under a regimen: it serves {card.service}, and reads an illness under way"
    return None if card.kind == "binary" else "gives classes, and no single risk to bound"


def _parse_choices(node: YamlNode, names: Iterable[str], label: str) -> frozenset[str]:
    return frozenset(item.parse_choice({name: name for name in names}, label) for item in node.parse_list())


def _parse_gene(node: YamlNode) -> str:
    """Return the gene symbol in `node`.

    No complete gene list is bundled, so only a transposition in a common symbol is detected.
    """
    symbol = replace_gene_aliases(node.parse_text()).upper()
    if not re.fullmatch(r"[A-Z][A-Z\d-]{1,11}", symbol):
        node.raise_error("a gene is written by its symbol alone, such as BRAF. A change goes under `change`.")
    for common_symbol in ONCOLOGY.genes.values():
        if symbol != common_symbol and len(symbol) > 3 and sorted(symbol) == sorted(common_symbol):
            node.raise_error(f"unknown gene {symbol!r}. Did you mean {common_symbol}?")
    return symbol


def _build_status_predicate(names: frozenset[str], days: float | None) -> Expression[Predicate]:
    statuses = tuple(sorted(names - {"recurrent"}))
    predicates: list[Predicate] = []
    if statuses:
        predicates.append(tumour.DiseaseStatusPredicate("disease_status", days, False, statuses))
    if "recurrent" in names:
        predicates.append(tumour.RecurrencePredicate())
    return AnyOf(tuple(predicates))


def _build_infection_leaf(evidence: DiagnosisQuery | PositiveTest) -> Predicate:
    if isinstance(evidence, DiagnosisQuery):
        return RecordPredicate(evidence, "diagnosis")
    return lab_results.CodedResultPredicate(evidence.concept, None, not evidence.is_required, ("positive",))


def _parse_medication_predicate(
    selector: DrugSelector, fields: Mapping[str, YamlNode], days: float | None, requires_active: bool
) -> Predicate:
    if requires_active and days is not None:
        fields["active"].raise_error("active means taken now. Give that or within_days, not both.")
    if (dose := fields.get("daily_dose")) is None:
        has_rxnorm_code = any(code.system == "rxnorm" for code in selector.codes)
        hint = "write text:NAME in place of an unlisted RxNorm code" if has_rxnorm_code else ""
        return RecordPredicate(MedicationQuery(selector, requires_active), "medication", days, hint)
    if selector != DrugSelector(frozenset({"corticosteroid"})):
        dose.raise_error("daily_dose is in mg of prednisone, and goes with `medication: corticosteroid`.")
    limits = bounds.parse_bounds(
        dose, dose.parse_mapping(BOUND_KEYS), lambda node: node.parse_number(0, 5000, "a dose in mg")
    )
    return SteroidDosePredicate(limits, days)


def _parse_observation_predicate(
    node: YamlNode, fields: Mapping[str, YamlNode], days: float | None, is_unmet_if_untested: bool
) -> Predicate:
    test = vocabulary.parse_observation(fields["observation"], is_numeric="result" not in fields)
    if "result" not in fields:
        return bounds.parse_measurement_predicate(test, node, fields, days, is_unmet_if_untested)
    for key in sorted(fields.keys() & {*BOUND_KEYS, "unit"}):
        fields[key].raise_error(f"{key} does not go with result.")
    answers = tuple(item.parse_text().lower() for item in fields["result"].parse_list())
    return pathology.get_result_predicate_class(test)(test, days, is_unmet_if_untested, answers)
