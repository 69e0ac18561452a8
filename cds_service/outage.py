"""The card for a check that could not be run or recorded.

A card is needed because an EHR displays nothing for an HTTP error status.
"""

from typing import Any, Literal
from uuid import uuid4

from cds_service.hooks import cards
from cds_service.services.base import UseCase

type OutageCause = Literal["database", "error"]

_CAUSE_DESCRIPTIONS: dict[OutageCause, str] = {
    "database": "its database is unavailable",
    "error": "of a fault in the service",
}


def build_outage_card(use_case: UseCase[Any], cause: OutageCause) -> cards.Card:
    """Return the outage card for `use_case`.

    The card is the same for every patient, so it needs no audit record.
    """
    return cards.Card(
        uuid=str(uuid4()),
        summary=f"{use_case.title} not checked: the service is out of order",
        detail=(
            f"This check did not run, because {_CAUSE_DESCRIPTIONS[cause]}. "
            "This says nothing about the patient's risk.\n\n"
            "Review the chart yourself. If this card keeps appearing, tell your IT service."
        ),
        indicator="info",
        source=cards.Source(label="immune-cds", url=use_case.build_url("/models"), topic=use_case.topic),
        override_reasons=cards.OVERRIDE_REASONS,
        extension={cards.OUTAGE_EXTENSION: {"cause": cause}},
    )
