"""Progress messages and progress bars on standard error."""

from collections.abc import Iterable

import rich.progress
from rich.console import Console


def print_progress(message: str) -> None:
    Console(stderr=True).out(message, highlight=False)


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items` while showing a progress bar."""
    return rich.progress.track(items, description, total, console=Console(stderr=True))
