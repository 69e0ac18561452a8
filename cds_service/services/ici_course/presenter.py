"""The presentation of the safety rules during treatment with a checkpoint inhibitor."""

from cds_service.evaluation import Evaluation
from cds_service.presentation import flags
from cds_service.presentation.view_models import Presentation
from fhir_mapping.episodes.ici_course import IciCourse
from immune_cds_core.formatting import format_date

LIMITATIONS_NOTE = "The cause may not be immune. Notes and imaging are not read."


def build_presentation(evaluation: Evaluation[IciCourse]) -> Presentation:
    course = evaluation.case
    zone = evaluation.chart.zone
    dose_dates = [format_date(time.astimezone(zone).date().isoformat()) for time in course.dose_times]
    treatment = " + ".join([*course.administered_drugs, *course.regimen.partner_drugs]).replace("_", " ")
    if dose_dates:
        treatment += f", since {dose_dates[0]}"
    if len(dose_dates) > 1:
        treatment += f"; last dose on record {dose_dates[-1]}"
    status = "On"
    if course.is_follow_up:
        status = "After"
    elif not course.is_certain:
        status = "Possibly on"
        treatment = f"{evaluation.subject} is ordered, and the chart shows no recent dose"
    if flag_summaries := flags.list_summaries(evaluation):
        summaries = [f"{status} {evaluation.subject}. {flag_summaries[0]}", *flag_summaries]
    else:
        summaries = ["Checkpoint inhibitor safety rules were not fully checked"]
    return Presentation(
        evaluation=evaluation,
        summaries=summaries,
        results=[],
        blocks=[flags.build_flag_section(evaluation), f"Treatment: {treatment}."],
        footnotes=[LIMITATIONS_NOTE] if evaluation.flags else [],
        details={"Treatment": treatment, "Limits": LIMITATIONS_NOTE},
        suggestions=flags.build_suggestions(evaluation),
        fingerprint_facts=[evaluation.subject],
        show_once=not (evaluation.has_warning or course.is_ordering),
        suppress_card=evaluation.is_clear,
    )
