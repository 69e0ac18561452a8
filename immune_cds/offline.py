"""Card evaluation for a file: a saved hook request, or a Bundle with one patient's whole record."""

import gzip
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from cds_service.dispatcher import HookDispatcher, PendingCard
from cds_service.ehr.loader import ChartLoader
from cds_service.errors import InvalidRequestError
from cds_service.evaluation import DoesNotApply
from cds_service.hooks.cards import Card
from cds_service.hooks.request import HookRequest, parse_request_body
from cds_service.json_errors import describe_json_error
from cds_service.services.base import Invocation
from cds_service.settings import build_open_client
from fhir_mapping.chart.drugs import get_drug_classes
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.fhir.nesting import is_too_deep
from fhir_mapping.fhir.resources import (
    CodeableConcept,
    Coding,
    Entry,
    MedicationRequest,
    Patient,
    ServiceRequest,
)
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, DRUG_NAMES
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import RXNORM
from fhir_mapping.terminology.typos import suggest_correction

MAX_DOCUMENT_MB = 256


class _DocumentHeader(msgspec.Struct, rename="camel"):
    """The top-level fields that distinguish a Bundle from a hook request."""

    resource_type: str | None = None
    hook: str | None = None


class JsonDocument(NamedTuple):
    name: str  # used in error messages
    body: bytes


def read_document(path: Path) -> JsonDocument:
    """Return the UTF-8 content of the file at `path`, decompressed if its suffix is `.gz`."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            body = file.read(MAX_DOCUMENT_MB * 2**20 + 1)
        if len(body) > MAX_DOCUMENT_MB * 2**20:
            raise InvalidRequestError(f"{path} holds more than {MAX_DOCUMENT_MB} MB.")
        return JsonDocument(str(path), body.decode("utf-8-sig").encode())
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InvalidRequestError(f"{path} is not a UTF-8 JSON object: {error}") from error


def _decode_header(document: JsonDocument) -> _DocumentHeader:
    if is_too_deep(document.body):
        raise InvalidRequestError(f"{document.name} is nested too deeply.")
    try:
        return msgspec.json.decode(document.body, type=_DocumentHeader)
    except ValueError as error:
        message = describe_json_error(document.name, document.body.decode(errors="replace"), error)
        raise InvalidRequestError(message) from error


def build_cards(
    dispatcher: HookDispatcher,
    source: Path | JsonDocument,
    drugs: Sequence[str],
    index_time: datetime,
    *,
    is_live: bool = False,
) -> list[Card]:
    """Return the cards for `source`, with a draft order added for each of `drugs`."""
    results = evaluate_document(dispatcher, source, drugs, index_time, is_live=is_live)
    return [result.card for _, result in results if isinstance(result, PendingCard)]


def evaluate_document(
    dispatcher: HookDispatcher,
    source: Path | JsonDocument,
    drugs: Sequence[str],
    index_time: datetime,
    *,
    is_live: bool = False,
) -> list[tuple[str, PendingCard | DoesNotApply]]:
    """Return the title and result of each service that handles the hook.

    No service is evaluated unless the user is a clinician.
    """
    document = read_document(source) if isinstance(source, Path) else source
    header = _decode_header(document)
    body = document.body
    use_cases = dispatcher.use_cases.values()
    orders = tuple(Entry(resource=build_draft_order(drug, dispatcher.terminology)) for drug in drugs)
    if header.resource_type == "Bundle":
        invocations = _build_bundle_invocations(body, orders, dispatcher.terminology, index_time, is_live)
    elif header.hook:
        request = parse_request_body(body, HookRequest)
        invocation = dispatcher.build_invocation(request, build_open_client(), index_time, is_live=is_live)
        if not orders and not any(invocation.hook in use_case.hooks for use_case in use_cases):
            raise InvalidRequestError("No service answers this request's hook.")
        if orders:
            invocation = msgspec.structs.replace(
                invocation, hook="order-sign", draft_orders=invocation.draft_orders + orders
            )
        invocations = [invocation] if request.is_user_clinician else []
    else:
        raise InvalidRequestError(f"{document.name} is neither a hook request nor a FHIR Bundle.")
    results = [
        (use_case.title, dispatcher.build_card(use_case, invocation))
        for invocation in invocations
        for use_case in use_cases
        if invocation.hook in use_case.hooks
    ]
    return _drop_repeated_results(results)


def _drop_repeated_results(
    results: Sequence[tuple[str, PendingCard | DoesNotApply]],
) -> list[tuple[str, PendingCard | DoesNotApply]]:
    """Return one result for each set of rules, by title.

    An order-sign card comes first and has every finding of the patient-view card from the same rules.
    """
    titles_with_cards = {title for title, result in results if isinstance(result, PendingCard)}
    results_by_key: dict[int | str, tuple[str, PendingCard | DoesNotApply]] = {}
    for title, result in results:
        if isinstance(result, PendingCard):
            results_by_key.setdefault(id(result.presentation.evaluation.definitions), (title, result))
        elif title not in titles_with_cards:
            results_by_key[title] = (title, result)
    return list(results_by_key.values())


def build_draft_order(drug: str, terminology: Terminology) -> MedicationRequest:
    """Return a draft order for `drug`, which is an anticancer drug's name, brand or RxNorm code."""
    concept = CodeableConcept((Coding(RXNORM, drug),), drug)
    matching_drugs = terminology.find_drugs(concept)
    if not get_drug_classes(matching_drugs) & ANTICANCER_CLASSES:
        correction = None if matching_drugs else suggest_correction(drug, DRUG_NAMES)
        hint = f" Did you mean {correction}?" if correction else ""
        raise InvalidRequestError(f"{drug!r} is not a cancer drug that we know.{hint}")
    return MedicationRequest(status="draft", medication_codeable_concept=concept)


