"""The `covid-risk` service: death and ICU risk, cytokines and APACHE II for adult inpatients."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial

import msgspec

from cds_service.evaluation import Applicability, CannotTell, DoesNotApply, Evaluation
from cds_service.hooks.cards import Coding
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Invocation, UseCase
from cds_service.services.covid import cytokines, loading, presenter
from fhir_mapping.chart.chart import Chart
from fhir_mapping.clinical.infections import find_recent_covid
from fhir_mapping.episodes.covid import CovidStay, list_covid_stays
from fhir_mapping.episodes.hospital_stay import find_current_stay
from fhir_mapping.features import Episode, feature_set
from immune_cds_core.formatting import format_local_date
from immune_cds_core.values import Gaps, drop_unavailable_gaps

CURRENT_VITAL_FEATURES = ("spo2_now", "respiratory_rate_now", "oxygen_now")


class CovidRisk(UseCase[CovidStay]):
    id = "covid-risk"
    title = "COVID-19 risks"
    description = (
        "For an adult in hospital with COVID-19: the risks of death and ICU admission and their main "
        "drivers, APACHE II, the cytokine course, and the severity that a cytokine panel resembles."
    )
    hooks = ("patient-view",)
    topic = Coding(system="urn:immune-cds:topic", code="covidrisk", display=title)
    features = feature_set("covid")
    needed = loading.NEEDED_KEYS
    helpful = loading.HELPFUL_KEYS
    extra_fhir_interactions = ("Location.Read",)
    primary_model_ids = ("covid-death", "covid-icu")
    shown = ("four_c", "apache_ii", "crp", "lymphocytes", "lymphocyte_percent", *cytokines.COURSE_FEATURES)

    def evaluate(self, invocation: Invocation) -> Applicability[CovidStay]:
        """Assess the current hospital stay if the patient has COVID-19."""
        view = invocation.load(loading.STAGES)
        describe_history = partial(self._describe_last_stay, invocation)
        if not loading.may_be_in_hospital(view):
            return DoesNotApply("no current hospital stay is on record", describe_history)
        if loading.is_child(view):
            return DoesNotApply("the patient is a child")
        stay_gaps = find_current_stay(view)[1]
        covid_stay = loading.find_current_covid_stay(view)
        if loading.get_reliable_stay(view) and isinstance(covid_stay, CovidStay):
            return self._assess_stay(view.chart, covid_stay, view.index_time, stay_gaps)
        if view.chart.person.is_dead(view.index_time):
            return DoesNotApply("the patient has died", describe_history)
        gaps = () if isinstance(covid_stay, CovidStay) else covid_stay
        if stay_gaps:
            gaps += find_recent_covid(view, loading.get_earliest_arrival(view)).gaps
        is_infected = loading.is_infected(view)
        # A stay that could not be read may give COVID-19 as its reason.
        if not (is_infected or drop_unavailable_gaps(gaps) or any(gap.is_failure for gap in stay_gaps)):
            return DoesNotApply("no current COVID-19 is recorded", describe_history)
        episode = Episode(view.index_time, view.index_time)
        names = CURRENT_VITAL_FEATURES if is_infected else ()
        vital_signs = self.features.compute(view.chart, episode, names)
        explanation = "It is not known whether this patient is in hospital with COVID-19, or since when."
        return CannotTell(
            view.chart, stay_gaps + gaps, explanation, show_once=True, safety_features=vital_signs
        )

    def _describe_last_stay(self, invocation: Invocation) -> str:
        view = invocation.loader.chart(self.needed).get_view(invocation.at)
        end_times = [covid_stay.stay.end for covid_stay in list_covid_stays(view) if covid_stay.stay.end]
        if not end_times:
            return ""
        return f"The last COVID-19 stay ended on {format_local_date(end_times[-1], view.chart.zone)}."

    def _assess_stay(
        self, chart: Chart, covid_stay: CovidStay, index_time: datetime, stay_gaps: Gaps
    ) -> Evaluation[CovidStay]:
        episode = covid_stay.build_episode(chart.get_view(index_time))
        episode = msgspec.structs.replace(episode, gaps=episode.gaps + stay_gaps)
        has_panel = bool(cytokines.get_panel_values(episode))
        models = [model for model in self.models.values() if has_panel or model.card.role != "panel"]
        evaluation = self.assess(chart, episode, covid_stay, subject="COVID-19", models=models)
        has_risk_score = any(
            assessment.is_scored and self.models[assessment.model].card.role != "panel"
            for assessment in evaluation.assessments
        )
        if not has_risk_score:
            return evaluation
        return replace(evaluation, notes=list(_iter_assumptions(covid_stay)))

    def present(self, evaluation: Evaluation[CovidStay]) -> Presentation:
        return presenter.build_presentation(evaluation)


def _iter_assumptions(covid_stay: CovidStay) -> Iterator[str]:
    if not covid_stay.stay.is_admitted:
        yield "the patient will be admitted, since the models know only inpatients"
    if (day := covid_stay.stay.get_day_number(covid_stay.infection_time)) > presenter.LAST_DAY_OF_ADMISSION:
        yield f"COVID-19, first found on day {day}, was present at admission"
