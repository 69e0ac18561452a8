"""The view model of one request for the app's page, including what-ifs and saving."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from cds_service.errors import InvalidRequestError
from cds_service.presentation import data_quality
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Timeline
from cds_service.smart import panels, rules, trends, whatif, writeback
from cds_service.smart.oauth import ForbiddenError
from cds_service.smart.review import ChartReview, select_review
from cds_service.store import app_events
from fhir_mapping.features.formatting import format_value
from immune_cds_core.formatting import format_date
from immune_cds_core.text import lowercase_initial, to_plain_text
from immune_cds_core.values import Known


class AppPage:
    def __init__(self, review: ChartReview, form: Mapping[str, str], now: datetime) -> None:
        self.review = review
        self.now = now
        chart = review.load_patient_chart()
        self.person = chart.person
        self.birth_date_text = format_date(chart.patient.birth_date)
        reviews = review.evaluate_use_cases()
        self.reviews = [item for item in reviews if not item.inapplicability]
        self.inapplicable_reviews = [item for item in reviews if item.inapplicability]
        self.selected = select_review(self.reviews, form.get("service"))
        self.regimen = form.get("regimen", "")
        self.entered_values = {
            key.removeprefix("if."): value.strip()
            for key, value in form.items()
            if key.startswith("if.") and value.strip()
        }
        self.fields: list[whatif.WhatIfField] = []
        self.what_if_changes: list[str] = []
        self.field_errors: dict[str, str] = {}  # by field name
        self.presentation = self._evaluate_what_if()

    def _evaluate_what_if(self) -> Presentation | None:
        """Return the presentation with the form's regimen and entered values applied.

        This also fills `fields`, `what_if_changes` and `field_errors`.
        """
        if self.selected is None:
            return None
        use_case = self.selected.use_case
        charted = self.selected.charted
        evaluation = charted.evaluation if charted else None
        if self.regimen:
            if self.regimen not in self.selected.regimens:
                raise InvalidRequestError("That regimen is not one of those offered.")
            invocation = self.selected.invocation
            if hypothetical := whatif.evaluate_with_regimen(use_case, invocation, evaluation, self.regimen):
                evaluation = hypothetical
                # The subject names every inhibitor that is still being given, but no dose.
                dose = re.search(r"\w+ [\d.]+ mg/kg", self.regimen)
                subject = hypothetical.subject or self.regimen
                dose_text = f", with {dose[0]}" if dose else ""
                self.what_if_changes.append(f"starting {subject}{dose_text}")
            else:
                self.field_errors["regimen"] = (
                    f"The models are for a first dose, and {self.regimen} would continue treatment."
                )
        if evaluation is None:
            return None
        self.fields = whatif.build_fields(use_case, evaluation)
        fields = {field.name: field for field in self.fields}
        changes: dict[str, Known] = {}
        for name in fields:
            if name not in self.entered_values:
                continue
            try:
                changes |= self._parse_entered_value(fields, name, whatif.find_linked_input(evaluation, name))
            except ValueError as error:
                self.field_errors[name] = f"{error} {fields[name].label}: left as charted."
        for name, value in changes.items():
            field = fields[name]
            amount = format_value(evaluation.definitions[name], value)
            self.what_if_changes.append(
                f"{lowercase_initial(field.label)} {amount} (charted: {field.charted_text})"
            )
        if changes:
            evaluation = whatif.evaluate_with_values(evaluation, changes)
        return use_case.present(evaluation) if self.what_if_changes else charted

    def _parse_entered_value(
        self, fields: Mapping[str, whatif.WhatIfField], name: str, linked_input: tuple[str, float] | None
    ) -> dict[str, Known]:
        """Return the entered value of `name`, and its linked input unless that was entered too."""
        changes = {name: fields[name].parse_value(self.entered_values[name])}
        if linked_input:
            linked_name, ratio = linked_input
            if linked_name in fields and linked_name not in self.entered_values:
                changes[linked_name] = fields[linked_name].validate_number(ratio * float(changes[name].value))
        return changes

    def get_savable_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each result that may be saved, by model id."""
        review = self.review
        selected = self.selected
        if not (selected and selected.charted and writeback.can_save(review.client, review.session)):
            return {}
        if self.regimen or self.entered_values:
            return {}
        return {
            assessment.model: writeback.compute_fingerprint(review.session, selected, assessment)
            for assessment in selected.charted.evaluation.assessments
            if assessment.is_scored
        }

    def save_result(self, fingerprint: str) -> writeback.SaveResult:
        """Save the result that the user saw, if the chart still produces the same `fingerprint`."""
        review = self.review
        selected = self.selected
        if not writeback.can_save(review.client, review.session):
            raise ForbiddenError("Saving is not turned on here, or the EHR did not grant it.")
        if self.regimen or self.entered_values or not (selected and selected.charted):
            raise InvalidRequestError("A hypothetical result cannot be saved.")
        current_fingerprints = self.get_savable_fingerprints()
        for result in selected.charted.results:
            if current_fingerprints.get(result.card.id) == fingerprint:
                resource = writeback.build_risk_assessment(review.session, selected, result)
                event = self._build_audit_event([result.assessment])
                return writeback.save_risk_assessment(
                    review.store, review.session, fingerprint, resource, event
                )
        return writeback.SaveResult(
            "Not saved: the chart has changed. Read the new result before you save it."
        )

    def record_view(self) -> None:
        """Add this page view to the audit trail."""
        assessments = self.presentation.evaluation.assessments if self.presentation else []
        action: app_events.Action = "supposed" if self.what_if_changes else "viewed"
        app_events.add_event(self.review.store, action, self._build_audit_event(assessments))

    def build_template_context(self) -> dict[str, Any]:
        """Return the template variables that are not attributes of the page."""
        if not (self.selected and self.presentation):
            return {}
        charted_presentation = self.selected.charted or self.presentation
        fingerprints = self.get_savable_fingerprints()
        evaluation = self.presentation.evaluation
        charted = charted_presentation.evaluation
        timeline = self.selected.use_case.course(charted) if charted.features else Timeline()
        return {
            "evaluation": evaluation,
            "panels": panels.build_panels(self.presentation, self.selected.charted),
            "tables": self.presentation.tables,
            "rules": rules.group_rule_views(evaluation),
            "flags": rules.build_flag_views(evaluation, charted),
            "partial_chart_warning": data_quality.format_partial_chart_warning(charted),
            "unread": data_quality.list_gap_descriptions(charted),
            "unread_heading": data_quality.format_gap_heading(charted),
            "unchecked": to_plain_text(data_quality.format_unchecked_rules(charted)),
            "unavailable": data_quality.list_unavailable_labels(charted),
            "rejected_rows": panels.build_rejected_rows(charted),
            "timeline_figures": timeline.figures or trends.build_laboratory_charts(charted),
            "mean_rows": trends.build_interval_means(charted),
            "details": {term: to_plain_text(fact) for term, fact in charted_presentation.details.items()},
            "timeline_table": timeline.table,
            "savable_fingerprints": fingerprints,
            "save_states": {
                model_id: app_events.get_action(self.review.store, fingerprint)
                for model_id, fingerprint in fingerprints.items()
            },
        }

    def _build_audit_event(self, assessments: object) -> dict[str, Any]:
        review = self.review
        session = self.review.session
        return {
            "recorded": self.now,
            "client": review.client.issuer,
            "tenant": review.client.tenant,
            "server": session.server,
            "service": self.selected.use_case.id if self.selected else "",
            "patient": session.patient,
            "user_id": session.user,
            "detail": {
                "card": session.context.card if session.context and review.hook_context else None,
                "supposed": self.what_if_changes,
                "assessments": assessments,
            },
        }
