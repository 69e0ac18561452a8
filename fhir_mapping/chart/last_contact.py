"""The date of the latest record in a chart, which ends the patient's follow-up."""

from datetime import datetime, timedelta

from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.observations import get_observation_date
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.times import parse_start_time


def find_last_contact_date(chart: Chart, index_time: datetime) -> str | None:
    """Return the date, as written, of the latest record that is not after `index_time`.

    Encounters, results, diagnoses, orders, doses and procedures all count.
    """
    by_type = chart.filtered_resources.by_type
    dates = {get_observation_date(observation) for observation in by_type[resources.Observation]}
    dates.update(encounter.period.start for encounter in by_type[resources.Encounter])
    dates.update(
        condition.recorded_date or condition.onset_date_time for condition in by_type[resources.Condition]
    )
    dates.update(order.authored_on for order in by_type[resources.MedicationRequest])
    dates.update(statement.date_asserted for statement in by_type[resources.MedicationStatement])
    doses = by_type[resources.MedicationAdministration]
    procedures = by_type[resources.Procedure]
    dates.update(dose.effective_date_time or dose.effective_period.start for dose in doses)
    dates.update(
        procedure.performed_date_time or procedure.performed_period.start for procedure in procedures
    )
    cutoff_date = format_offset_date(index_time, 2)
    past_dates = (
        date for date in sorted(dates, reverse=True) if date < cutoff_date and has_passed(date, index_time)
    )
    return next(past_dates, "")[:10] or None


def has_passed(date: str, index_time: datetime) -> bool:
    """Return whether the FHIR `date` begins at or before `index_time`."""
    time = parse_start_time(date, index_time.tzinfo) if index_time.tzinfo else None
    return time is not None and time <= index_time


def format_offset_date(index_time: datetime, offset_days: float) -> str:
    """Return the ISO date that is `offset_days` after `index_time`, for comparing dates as strings.

    A margin of two days covers any difference between time zones.
    """
    return (index_time + timedelta(offset_days)).date().isoformat()
