"""The codes and models that a site adds to the shipped ones."""

import logging
from pathlib import Path

from cds_service.settings import Settings
from fhir_mapping.terminology.local_codes import LocalCodesError, read_local_codes
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.errors import SetupError
from model_artifacts.catalog import Catalog
from model_artifacts.model import ModelError


def load_terminology(settings: Settings) -> Terminology:
    """Return the terminology with the site's local codes, or raise `SetupError`."""
    table_path = settings.local_codes
    log_warning = logging.getLogger("immune-cds").warning
    try:
        return Terminology(read_local_codes(Path(table_path), log_warning) if table_path else None)
    except LocalCodesError as error:
        raise SetupError(str(error)) from error


def load_catalog(settings: Settings) -> Catalog:
    """Return the catalog with the site's models and rules, or raise `SetupError`."""
    try:
        return Catalog(Path(settings.models) if settings.models else None)
    except ModelError as error:
        raise SetupError(str(error)) from error
