"""`immune-cds eeg`."""

from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from immune_cds.cli import options
from immune_cds.settings import load_offline_settings, resolve_index_time
from immune_cds_core.files import create_private_file

if TYPE_CHECKING:
    from eeg_features.analysis import EegAnalysis

STANDARD_CLEAN_SECONDS = 540
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--json", "as_json", is_flag=True, help="Print the assessment, findings, features, block and notes."
)
@click.option(
    "--min-seconds",
    type=click.IntRange(10, STANDARD_CLEAN_SECONDS),
    default=STANDARD_CLEAN_SECONDS,
    show_default=True,
    help="The least clean signal to score. Lower it only for research clips.",
)
@click.option(
    "--picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the spectrogram, the chosen block and the drivers in a .png, .svg or .pdf file.",
)
@options.models_option
@options.config_option
def eeg(
    file: Path,
    as_json: bool,
    min_seconds: int,
    picture: Path | None,
    models: Path | None,
    config: Path | None,
) -> None:
    """Score an EEG recording for ICANS. Nothing is fetched or recorded."""
    if picture and (picture.suffix.lower() not in _IMAGE_SUFFIXES or not picture.parent.is_dir()):
        raise click.BadParameter(
            "name a .png, .svg or .pdf file in a directory that exists", param_hint="--picture"
        )

    from cds_service.dispatcher import HookDispatcher
    from cds_service.events.signal_reading import build_signal_reading
    from cds_service.services.icans.grading import grade_reading
    from cds_service.services.icans.presenter import build_recording_card
    from fhir_mapping.fhir.times import compute_age_years
    from immune_cds.cli.terminal import print_cards
    from immune_cds_core.values import Known

    settings = load_offline_settings(config, models=models)
    use_case = HookDispatcher(settings).get_use_case("icans-risk")
    analysis = _analyse_with_progress(file, min_seconds, settings.pattern_classifier)
    header_start = analysis.identity.start
    birth_date = analysis.identity.birth_date
    if header_start:
        start_time = header_start.replace(tzinfo=settings.zone)
    else:
        start_time = resolve_index_time(None, settings)
    context_values = {}
    if header_start and birth_date and birth_date <= header_start.date():
        birth_time = start_time.replace(
            year=birth_date.year, month=birth_date.month, day=birth_date.day, tzinfo=UTC
        )
        context_values["age"] = Known(compute_age_years(birth_time, start_time))
    result = grade_reading(
        use_case.models,
        use_case.rules,
        build_signal_reading(analysis, start_time),
        context=context_values,
        is_dated=bool(header_start),
    )
    if as_json:
        document = {
            "assessment": result.assessment,
            "findings": analysis.findings,
            "features": analysis.features,
            "block": analysis.block,
            "rules": [rule_result.rule.id for rule_result in result.rules if rule_result.is_met],
            "notes": result.notes,
        }
        click.echo(msgspec.json.format(msgspec.json.encode(document)).decode())
    else:
        block = analysis.block
        print_cards([build_recording_card(use_case, result, block.start_seconds, block.clean_seconds)])
    if picture:
        from cds_service.services.icans.plot import draw_figure

        try:
            with create_private_file(picture) as temporary_path:
                draw_figure(use_case.features.definitions, result, analysis).savefig(temporary_path, dpi=130)
        except OSError as error:
            raise click.ClickException(f"Cannot write {picture}: {error.strerror}.") from error


def _analyse_with_progress(file: Path, min_seconds: int, classifier_path: str | None) -> EegAnalysis:
    from rich.console import Console
    from rich.progress import Progress

    from eeg_features.analysis import analyse
    from eeg_features.errors import RecordingError

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task = progress_bar.add_task("Opening the recording", total=1)
        try:
            return analyse(
                file,
                min_seconds,
                lambda stage, fraction: progress_bar.update(task, description=stage, completed=fraction),
                Path(classifier_path) if classifier_path else None,
            )
        except RecordingError as error:
            raise click.ClickException(f"Not scored. {error}") from error
