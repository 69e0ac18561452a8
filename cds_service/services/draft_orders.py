"""The drug orders that a hook asks about."""

from cds_service.services.base import Invocation
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.fhir.resources import EMPTY_CONCEPT, EMPTY_REFERENCE, MedicationRequest

_WITHDRAWN_STATUSES = ("cancelled", "entered-in-error", "stopped", "revoked")


def load_draft_orders(invocation: Invocation) -> tuple[Chart, list[DrugUse]]:
    """Return a minimal chart and the drug orders that are being signed.

    They are read before the rest of the chart, because most orders are irrelevant to a service.
    """
    loader = invocation.loader
    entries = invocation.draft_orders
    loader.add_entries(entry for entry in entries if not isinstance(entry.resource, MedicationRequest))
    requests = [
        order
        for entry in entries
        if isinstance(order := entry.resource, MedicationRequest)
        and order.status not in _WITHDRAWN_STATUSES
        and not order.do_not_perform
        and not _is_blank_order(order)
    ]
    loader.load_medications(requests)
    chart = loader.chart()
    return chart, [chart.converter.convert_medication_use(request) for request in requests]


def _is_blank_order(order: MedicationRequest) -> bool:
    """Return whether `order` has no drug yet.

    An order with a drug in any form, even an empty one, is not blank and counts as unidentified.
    """
    return (
        order.medication_codeable_concept is EMPTY_CONCEPT
        and order.medication_reference is EMPTY_REFERENCE
        and order.medication is None
        and not (order.contained or order.dosage_instruction)
    )
