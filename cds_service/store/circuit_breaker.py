"""A circuit breaker, so that requests do not all wait for an unresponsive database."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock

from cds_service.errors import StoreUnavailableError

# A database that has recovered responds well within this time.
HALF_OPEN_TIMEOUT_SECONDS = 0.5


class CircuitBreaker:
    def __init__(self) -> None:
        self._is_open = False
        self._probe_lock = RLock()

    @contextmanager
    def guard_call(self) -> Iterator[None]:
        """Run the enclosed database call, and record whether it succeeds.

        From a failure until the next success, only one call runs at a time. The others raise
        `StoreUnavailableError` after `HALF_OPEN_TIMEOUT_SECONDS`.
        """
        with ExitStack() as exit_stack:
            if self._is_open:
                if not self._probe_lock.acquire(timeout=HALF_OPEN_TIMEOUT_SECONDS):
                    raise StoreUnavailableError("the circuit breaker is open and another call is probing it")
                exit_stack.callback(self._probe_lock.release)
            try:
                yield
            except StoreUnavailableError:
                self._is_open = True
                raise
            self._is_open = False
