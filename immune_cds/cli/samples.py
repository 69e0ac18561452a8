"""`immune-cds samples`."""

from pathlib import Path

import click
import msgspec

from immune_cds.cli import options


@click.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder to write to. Samples that were written there before are replaced.",
)
def samples(out: Path) -> None:
    """Write the sandbox's simulated patients, dated today, as Bundles to load into any FHIR R4 server."""
    from cds_service.demo.cases import iter_transactions

    try:
        out.mkdir(parents=True, exist_ok=True)
        for patient_id, description, bundle in iter_transactions(options.get_local_now()):
            path = out / f"{patient_id}.json"
            path.write_bytes(msgspec.json.format(msgspec.json.encode(bundle)))
            click.echo(f"{path}  {description}")
    except OSError as error:
        raise click.ClickException(f"Cannot write to {out}: {error.strerror}.") from error
