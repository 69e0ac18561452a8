"""The `immune-cds` command. Subcommand modules are imported on demand."""

import importlib
import io
import sys
from typing import Any

import click

from cds_service.errors import InvalidRequestError
from immune_cds_core.errors import DataError

# Each command is the function of that name in the module of that name.
COMMAND_NAMES = [
    "demo",
    "samples",
    "serve",
    "score",
    "prescreen",
    "terms",
    "eeg",
    "report",
    "audit",
    "backup",
    "build-sheet",
    "train",
    "models",
    "simulate",
]


class _LazyCommandGroup(click.Group):
    """A group that imports subcommands on demand, and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMAND_NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        name = cmd_name.replace("-", "_")
        module = importlib.import_module(f"immune_cds.cli.{'train.group' if name == 'train' else name}")
        command: click.Command = getattr(module, name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DataError, InvalidRequestError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyCommandGroup)
@click.version_option(package_name="immune-cds")
def main() -> None:
    """Explained risk cards for checkpoint inhibitors, COVID-19 and CAR-T neurotoxicity."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks "×" or "≥"
