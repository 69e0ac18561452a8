"""The `immune-cds train` command group.

Heavy libraries are imported inside the commands, so that `--help` is fast.
"""

import click

from immune_cds.cli.train import fit, shipped, validation


@click.group(
    commands=[
        shipped.shipped,
        fit.ici,
        fit.covid,
        fit.cytokines,
        fit.eeg,
        validation.validate,
        validation.recalibrate,
    ]
)
def train() -> None:
    """Fit, evaluate and export models."""
