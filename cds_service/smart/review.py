"""Evaluation of the use cases for an app session, in the same way as for their hooks."""

from datetime import datetime
from typing import Any

import msgspec

from cds_service import app_link
from cds_service.dispatcher import HookDispatcher
from cds_service.errors import InvalidRequestError
from cds_service.evaluation import DoesNotApply
from cds_service.hooks.request import HookContext, HookRequest
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Invocation, UseCase
from cds_service.settings import Client
from cds_service.smart import scopes
from cds_service.smart.oauth import EHR_TIMEOUT_SECONDS, EhrResponseError
from cds_service.smart.sessions import Session
from cds_service.store.database import Store
from fhir_mapping.chart.chart import Chart

_HOOK_NOT_SUPPORTED = DoesNotApply("it is not worked out when a chart is opened")


class UseCaseReview(msgspec.Struct, frozen=True):
    """One use case's evaluation of the chart, and the regimens that a what-if may use."""

    use_case: UseCase[Any]
    invocation: Invocation
    charted: Presentation | None  # None if a what-if regimen is needed first
    regimens: tuple[str, ...] = ()
    inapplicability: DoesNotApply | None = None  # set if there is neither a result nor a what-if


class ChartReview:
    def __init__(
        self,
        dispatcher: HookDispatcher,
        store: Store,
        client: Client,
        session: Session,
        index_time: datetime,
        now: datetime,
        *,
        is_live: bool,
    ) -> None:
        self.dispatcher = dispatcher
        self.store = store
        self.client = client
        self.session = session
        self.index_time = index_time
        self._is_live = is_live
        self.hook_context = None
        if session.context:
            with store.begin_transaction() as connection:
                owner = dispatcher.settings.get_owner(client)
                self.hook_context = app_link.load_hook_context(
                    connection, owner, session.server, session.patient, session.context, now
                )

    def load_patient_chart(self) -> Chart:
        """Return a chart with only the Patient resource, or raise EhrResponseError.

        No result is displayed without the patient's name.
        """
        chart = self._create_invocation(None).loader.chart(["patient"])
        if gaps := chart.get_view(self.index_time).get_gaps("patient"):
            raise EhrResponseError(f"The patient's details could not be read: {gaps[0].detail}.")
        return chart

    def evaluate_use_cases(self) -> list[UseCaseReview]:
        """Evaluate the launching card's use case, or every use case if no card launched the app.

        Silent use cases are always excluded.
        """
        silent_ids = self.dispatcher.settings.silent
        app_context = self.session.context
        visible_use_cases = {
            name: use_case for name, use_case in self.dispatcher.use_cases.items() if name not in silent_ids
        }
        if self.hook_context and app_context and app_context.service in visible_use_cases:
            reviews = [self._evaluate_use_case(visible_use_cases[app_context.service], self.hook_context)]
        else:
            reviews = [self._evaluate_use_case(use_case, None) for use_case in visible_use_cases.values()]
        return sorted(reviews, key=lambda review: review.charted is None)

    def _evaluate_use_case(
        self, use_case: UseCase[Any], hook_context: app_link.SavedHookContext | None
    ) -> UseCaseReview:
        invocation = self._create_invocation(hook_context)
        supports_hook = invocation.hook in use_case.hooks
        presentation = use_case.build_presentation(invocation) if supports_hook else _HOOK_NOT_SUPPORTED
        if isinstance(presentation, Presentation):
            offered_regimens = use_case.regimens if presentation.results else ()
            return UseCaseReview(use_case, invocation, presentation, offered_regimens)
        regimens = use_case.get_what_if_regimens(invocation) or presentation
        if isinstance(regimens, DoesNotApply):
            return UseCaseReview(use_case, invocation, None, inapplicability=regimens)
        return UseCaseReview(use_case, invocation, None, regimens)

    def _create_invocation(self, hook_context: app_link.SavedHookContext | None) -> Invocation:
        """Return a new invocation. Each use case needs its own, because time windows differ."""
        session = self.session
        if hook_context:
            hook = hook_context.hook
            context = hook_context.context
        else:
            hook = "patient-view"
            context = HookContext(patient_id=session.patient, user_id=session.user)
        request = HookRequest(hook=hook, hook_instance="app", context=context, fhir_server=session.server)
        fhir_client = scopes.ScopedFhirClient(session, self.client.fhir_servers, EHR_TIMEOUT_SECONDS)
        return self.dispatcher.build_invocation(
            request,
            self.client,
            self.index_time,
            is_live=self._is_live,
            store=self.store,
            fhir_client=fhir_client,
        )


def select_review(reviews: list[UseCaseReview], service_id: str | None) -> UseCaseReview | None:
    """Return the review for `service_id`, or the first one if `service_id` is empty."""
    if not service_id:
        return next(iter(reviews), None)
    for review in reviews:
        if review.use_case.id == service_id:
            return review
    raise InvalidRequestError("That assessment does not apply to this patient now.")
