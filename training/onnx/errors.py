"""The export error, in its own module so that the CLI can catch it without loading the exporter."""

from immune_cds_core.errors import DataError


class ExportError(DataError):
    """A model that cannot be exported to an equivalent graph."""
