"""The `icans-risk` service: neurotoxicity and CRS after CAR-T or a T-cell engager."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from cds_service.evaluation import Applicability, CannotTell, DoesNotApply, Evaluation
from cds_service.events.reading import ROUTINE_EEG_DURATION, StoredEegReport
from cds_service.hooks.cards import Coding
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Invocation, Timeline, UseCase
from cds_service.services.draft_orders import load_draft_orders
from cds_service.services.icans import loading, presenter
from cds_service.services.icans.corrections import apply_corrections, load_current_results
from cds_service.services.icans.eeg_result import EegHistory, EegResult
from cds_service.services.icans.grading import (
    FINDINGS_MODEL_ID,
    SEIZURE_RULE,
    SIGNAL_MODEL_ID,
    UNCHECKED_RESULTS_NOTE,
    grade_reading,
)
from cds_service.services.icans.stored_reports import (
    add_requested_report,
    find_header_mismatch,
    load_stored_reports,
    merge_charted_reports,
)
from cds_service.services.icans.timeline import build_timeline
from fhir_mapping.chart.eeg_report import TOP_OF_SCALE_FINDINGS
from fhir_mapping.chart.gaps import UNUSED_CONCEPT
from fhir_mapping.chart.view import ChartView
from fhir_mapping.episodes.car_t import (
    FOLLOW_UP_PERIOD,
    FOLLOW_UP_WINDOW,
    MONITORING_PERIOD,
    AnaestheticInfusions,
    CarTEpisode,
    find_anaesthetic_infusions,
    find_infusion_during,
    find_watched_therapy,
)
from fhir_mapping.episodes.icans_crs import (
    compute_sign_features,
    drop_superseded_grades,
    find_ungraded_diagnosis,
    get_charted_grades,
)
from fhir_mapping.features import Episode, FeatureSet, feature_set
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.fhir.times import parse_start_time
from immune_cds_core.errors import SetupError
from immune_cds_core.values import (
    FeatureValue,
    GapCause,
    Gaps,
    Known,
    Unknown,
    drop_unavailable_gaps,
    get_known_values,
    merge_gaps,
)
from model_artifacts.card import EVIDENCE_DESCRIPTIONS, ModelCard
from model_artifacts.catalog import Catalog

EEG_RESULT_HOOK = "org.immunecds.eeg-result"

_NO_CAR_T = DoesNotApply(f"no CAR-T or T-cell engager was given in the last {FOLLOW_UP_PERIOD.days} days")
_NO_ENGAGER = DoesNotApply("no T-cell engager is ordered")
_FOLLOW_UP_SIGNS = ("charted_seizure", "cerebral_oedema", "unstable")  # CRS is no longer graded from signs
_NO_EEG = DoesNotApply("there is no EEG since CAR-T")


class IcansRisk(UseCase[EegHistory | None]):
    id = "icans-risk"
    title = "ICANS and CRS"
    description = (
        "After CAR-T or a T-cell engager, and at each engager dose: neurotoxicity (ICANS), cytokine release "
        "syndrome, IEC-HS, neutropenic fever and cytopenia as charted, and the chance of severe ICANS from "
        "the latest EEG. Reports arrive by a FHIR Subscription to /events/eeg."
    )
    hooks = ("patient-view", "order-sign", EEG_RESULT_HOOK)
    topic = Coding(system="urn:immune-cds:topic", code="icansrisk", display=title)
    features = feature_set("icans")
    needed = loading.NEEDED_KEYS
    helpful = loading.HELPFUL_KEYS
    extra_fhir_interactions = ("DiagnosticReport.Search", "Observation.Read")
    fixed_rules = (SEIZURE_RULE,)
    shown = ("ice_score", "icans_grade", "crs_grade")

    def __init__(self, catalog: Catalog, build_url: Callable[[str], str]) -> None:
        for model in catalog.get_service_models(self.id):
            if model.card.id not in (FINDINGS_MODEL_ID, SIGNAL_MODEL_ID) or model.card.kind != "ordinal":
                raise SetupError(
                    f"{self.id} serves only the ordinal models {FINDINGS_MODEL_ID} and {SIGNAL_MODEL_ID}."
                )
        if signal_model := catalog.models.get(SIGNAL_MODEL_ID):
            # The signal features come from the model card, because importing their list would load SciPy.
            signal_definitions = {
                feature.name: FeatureDefinition(feature.label, "episode", unit=feature.unit or "1")
                for feature in signal_model.card.features
            }
            self.features = FeatureSet(signal_definitions | self.features.definitions)  # type: ignore[misc]
        super().__init__(catalog, build_url)
        rule_features = sorted({name for rule in self.rules for name in rule.referenced_features})
        self._charted_feature_names = [
            name for name in rule_features if self.features.definitions[name].aggregate != "episode"
        ]

    def describe_evidence(self, card: ModelCard) -> str:
        evidence_text = super().describe_evidence(card)
        if SIGNAL_MODEL_ID in self.models:  # recordings then have a model, and evidence, of their own
            return evidence_text
        signal_text = EVIDENCE_DESCRIPTIONS["experimental"]
        return f"from a clinician's findings, {evidence_text}; from the signal, {signal_text}"

    def evaluate(self, invocation: Invocation) -> Applicability[EegHistory | None]:
        is_ordering = invocation.hook == "order-sign"
        if is_ordering and not any(
            "t_cell_engager" in order.classes for order in load_draft_orders(invocation)[1]
        ):
            return _NO_ENGAGER
        loader = invocation.loader
        index_time = invocation.at
        stored_reports = load_stored_reports(invocation)
        view = invocation.load(loading.list_stages(stored_reports, has_server=loader.has_server))
        if not loading.may_have_had_therapy(view):
            return _NO_CAR_T
        therapy_or_gaps = find_watched_therapy(view)
        load_current_results(stored_reports, loader)
        view = loader.chart().get_view(index_time)
        stored_reports = apply_corrections(stored_reports, view.chart)
        stored_reports = add_requested_report(stored_reports, invocation, view.chart)
        is_confirmed = isinstance(therapy_or_gaps, CarTEpisode)
        if isinstance(therapy_or_gaps, CarTEpisode):
            therapy = therapy_or_gaps
        else:
            episode = Episode(index_time, index_time - MONITORING_PERIOD, gaps=therapy_or_gaps)
            therapy = CarTEpisode(episode, "", ())
        context = self.features.compute(view.chart, therapy.episode, ["age"])
        context["car_t_unconfirmed"] = Known(float(not is_confirmed or therapy.is_follow_up))
        infusions = find_anaesthetic_infusions(view, therapy.episode)
        graded_results = (
            self._grade_report(row, view, therapy, context, infusions)
            for row in merge_charted_reports(stored_reports, view)
        )
        results = sorted(filter(None, graded_results), key=lambda result: (result.time, result.report_id))
        requested_id = (invocation.report_id or "").rpartition("/")[2]
        requested_results = [result for result in results if result.report_id == requested_id]
        if results and (requested_results or invocation.hook != EEG_RESULT_HOOK):
            candidates = requested_results or [result for result in results if result.assessment] or results
            evaluation = self._build_evaluation(
                view, therapy, EegHistory(results, candidates[-1]), is_ordering
            )
            # No model scores an EEG in follow-up, so it is displayed only with a warning.
            if evaluation.has_warning or not therapy.is_follow_up:
                return evaluation
        bedside_evaluation = self._build_evaluation(view, therapy, None, is_ordering)
        report_gaps = drop_unavailable_gaps(_get_report_gaps(view))
        if bedside_evaluation.flags and invocation.hook != EEG_RESULT_HOOK:
            return bedside_evaluation
        failure_gaps = tuple(gap for gap in therapy.episode.gaps if gap.is_failure)
        if not is_confirmed and failure_gaps:
            explanation = "It is not known whether this patient has had CAR-T or a T-cell engager."
            return CannotTell(view.chart, failure_gaps + report_gaps, explanation, show_once=True)
        if not report_gaps:
            return bedside_evaluation if is_confirmed and invocation.hook != EEG_RESULT_HOOK else _NO_EEG
        explanation = "An EEG since CAR-T may have been reported, with a seizure or another grave finding."
        gaps = report_gaps + therapy.episode.gaps
        return CannotTell(view.chart, gaps, explanation, show_once=not is_confirmed)

    def present(self, evaluation: Evaluation[Any]) -> Presentation:
        if evaluation.case:
            return presenter.build_eeg_presentation(evaluation)
        return presenter.build_bedside_presentation(evaluation)

    def course(self, evaluation: Evaluation[Any]) -> Timeline:
        return build_timeline(evaluation)

    def _build_evaluation(
        self, view: ChartView, therapy: CarTEpisode, eegs: EegHistory | None, is_ordering: bool
    ) -> Evaluation[EegHistory | None]:
        """Return the evaluation of the bedside findings and, if `eegs` is given, of the EEGs."""
        episode = therapy.episode
        features = self._compute_bedside_features(view, therapy) | {"ordering": Known(float(is_ordering))}
        gaps = episode.gaps + _get_report_gaps(view)
        assessments = []
        notes = list(therapy.assumptions)
        if eegs:
            current = eegs.current
            features = {**current.features, **features}
            notes = [*notes, *current.notes]
            # A later EEG does not undo a seizure of the same day.
            seizures = [
                result
                for result in eegs.results
                if result.state == "seizure" and not result.is_stale(view.index_time)
            ]
            if seizures and current.state != "seizure":
                features["recent_seizure"] = seizures[-1].features["seizure"]
            if top_of_scale_eeg := eegs.find_other_top_of_scale(view.index_time):
                findings = get_known_values(top_of_scale_eeg.features)
                features |= {
                    name: findings[name]
                    for name in TOP_OF_SCALE_FINDINGS
                    if name in findings and findings[name].value
                }
            unscored_assessment = self.models[FINDINGS_MODEL_ID].build_unscored_assessment(
                current.reason or "the EEG is still being read",
                "eeg-pending" if current.state == "pending" else "eeg-failed",
            )
            assessments = [current.assessment or unscored_assessment]
            # The findings of a failed EEG may be among the unread exams.
            if any(result.state == "failed" for result in eegs.results):
                gaps += tuple(
                    gap
                    for gap in view.chart.gaps
                    if gap.prefetch_key == "exams" and gap.concept != UNUSED_CONCEPT
                )
        evaluation = Evaluation(
            case=eegs,
            chart=view.chart,
            episode=replace(episode, gaps=gaps),
            definitions=self.features.definitions,
            models=self.models,
            subject=therapy.product,
            features=features,
            assessments=assessments,
            rules=[
                rule.evaluate(features)
                for rule in (*self.fixed_rules, *self.rules)
                if eegs or rule.referenced_features & features.keys()
            ],
            rejected_values=tuple(
                gap
                for gap in merge_gaps(view.get_measurements(name).gaps for name in self.shown)
                if gap.concept
            ),
            notes=notes,
        )
        return self._assessor.toxicities.apply(evaluation, is_ordering=is_ordering)

    def _compute_bedside_features(self, view: ChartView, therapy: CarTEpisode) -> dict[str, FeatureValue]:
        """Return the charted grades and, if the therapy is known, the signs and results that rules read."""
        episode = replace(therapy.episode, start=_get_window_start(therapy))
        grades = get_charted_grades(view, episode)
        features = grades | {"ungraded": find_ungraded_diagnosis(view, episode, grades)}
        if therapy.product:
            signs = compute_sign_features(view, episode)
            features |= {name: signs[name] for name in _FOLLOW_UP_SIGNS} if therapy.is_follow_up else signs
            features["therapy_days"] = Known(float((view.index_time - therapy.episode.start).days))
            dated_episode = replace(episode, treatment_start=therapy.episode.start)
            features |= self.features.compute(view.chart, dated_episode, self._charted_feature_names)
        return drop_superseded_grades(view, features)

    def _grade_report(
        self,
        row: StoredEegReport,
        view: ChartView,
        therapy: CarTEpisode,
        context: dict[str, FeatureValue],
        infusions: AnaestheticInfusions,
    ) -> EegResult | None:
        """Return the result for `row`, or None if the EEG is before the infusion or after the index time."""
        episode = therapy.episode
        reading = row.reading
        report_time = parse_start_time(row.date, view.chart.zone)
        time = reading.start if reading else report_time or min(row.received, view.index_time)
        if reading and reading.has_time_of_day and reading.end - reading.start > ROUTINE_EEG_DURATION:
            # Dated by its start, a day of monitoring would be stale as soon as it was reported.
            time = max(time, min(reading.end, episode.index_time))
        has_time = reading.has_time_of_day if reading else len(row.date) > 10 or not report_time
        start = _get_window_start(therapy)
        is_too_early = time < start if has_time else time.date() < start.date()
        if is_too_early or min(time, report_time or time) > view.cutoff_time:
            return None
        is_preliminary = row.status in ("partial", "preliminary")
        if reading is None:
            return EegResult(
                report_id=row.report,
                time=time,
                has_time=has_time,
                state="pending" if row.state == "pending" else "failed",
                is_preliminary=is_preliminary,
                reason=row.problem,
            )
        context = context | {"anaesthetic": find_infusion_during(infusions, reading.start, reading.end)}
        if reading.header and (patient_gaps := view.get_gaps("patient")):
            context["header_contradicts"] = Unknown(patient_gaps)
        elif reading.header and (mismatched_field := find_header_mismatch(reading.header, view.chart)):
            context["header_contradicts"] = Known(1.0, note=mismatched_field)
            reading = replace(reading, thumbnail=None)
        result = grade_reading(self.models, self.rules, reading, row.report, context)
        if therapy.is_engager and result.state == "scored" and result.assessment:
            unscored_assessment = self.models[result.assessment.model].build_unscored_assessment(
                "the model knows only patients after CAR-T", "outside-population"
            )
            result = replace(
                result, state="not-scored", assessment=unscored_assessment, reason=unscored_assessment.reason
            )
        notes = list(result.notes)
        if row.problem:
            notes.append(f"This EEG may be another patient's: {row.problem}.")
        if row.has_unchecked_results:
            notes.append(UNCHECKED_RESULTS_NOTE)
        return replace(result, time=time, is_preliminary=is_preliminary, notes=notes)


def _get_window_start(therapy: CarTEpisode) -> datetime:
    """Return the time from which findings count. In follow-up, only recent ones do."""
    return therapy.episode.index_time - FOLLOW_UP_WINDOW if therapy.is_follow_up else therapy.episode.start


def _get_report_gaps(view: ChartView) -> Gaps:
    """Return the gaps in the chart's EEG reports, except that they were not prefetched.

    Results come from the store, and the EHR is never asked to prefetch the reports that verify it.
    """
    return tuple(gap for gap in view.get_gaps("reports") if gap.cause != GapCause.NOT_SENT)
