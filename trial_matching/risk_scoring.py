"""Risk scoring under a trial's regimen, through the same code path as for cards."""

from collections.abc import Mapping, Sequence
from functools import cache

from fhir_mapping.clinical.query import DataRequirements
from fhir_mapping.episodes.ici_start import build_planned_start
from fhir_mapping.features import feature_set
from fhir_mapping.features.formatting import format_feature
from immune_cds_core.errors import SetupError
from immune_cds_core.formatting import append_date, format_percent_range
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import GapCause, Gaps, Known, get_known_values, merge_gaps
from model_artifacts.assessment import Assessment, ReasonCode, list_caveats
from model_artifacts.card import EVIDENCE_DESCRIPTIONS
from model_artifacts.model import Model
from model_artifacts.scoring import assess
from trial_matching.criteria.predicate import PatientContext, Regimen, RegimenScores, RiskEstimate
from trial_matching.trial.definition import Trial

MAX_REJECTED_RECORD_NOTES = 4


def get_model_checksums(models: Mapping[str, Model]) -> dict[str, str]:
    return {name: model.card.sha256 for name, model in models.items()}


class RegimenScorer:
    """A scorer for the models that `trials` use. Their checksums must equal `checksums`."""

    def __init__(
        self, models: Mapping[str, Model], trials: Sequence[Trial], checksums: Mapping[str, str]
    ) -> None:
        if get_model_checksums(models) != checksums:
            raise SetupError("A worker holds other models than this command. Install the same on every host.")
        self._features = feature_set("ici")
        self._models = {name: models[name] for trial in trials for name in trial.models}
        for name, model in self._models.items():
            self._features.check_names(f"The model {name}", model.referenced_features, model.card.service)
            model.validate_graph()
        self._required_features = sorted(
            {name for model in self._models.values() for name in model.referenced_features}
        )
        self._get_unscored_risks = cache(self._build_unscored_risks)

    def get_data_requirements(self) -> list[DataRequirements]:
        definitions = (self._features.definitions[name] for name in self._required_features)
        return [
            DataRequirements(dict.fromkeys(definition.observations, definition.days and -definition.days[0]))
            for definition in definitions
        ]

    def score_patient(self, patient: PatientContext, regimen: Regimen) -> RegimenScores:
        view = patient.view
        chart = view.chart
        if not regimen:
            return RegimenScores({}, _describe_gaps(chart.gaps))
        if chart.person.is_dead(view.index_time):
            risks = self._get_unscored_risks("the patient has died", "deceased")
            return RegimenScores(risks, _describe_gaps(chart.gaps))
        # In a hook, the order implies a cancer. In an export, most patients are outside the population.
        cancers = view.get_diagnoses("cancer", "past_cancer", "metastases").records
        if not (cancers or view.get_gaps("conditions")):
            risks = self._get_unscored_risks("no cancer is recorded", "no-cancer")
            return RegimenScores(risks, _describe_gaps(chart.gaps))
        start = build_planned_start(view, regimen)
        features = self._features.compute(chart, start.episode, self._required_features)
        values = get_known_values(features)
        risks = {
            assessment.model: self._build_risk_estimate(assessment, values)
            for assessment in assess(self._models.values(), (), features).assessments
        }
        gaps = merge_gaps([chart.gaps, *(feature.gaps for feature in features.values())])
        return RegimenScores(risks, [*start.assumptions, *_describe_gaps(gaps)])

    def _build_unscored_risks(self, reason: str, code: ReasonCode) -> dict[str, RiskEstimate]:
        return {
            name: self._build_risk_estimate(model.build_unscored_assessment(reason, code), {})
            for name, model in self._models.items()
        }

    def _build_risk_estimate(self, assessment: Assessment, values: Mapping[str, Known]) -> RiskEstimate:
        model = self._models[assessment.model]
        definitions = self._features.definitions
        if assessment.is_scored and assessment.probability is None:
            assessment = model.build_unscored_assessment("the model gives no single risk", "no-output")
        if not assessment.is_scored:
            missing_labels = tuple(lowercase_initial(definitions[name].label) for name in assessment.missing)
            return RiskEstimate(None, "", f"not scored: {assessment.reason}", missing_labels)
        drivers = []
        for driver in assessment.get_top_drivers():
            value = values[driver.feature]
            text = append_date(format_feature(definitions[driver.feature], value), value.date)
            drivers.append(f"{'higher' if (driver.shap or 0) > 0 else 'lower'} with {text}")
        return RiskEstimate(assessment.probability, "; ".join(drivers), self._format_basis(assessment), ())

    def _format_basis(self, assessment: Assessment) -> str:
        """Return the evidence level, assumptions, imputed inputs, range and caveats of a scored result."""
        definitions = self._features.definitions
        items = [EVIDENCE_DESCRIPTIONS[assessment.evidence], *assessment.assumptions]
        if imputed := [definitions[item.feature].label for item in assessment.inputs if item.imputed]:
            items.append(f"imputed: {', '.join(map(lowercase_initial, imputed))}")
        if assessment.interval:
            items.append(f"range {format_percent_range(*assessment.interval)}")
        items += list_caveats(self._models[assessment.model].card, assessment)
        return "; ".join(lowercase_initial(item).rstrip(".") for item in items)


def _describe_gaps(gaps: Gaps) -> list[str]:
    record_notes = sorted({f"{gap.source} set aside: {gap.detail}" for gap in gaps if gap.source})
    incomplete_notes = sorted({gap.detail for gap in gaps if gap.cause == GapCause.INCOMPLETE})
    return record_notes[:MAX_REJECTED_RECORD_NOTES] + incomplete_notes
