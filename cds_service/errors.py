"""Errors that a caller or an operator can correct."""


class InvalidRequestError(Exception):
    """A request that cannot be processed.

    The message states the cause and contains no patient data.
    """

    status = 400
    issue = "invalid"


class NotFoundError(InvalidRequestError):
    """A request for a service or resource that does not exist."""

    status = 404
    issue = "not-found"


class MissingPrefetchError(InvalidRequestError):
    """A request that lacks required prefetch data and names no usable FHIR server."""

    status = 412
    issue = "required"


class UnauthorisedError(Exception):
    """An authentication failure. The reason is logged and is not sent to the caller."""


class StoreUnavailableError(Exception):
    """A temporary database failure.

    The message may come from the database and quote data, so only `reason` is logged.
    """

    def __init__(self, reason: str, message: str = "") -> None:
        super().__init__(message or reason)
        self.reason = reason  # a fixed description, or the name of the driver's error
