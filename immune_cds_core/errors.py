"""Errors that a user can correct. Commands print their message without a traceback."""


class DataError(Exception):
    """A file, model or setting that cannot be used. The message names the cause, and no patient data."""


class SetupError(DataError):
    """A configuration error that prevents start-up."""
