"""The Python API. `features` and `risks` import pandas when they are called, so `cards` does not need it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import msgspec

from cds_service.dispatcher import HookDispatcher
from cds_service.errors import InvalidRequestError
from cds_service.settings import Settings
from cds_service.site_data import load_catalog, load_terminology
from fhir_mapping.fhir.times import parse_end_time
from immune_cds import offline
from immune_cds.settings import load_offline_settings, resolve_index_time
from immune_cds_core.errors import DataError
from model_artifacts.catalog import find_model

if TYPE_CHECKING:
    import pandas as pd

type PathLike = str | os.PathLike[str]


class SiteSettings(TypedDict, total=False):
    config: PathLike
    models: PathLike
    local_codes: PathLike
    time_zone: str


class InputError(ValueError):
    """Input or settings that cannot be used. The message names the cause."""


def features(
    source: PathLike | Mapping[str, Any],
    service: Literal["ici-risk", "covid-risk"] = "ici-risk",
    *,
    order: str | Sequence[str] = (),
    as_of: datetime | str | None = None,
    **settings: Unpack[SiteSettings],
) -> pd.DataFrame:
    """Return every feature of `service`, from one patient's Bundle or a Bulk FHIR export directory.

    A row is a patient at their first checkpoint inhibitor, or on day 2 of their first COVID-19 stay, and a
    patient with neither has no row. With `order`, it is every patient as if they started those drugs at
    `as_of`. The column `gaps` names the features that could not be read.
    """
    from fhir_mapping.bulk.charts import open_export_charts
    from immune_cds.feature_table import build_feature_table

    with _convert_input_errors():
        site_settings = _load_settings(settings)
        index_time = _parse_index_time(as_of, site_settings)
        terminology = load_terminology(site_settings)
        drugs = _to_drug_list(order)
        for drug in drugs:
            offline.build_draft_order(drug, terminology)  # raises for an unknown drug name
        if isinstance(source, Mapping) or not Path(source).is_dir():
            document = _load_document(source)
            chart = offline.load_bundle_document(document, terminology, index_time, is_live=not as_of).chart()
            return build_feature_table([chart], service, index_time, drugs)
        codes_path = Path(site_settings.local_codes) if site_settings.local_codes else None
        export = open_export_charts(Path(source), codes_path, site_settings.zone, require_complete=False)
        with export as (charts, _):
            return build_feature_table(charts, service, index_time, drugs)


def risks(
    table: pd.DataFrame | PathLike,
    model: PathLike,
    *,
    sheet: str | None = None,
    **settings: Unpack[SiteSettings],
) -> pd.DataFrame:
    """Return the risk and SHAP values for each row of a DataFrame or a CSV, Excel or Parquet file.

    `model` is an id or a model's directory. A row that the service would not score has no risk, and its
    reason in `not_scored`. The result has the DataFrame's index. A file's rows count from 0, and have a
    `line`.
    """
    import pandas as pd

    from immune_cds.risk_table import build_risk_table
    from immune_cds_core.tables.grids import InMemoryTable

    with _convert_input_errors():
        site_settings = _load_settings(settings)
        site_directory = Path(site_settings.models) if site_settings.models else None
        resolved_model = find_model(os.fspath(model), site_directory)
        catalog = load_catalog(site_settings)
        if isinstance(table, pd.DataFrame):
            return build_risk_table(InMemoryTable(table), resolved_model, catalog).set_axis(table.index)
        return build_risk_table(Path(table), resolved_model, catalog, sheet).reset_index(names="line")


def cards(
    source: PathLike | Mapping[str, Any],
    *,
    order: str | Sequence[str] = (),
    as_of: datetime | str | None = None,
    **settings: Unpack[SiteSettings],
) -> list[dict[str, Any]]:
    """Return the CDS Hooks cards for one patient's Bundle or a saved hook request.

    Each card is the JSON object that the service would send.
    """
    with _convert_input_errors():
        site_settings = _load_settings(settings)
        hook_cards = offline.build_cards(
            HookDispatcher(site_settings),
            _load_document(source),
            _to_drug_list(order),
            _parse_index_time(as_of, site_settings),
            is_live=not as_of,
        )
        return msgspec.json.decode(msgspec.json.encode(hook_cards), type=list[dict[str, Any]])


@contextmanager
def _convert_input_errors() -> Iterator[None]:
    """Re-raise the errors that bad input or settings cause as `InputError`."""
    try:
        yield
    except (DataError, InvalidRequestError, OSError) as error:
        raise InputError(str(error)) from error


def _load_settings(keywords: Mapping[str, Any]) -> Settings:
    if unknown_keys := sorted(keywords.keys() - SiteSettings.__annotations__.keys()):
        raise TypeError(f"{unknown_keys[0]} is not one of {', '.join(SiteSettings.__annotations__)}.")
    overrides = {name: value for name, value in keywords.items() if name != "config"}
    return load_offline_settings(Path(keywords["config"]) if keywords.get("config") else None, **overrides)


def _parse_index_time(as_of: datetime | str | None, settings: Settings) -> datetime:
    text = as_of.isoformat() if isinstance(as_of, datetime) else as_of
    if text is not None and (len(text) < 10 or not parse_end_time(text, UTC)):
        raise InputError(f"as_of must be a date or time such as 2026-11-05T09:30:00Z, not {text!r}.")
    return resolve_index_time(text, settings)


def _to_drug_list(order: str | Sequence[str]) -> Sequence[str]:
    return [order] if isinstance(order, str) else order


def _load_document(source: PathLike | Mapping[str, Any]) -> offline.JsonDocument:
    if isinstance(source, Mapping):
        return offline.JsonDocument("The input", msgspec.json.encode(dict(source)))
    return offline.read_document(Path(source))
