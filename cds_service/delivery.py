"""The decision whether to display a card, and its audit record, which is written first."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any, Literal

from cds_service import app_link
from cds_service.dispatcher import PendingCard
from cds_service.evaluation import Evaluation
from cds_service.fingerprint import Fingerprint, build_fingerprint, load_fingerprint
from cds_service.hooks.request import HookRequest
from cds_service.services.base import Invocation
from cds_service.settings import Owner
from cds_service.store import audit
from cds_service.store.database import Store
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.values import merge_gaps

# A card counts as seen only after this time, because a double click or a retry discards the first response.
MIN_DISPLAY_TIME = timedelta(minutes=1)

type DisplayStatus = Literal["shown", "silent", "repeat"]


def deliver_card(
    store: Store,
    owner: Owner,
    service: str,
    request: HookRequest,
    invocation: Invocation,
    pending_card: PendingCard,
    *,
    is_silent: bool,
    now: datetime,
) -> DisplayStatus:
    """Record `pending_card` in the audit trail, and return whether it is to be displayed."""
    audience_values = (
        invocation.client,
        invocation.server,
        service,
        request.patient_id,
        request.context.user_id,
    )
    audience = dict(zip(audit.AUDIENCE_COLUMNS, audience_values, strict=True))
    fingerprint = build_fingerprint(pending_card)
    show_once = pending_card.presentation.show_once
    with store.begin_queued_write() as connection:
        overridden_cards = audit.get_overridden_cards(connection, audience, owner)
        shown_cards = audit.get_recent_shown_cards(connection, audience, owner) if show_once else ()
        is_repeat = _is_repeat(fingerprint, overridden_cards, shown_cards, now, invocation.at)
        display: DisplayStatus
        if is_silent:
            display = "silent"
        elif is_repeat:
            display = "repeat"
        else:
            display = "shown"
        quality = _build_quality_record(pending_card.presentation.evaluation)
        row = {
            "uuid": pending_card.card.uuid,
            "tenant": owner.tenant,
            "recorded": now,
            "as_of": invocation.at,
            "hook": request.hook,
            "hook_instance": request.hook_instance,
            "display": display,
            "card": pending_card.card,
            "gist": fingerprint,
            "quality": quality | {"shadow": pending_card.shadow_assessments},
        }
        audit.add_card(connection, audience | row)
        if display == "shown":
            hook_context = app_link.SavedHookContext(invocation.server, request.hook, request.context)
            app_context = app_link.AppContext(service, pending_card.card.uuid)
            app_link.save_hook_context(connection, owner, request.patient_id, app_context, hook_context, now)
    return display


def _is_repeat(
    fingerprint: Fingerprint,
    overridden_cards: Sequence[Any],
    shown_cards: Sequence[Any],
    now: datetime,
    index_time: datetime,
) -> bool:
    """Return whether the user overrode this card, or saw it and was shown no other since."""

    def is_same_card(card: Any) -> bool:
        return fingerprint.matches(load_fingerprint(card.gist, card.card))

    # In a replay, either the system clock or the index time may advance.
    was_seen = any(
        max(now - card.recorded, index_time - card.as_of) >= MIN_DISPLAY_TIME
        for card in takewhile(is_same_card, shown_cards)
    )
    return was_seen or any(map(is_same_card, overridden_cards))


def _build_quality_record(evaluation: Evaluation[Any], max_count: int = 50) -> dict[str, Any]:
    """Return the audit record's gaps, rejected values and unmapped codes.

    The last two lists have at most `max_count` items each.
    """
    chart = evaluation.chart
    rejections: list[tuple[str, str, str | None, str | None]] = [
        (gap.source, gap.detail, gap.concept if gap.concept in OBSERVATIONS else None, gap.unit)
        for gap in merge_gaps([evaluation.rejected_values, evaluation.gaps, chart.gaps])
        if gap.source
    ]
    rejections += [
        (resource.key, "another patient's", None, None)
        for resource in chart.filtered_resources.other_patient[:max_count]
    ]
    return {
        "gaps": {gap.prefetch_key: gap.detail for gap in evaluation.gaps if gap.source is None},
        "set_aside": [
            {"source": source[:300], "reason": reason, "concept": concept, "unit": unit}
            for source, reason, concept, unit in rejections[:max_count]
        ],
        "unmapped": [
            {"system": system, "code": code, "count": count}
            for (system, code), count in chart.count_unmapped_codes().most_common(max_count)
        ],
    }
