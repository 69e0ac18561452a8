"""`immune-cds build-sheet`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cds_service.ehr.queries import QUERIES, list_query_keys
from cds_service.hooks.cards import OVERRIDE_REASONS
from cds_service.settings import Settings, read_settings
from fhir_mapping.chart.gaps import DRUG_PREFETCH_KEYS, ESSENTIAL_PREFETCH_KEYS
from immune_cds.cli import options

if TYPE_CHECKING:
    from cds_service.services.base import UseCase

_EPIC_TRIGGERS_BY_HOOK = {
    "patient-view": "Open Patient Chart (60)",
    "order-select": "Enter Order (18)",
    "order-sign": "Sign Orders (23)",
}
# Without the first two Epic leaves drugs, or tests, out of draftOrders. The third lets a card suggest a test.
_UNSIGNED_ORDER_APIS = (
    "MedicationRequest.Read (Unsigned Order)",
    "ServiceRequest.Read (Unsigned Order)",
    "ServiceRequest.Create (Unsigned Order)",
)


@click.command()
@click.argument("services", nargs=-1, metavar="[SERVICE]...")
@options.config_option
def build_sheet(services: tuple[str, ...], config: Path | None) -> None:
    """Print what an Epic analyst types in, since Epic does not read discovery."""
    from cds_service.dispatcher import HookDispatcher

    settings = read_settings(config) if config else Settings(public_url="https://YOUR-HOST")
    dispatcher = HookDispatcher(settings)
    use_cases = [dispatcher.get_use_case(name) for name in services or dispatcher.use_cases]
    sections = [_format_advisory_section(use_case, settings) for use_case in use_cases]
    sections.append(_format_shared_section(settings))
    click.echo("\n\n".join("\n".join(section) for section in sections))


def _format_advisory_section(use_case: UseCase[Any], settings: Settings) -> Iterator[str]:
    endpoint = settings.build_url(f"/cds-services/{use_case.id}")
    keys = list_query_keys((*use_case.needed, *use_case.helpful))
    # Many R4 servers lack the drug records other than orders.
    optional_keys = [key for key in keys if key in DRUG_PREFETCH_KEYS and key not in ESSENTIAL_PREFETCH_KEYS]
    helpful_keys = [key for key in keys if key not in (*use_case.needed, *optional_keys)]
    resource_types = dict.fromkeys(QUERIES[key].type.__name__ for key in keys if key not in optional_keys)
    apis = [f"{name}.{'Read' if name == 'Patient' else 'Search'}" for name in resource_types]
    if "MedicationRequest" in resource_types:
        apis.append("Medication.Read")
    apis += use_case.extra_fhir_interactions
    if "order-sign" in use_case.hooks:
        apis += _UNSIGNED_ORDER_APIS
    optional_apis = [f"{QUERIES[key].type.__name__}.Search" for key in optional_keys]
    hooks = [hook for hook in use_case.hooks if hook in _EPIC_TRIGGERS_BY_HOOK]
    triggers = [f"{_EPIC_TRIGGERS_BY_HOOK[hook]}, sent as {hook}" for hook in hooks]
    mode = "silent: no card is returned" if use_case.id in settings.silent else "live"
    yield from _format_heading(f"Advisory: {use_case.title} ({use_case.id})")
    yield from _format_field("Endpoint", [endpoint])
    yield from _format_field("JWT aud", [endpoint])
    yield from _format_field("Feedback endpoint", [f"{endpoint}/feedback"])
    yield from _format_field("Triggers", triggers)
    yield from _format_field("Topic code", [use_case.topic.code])
    yield from _format_field("Mode", [mode])
    yield from _format_field("APIs to authorise", apis)
    yield from _format_field("Optional APIs", optional_apis)
    for title, group in (("Needed", use_case.needed), ("Helpful", helpful_keys), ("Optional", optional_keys)):
        yield from _format_field(f"{title} prefetch", [f"{key:16} {QUERIES[key].template}" for key in group])


def _format_shared_section(settings: Settings) -> Iterator[str]:
    yield from _format_heading("For every advisory")
    yield from _format_field("SMART launch URL", [settings.build_url("/smart/launch")])
    reasons = [f"{reason.code:23} {reason.display}" for reason in OVERRIDE_REASONS]
    yield from _format_field("Override reasons", reasons)
    for client in settings.clients:
        jku = client.jwks if "://" in client.jwks else "any; the keys are in a file"
        fhir_servers = client.fhir_servers or ["none: every needed key must be prefetched"]
        yield from _format_field("JWT iss", [client.issuer])
        yield from _format_field("  tenant", client.tenants)
        yield from _format_field("  jku", [jku])
        yield from _format_field("  further aud", client.audiences)
        yield from _format_field("  FHIR base", fhir_servers)
    yield ""
    yield "The endpoint must match the client's registration exactly, or Epic strips the request."
    yield "Authorise every kind of each resource. If Epic withholds one (59204), that part counts as unread."
    yield "That includes the Outside Record kinds of Observation and MedicationRequest."
    yield "Add an optional API and its prefetch only if your Epic offers it for R4."
    yield "Do not filter the medications prefetch by intent=order. Patient-reported drugs have intent=plan."
    yield "If one aud is sent on every call, feedback included, list it under the client's audiences."


def _format_heading(title: str) -> list[str]:
    return [title, "=" * len(title)]


def _format_field(label: str, values: Iterable[str]) -> Iterator[str]:
    """Yield one line for each of `values`, with `label` on the first line only."""
    for index, value in enumerate(values):
        yield f"{'' if index else label:19}{value}"