def load_bundle_document(
    document: JsonDocument, terminology: Terminology, index_time: datetime, *, is_live: bool
) -> ChartLoader:
    """Return a chart loader for `document`, which must be a Bundle with one Patient."""
    if _decode_header(document).resource_type != "Bundle":
        raise InvalidRequestError(f"{document.name} is not a FHIR Bundle.")
    return _read_bundle(document.body, terminology, index_time, is_live)[0]


def _read_bundle(
    body: bytes, terminology: Terminology, index_time: datetime, is_live: bool
) -> tuple[ChartLoader, Sequence[Entry]]:
    try:
        bundle_entries = flatten_entries(decode_resource(body))
    except ValueError as error:
        raise InvalidRequestError(f"The Bundle cannot be read: {error}.") from error
    patient_ids = {entry.resource.id for entry in bundle_entries if isinstance(entry.resource, Patient)}
    if len(patient_ids) != 1:
        raise InvalidRequestError(
            f"The Bundle must hold one readable Patient, and it holds {len(patient_ids)}."
        )
    zone = index_time.tzinfo or UTC
    loader = ChartLoader.from_bundle(patient_ids.pop(), bundle_entries, terminology, zone, is_live=is_live)
    return loader, bundle_entries


def _build_bundle_invocations(
    body: bytes, orders: tuple[Entry, ...], terminology: Terminology, index_time: datetime, is_live: bool
) -> list[Invocation]:
    """Return an order-sign and a patient-view invocation. `orders` replace the Bundle's drafts."""
    loader, bundle_entries = _read_bundle(body, terminology, index_time, is_live)
    draft_orders = orders or tuple(
        entry
        for entry in bundle_entries
        if isinstance(entry.resource, MedicationRequest | ServiceRequest) and entry.resource.status == "draft"
    )
    return [
        Invocation(hook="order-sign", at=index_time, loader=loader, draft_orders=draft_orders),
        Invocation(hook="patient-view", at=index_time, loader=loader),
    ]
