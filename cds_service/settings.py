"""The schema, validation and loading of the configuration file."""

import os
import re
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import msgspec
import tzlocal

from cds_service.urls import check_base_url, check_url, normalize_base_url
from fhir_mapping.chart.gaps import ESSENTIAL_PREFETCH_KEYS
from immune_cds_core.errors import SetupError
from immune_cds_core.values import PrefetchKey

DEFAULT_PORT = 8000

_SQLITE_PREFIX = "sqlite:///"
_DATABASE_FILE = "immune-cds.db"
DEFAULT_DATABASE = _SQLITE_PREFIX + _DATABASE_FILE

type Tenant = Annotated[str, msgspec.Meta(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*\Z")]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class SmartSettings(_Section, frozen=True, kw_only=True):
    """The SMART app's registration with one EHR.

    The app may be launched from any of that client's `fhir_servers`.
    """

    enabled: bool = True
    client_id: Annotated[str, msgspec.Meta(min_length=1)] = "immune-cds"
    client_secret_file: str | None = None
    authorization_servers: tuple[str, ...] = ()  # required if they are not on the FHIR server's host
    frame_ancestors: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()  # replaces the default read scopes
    save: bool = False  # a saved estimate of mortality can reach the patient's portal

    def __post_init__(self) -> None:
        for url in self.authorization_servers:
            check_base_url("authorization_servers", url)
        for origin in self.frame_ancestors:
            if not re.fullmatch(r"https?://(\*\.)?[\w.:-]+/?", origin, re.ASCII):
                raise ValueError(
                    f"frame_ancestors must be origins such as https://example.org, not {origin!r}"
                )


class BackendSettings(_Section, frozen=True, kw_only=True):
    """The service's registration with the EHR for SMART Backend Services."""

    token_url: str
    client_id: str
    private_key: str  # a PEM file
    key_id: str
    scope: str = " ".join(
        f"system/{resource_type}.read"
        for resource_type in ("DiagnosticReport", "Observation", "Binary", "Media", "DocumentReference")
    )

    def __post_init__(self) -> None:
        check_url("token_url", self.token_url)


class EegFeed(_Section, frozen=True, kw_only=True):
    """One server's Subscription to EEG reports."""

    token: Annotated[str, msgspec.Meta(min_length=32, pattern=r"^[!-~]+\Z")]
    fhir_server: str | None = None  # required if the client has several servers
    tenant: Tenant | None = None  # required if the client has several tenants
    recordings: str | None = None  # a directory
    backend: BackendSettings | None = None


class Client(_Section, frozen=True, kw_only=True):
    """An EHR that may call the service.

    Data stored for one issuer and tenant is never shown to another.
    """

    issuer: Annotated[str, msgspec.Meta(min_length=1)]
    jwks: str  # a file or a URL
    fhir_servers: tuple[str, ...] = ()
    audiences: tuple[str, ...] = ()  # accepted in addition to the requested URL
    tenants: tuple[Tenant, ...] = ()  # the accepted tenants, if one issuer signs for several hospitals
    unavailable: tuple[PrefetchKey, ...] = ()  # prefetch keys that this EHR can never supply
    smart: SmartSettings = SmartSettings()
    eeg: tuple[EegFeed, ...] = ()

    def __post_init__(self) -> None:
        if essential_keys := [key for key in self.unavailable if key in ESSENTIAL_PREFETCH_KEYS]:
            raise ValueError(f"unavailable cannot list {essential_keys[0]}, without which nothing is checked")
        for url in self.fhir_servers:
            check_base_url("fhir_servers", url)
        if any((feed.tenant or self.tenant) not in (self.tenants or ("",)) for feed in self.eeg):
            raise ValueError("each eeg section needs a tenant, from the client's tenants")
        server_names = {normalize_base_url(url) for url in self.fhir_servers} or {""}
        feeds = {
            (feed.tenant or self.tenant, normalize_base_url(self.get_feed_server(feed))) for feed in self.eeg
        }
        if len(feeds) < len(self.eeg) or any(server not in server_names for _, server in feeds):
            raise ValueError("each eeg section needs its own fhir_server, from the client's fhir_servers")
        if "://" in self.jwks:
            check_url("jwks", self.jwks)

    @property
    def tenant(self) -> str:
        """The client's only tenant, or an empty string if it has none or several."""
        return self.tenants[0] if len(self.tenants) == 1 else ""

    def split_by_tenant(self) -> list[Client]:
        """Return a copy of the client for each tenant, with only that tenant's feeds."""
        clients = []
        for tenant in dict.fromkeys(self.tenants):
            feeds = tuple(feed for feed in self.eeg if feed.tenant in (None, tenant))
            clients.append(msgspec.structs.replace(self, tenants=(tenant,), eeg=feeds))
        return clients or [self]

    def get_feed_server(self, feed: EegFeed) -> str:
        """Return the FHIR server of `feed`, which defaults to the client's only server."""
        return feed.fhir_server or (self.fhir_servers[0] if len(self.fhir_servers) == 1 else "")


class Owner(NamedTuple):
    """The issuer and tenant whose cards a request may access."""

    issuer: str
    tenant: str
    # "" for an issuer's only tenant, which also owns cards with no tenant; otherwise `tenant`.
    legacy_tenant: str


class Settings(_Section, frozen=True, kw_only=True):
    """The top level of the configuration file."""

    public_url: str
    clients: tuple[Client, ...] = ()
    origins: tuple[str, ...] = ()
    database: str = DEFAULT_DATABASE
    models: str | None = None
    local_codes: str | None = None
    pattern_classifier: str | None = None  # a site's ONNX classifier of EEG patterns
    silent: tuple[str, ...] = ()  # services that score and record but display no cards
    # Each "ISSUER" or "ISSUER TENANT" whose stored seizures need not be displayed.
    retired: tuple[str, ...] = ()
    fetch_seconds: Annotated[float, msgspec.Meta(gt=0, le=60)] = 2.0
    fetch_connections: Annotated[int, msgspec.Meta(ge=1, le=64)] = 32
    time_zone: str | None = None  # the hospital's, such as America/Chicago; by default the host's

    def __post_init__(self) -> None:
        if self.time_zone is not None:
            try:
                ZoneInfo(self.time_zone)
            except KeyError, ValueError, OSError:
                raise ValueError(
                    f"time_zone must be a name such as America/Chicago, not {self.time_zone[:80]!r}"
                ) from None
        check_base_url("public_url", self.public_url)
        for origin in self.origins:
            if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", origin, re.IGNORECASE):
                raise ValueError(
                    f"the origin {origin!r} must be a scheme and a host: https://ehr.example.org"
                )
        callers = [(client.issuer, client.tenant) for client in self.callers]
        if len(set(callers)) < len(callers):
            raise ValueError("two clients have the same issuer, and no tenants that tell them apart")
        tokens = [feed.token for client in self.clients for feed in client.eeg]
        if len(set(tokens)) < len(tokens):
            raise ValueError("two eeg sections have the same token")

    @property
    def callers(self) -> list[Client]:
        """One client for each issuer and tenant."""
        return [caller for client in self.clients for caller in client.split_by_tenant()]

    def get_owner(self, caller: Client) -> Owner:
        issuer_clients = [client for client in self.clients if client.issuer == caller.issuer]
        tenant_count = sum(len(client.tenants) or 1 for client in issuer_clients)
        return Owner(caller.issuer, caller.tenant, "" if tenant_count == 1 else caller.tenant)

    @property
    def zone(self) -> tzinfo:
        """The configured time zone, or else the host's."""
        return ZoneInfo(self.time_zone) if self.time_zone else get_host_zone()

    def to_local_time(self, time: datetime) -> datetime:
        """Return `time` in the hospital's time zone, which also applies to dates that have no zone.

        If `time_zone` is not set, an offset that is neither UTC nor the host's is assumed to be the
        hospital's.
        """
        local_time = time.astimezone(self.zone)
        if self.time_zone or time.utcoffset() in (timedelta(0), local_time.utcoffset()):
            return local_time
        return time

    def build_url(self, path: str) -> str:
        """Return the absolute URL of `path` under `public_url`."""
        return self.public_url.rstrip("/") + path

    def build_path(self, path: str) -> str:
        """Return the host-relative URL of `path`, valid for any host name and behind a proxy prefix."""
        return urlsplit(self.build_url(path)).path


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that only the command line can set."""

    open_client: Client | None = None  # the client of every request when authentication is disabled
    as_of: datetime | None = None  # the index time to replay; None for live requests


def read_settings(path: Path, database: str | None = None) -> Settings:
    """Read and validate the configuration file at `path`.

    Relative paths in the file are resolved against its directory. `database` overrides the file's setting.
    """
    try:
        settings = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=Settings)
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from error
    if not settings.clients:
        raise SetupError(f"{path}: add a [[clients]] section for each EHR that may call.")

    def resolve_path(name: str) -> str:
        if "://" in name:
            return name
        try:
            with suppress(FileNotFoundError):  # the code that reads the file reports a more specific error
                (path.parent / name).stat()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise SetupError(f"{path}: cannot use {name[:200]!r}: {reason}.") from error
        return str(path.parent / name)

    def resolve_feed_paths(feed: EegFeed) -> EegFeed:
        recordings = feed.recordings and resolve_path(feed.recordings)
        backend = feed.backend
        if backend:
            backend = msgspec.structs.replace(backend, private_key=resolve_path(backend.private_key))
        return msgspec.structs.replace(feed, recordings=recordings, backend=backend)

    def resolve_client_paths(client: Client) -> Client:
        secret_path = client.smart.client_secret_file and resolve_path(client.smart.client_secret_file)
        if secret_path and not Path(secret_path).is_file():
            raise SetupError(f"{path}: there is no client_secret_file at {secret_path}.")
        smart = msgspec.structs.replace(client.smart, client_secret_file=secret_path)
        return msgspec.structs.replace(
            client,
            jwks=resolve_path(client.jwks),
            smart=smart,
            eeg=tuple(map(resolve_feed_paths, client.eeg)),
        )

    if not database and settings.database is DEFAULT_DATABASE:
        database = _SQLITE_PREFIX + str(_get_default_database_path(path))
    elif not database and re.match(rf"{_SQLITE_PREFIX}(?!(:memory:)?\Z)", settings.database):
        database = _SQLITE_PREFIX + resolve_path(settings.database.removeprefix(_SQLITE_PREFIX))
    return msgspec.structs.replace(
        settings,
        database=database or settings.database,
        clients=tuple(map(resolve_client_paths, settings.clients)),
        models=settings.models and resolve_path(settings.models),
        local_codes=settings.local_codes and resolve_path(settings.local_codes),
        pattern_classifier=settings.pattern_classifier and resolve_path(settings.pattern_classifier),
    )


def _get_default_database_path(config_path: Path) -> Path:
    """Return the path of the default SQLite database.

    It does not depend on the working directory. Otherwise, a start from another directory would lose all
    overrides and EEG results.
    """
    database_path = Path(os.environ.get("IMMUNE_CDS_STATE") or config_path.parent, _DATABASE_FILE).absolute()
    legacy_path = Path(_DATABASE_FILE)  # the default up to 0.3.0
    if (
        legacy_path.exists()
        and legacy_path.resolve() != database_path.resolve()
        and not get_marker_path(database_path).exists()
    ):
        raise SetupError(
            f"{config_path}: the default database is {database_path}, "
            "but there is one in the working directory. "
            f'To keep it, set database = "{_SQLITE_PREFIX}{legacy_path.absolute()}". '
            "Otherwise, start from another directory."
        )
    return database_path


def get_marker_path(database_path: Path) -> Path:
    """Return the path of the hidden file that shows that the service has used `database_path`."""
    return database_path.with_name(f".{database_path.name}.reserve")


def get_host_zone() -> tzinfo:
    try:
        return tzlocal.get_localzone()
    except KeyError as error:
        raise SetupError("The host's time zone has no name. Set time_zone, or give --time-zone.") from error


def build_open_client(fhir_servers: tuple[str, ...] = ()) -> Client:
    """Return the client that represents every caller when authentication is disabled."""
    return Client(issuer="open", jwks="", fhir_servers=fhir_servers)
