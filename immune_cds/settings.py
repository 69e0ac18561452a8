"""Settings and the index time for the commands and functions that run no server."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from cds_service.settings import DEFAULT_PORT, Settings, read_settings
from fhir_mapping.fhir.times import parse_end_time
from immune_cds_core.errors import SetupError


def resolve_index_time(as_of: str | None, settings: Settings) -> datetime:
    """Return the last instant of `as_of`, or the current time, in the hospital's time zone."""
    requested_time = parse_end_time(as_of, settings.zone) if as_of else None
    return settings.to_local_time(requested_time or datetime.now(UTC))


def load_offline_settings(config: Path | None, **overrides: Path | str | None) -> Settings:
    """Return the settings for a command that runs no server.

    Non-empty `overrides` replace the values in the file `config`.
    """
    override_values: dict[str, Any] = {name: str(value) for name, value in overrides.items() if value}
    default_settings = Settings(public_url=f"http://127.0.0.1:{DEFAULT_PORT}")
    settings = read_settings(config, override_values.get("database")) if config else default_settings
    try:
        return Settings(**msgspec.structs.asdict(settings) | override_values)
    except ValueError as error:
        raise SetupError(str(error)) from error
