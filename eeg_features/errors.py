"""The exception that every failed analysis raises."""


class RecordingError(Exception):
    """A recording that cannot be scored. The message names the cause, and quotes nothing from the file."""
