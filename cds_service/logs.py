"""Logging as JSON lines.

The log never contains a patient's id, name or values, a token, or a URL from a request.
"""

import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

import msgspec

from cds_service.errors import StoreUnavailableError

log = logging.getLogger("immune-cds")
# The client and tenant of the current request. They are added to every log line.
current_caller: ContextVar[tuple[str, str] | None] = ContextVar("current_caller", default=None)


class JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if caller := current_caller.get():
            line |= {name: value for name, value in zip(("client", "tenant"), caller, strict=True) if value}
        if record.exc_info and isinstance(record.exc_info[1], StoreUnavailableError):
            line["reason"] = record.exc_info[1].reason
        elif record.exc_info and record.exc_info[0]:
            # An exception's message may quote the chart, so only its type and traceback are logged.
            if record.name != log.name:
                line["event"] = f"error in {record.name}"  # gunicorn and Flask quote the URL
            frames = traceback.extract_tb(record.exc_info[2])
            line |= {
                "error": record.exc_info[0].__name__,
                "at": [f"{frame.filename}:{frame.lineno}" for frame in frames],
            }
        return msgspec.json.encode(line).decode()


def configure_logging() -> None:
    """Send the service's log to standard error as JSON lines."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLinesFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
