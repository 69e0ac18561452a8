"""The commands that fit a paper's model to a site's patients."""

from pathlib import Path
from typing import Any

import click

from immune_cds.cli.options import convert_errors
from immune_cds.cli.train import options
from training.ici.site.outcomes import OUTCOMES


@click.command()
@options.add_source_options
@click.option("--outcome", type=click.Choice(list(OUTCOMES), case_sensitive=False), help="[default: death]")
@click.option(
    "--feature",
    "features",
    multiple=True,
    metavar="NAME",
    help="An input to use, in place of the paper's. Any that ici-risk computes. Repeatable.",
)
@options.out_option
@options.full_grid_option
@options.seed_option
def ici(
    outcome: str | None,
    features: tuple[str, ...],
    out: Path,
    full_grid: bool,
    seed: int,
    **source_options: Any,
) -> None:
    """Fit a one-year model for checkpoint inhibitors (Lippenszky et al.).

    SOURCE is the folder of a Bulk FHIR export, or a table with a row for each patient.
    """
    if source_options["labels"] and not outcome:
        raise click.UsageError("--labels requires --outcome, which names the outcome that the labels record.")
    with convert_errors():
        from training.ici.site import selection
        from training.ici.site.pipeline import train_ici

        search = selection.FULL_SEARCH if full_grid else selection.QUICK_SEARCH
        source = options.build_source(**source_options)
        result = train_ici(source, OUTCOMES[outcome or "death"], out, search, seed, features)
        options.print_training_results(result)


@click.command()
@options.source_argument
@click.option(
    "--outcome",
    "outcomes",
    type=click.Choice(["death", "icu", "group-c", "group-d"]),
    multiple=True,
    default=["death", "icu"],
    show_default=True,
    help="What to write a model for. Repeatable.",
)
@click.option(
    "--death-labels", type=options.EXISTING_FILE, help="A table of patient ids and death in hospital."
)
@click.option(
    "--icu-labels", type=options.EXISTING_FILE, help="A table of patient ids, ICU admission and its date."
)
@click.option(
    "--public",
    type=click.Choice(["tongji", "stony-brook"]),
    help="Read this cohort from SOURCE, the folder of public data.",
)
@options.sheet_option
@options.local_codes_option
@options.time_zone_option
@options.full_grid_option
@options.out_option
@options.seed_option
def covid(
    source: Path,
    outcomes: tuple[str, ...],
    death_labels: Path | None,
    icu_labels: Path | None,
    public: str | None,
    full_grid: bool,
    out: Path,
    seed: int,
    **source_options: Any,
) -> None:
    """Train COVID-19 death and ICU models, trees, the cytokine network and the ICU index.

    SOURCE is a Bulk FHIR export, or a CSV or Excel table with a row for each inpatient.
    """
    with convert_errors():
        from training.covid.site.pipeline import train_covid
        from training.covid.site.replication import PAPER_CONFIG, ReplicationConfig
        from training.covid.site.sources import PUBLIC_COHORT_READERS, read_stays

        if public:
            stays = PUBLIC_COHORT_READERS[public](source)
        else:
            cohort_source = options.build_source(source, **source_options)
            stays = read_stays(cohort_source, {"death": death_labels, "icu": icu_labels})
        config = PAPER_CONFIG if full_grid else ReplicationConfig()
        options.print_training_results(*train_covid(stays, outcomes, out, config, seed))


@click.command()
@options.source_argument
@options.labels_option
@click.option(
    "--public", type=click.Choice(["yale"]), help="Read this cohort from SOURCE, the folder of public data."
)
@options.sheet_option
@options.local_codes_option
@options.time_zone_option
@options.full_grid_option
@options.out_option
@options.seed_option
def cytokines(
    source: Path, public: str | None, full_grid: bool, out: Path, seed: int, **source_options: Any
) -> None:
    """Train the cytokine panel model (healthy, non-severe or severe) and its cut-offs.

    SOURCE is a Bulk FHIR export, or a CSV or Excel table with a row for each sample.
    """
    with convert_errors():
        from training.cytokines.site.experiment import PAPER_CONFIG, ExperimentConfig
        from training.cytokines.site.pipeline import train_cytokines
        from training.cytokines.site.sources import read_panels, read_yale_panels

        if public:
            panels = read_yale_panels(source)
        else:
            panels = read_panels(options.build_source(source, **source_options))
        config = PAPER_CONFIG if full_grid else ExperimentConfig()
        result, remarks = train_cytokines(panels, out, config, seed)
        click.echo("\n".join(remarks))
        options.print_training_results(result)


@click.command()
@options.source_argument
@click.option(
    "--grades",
    type=options.EXISTING_FILE,
    multiple=True,
    help="A table of file, patient, grade and any clinical columns. Repeatable, for tables side by side.",
)
@click.option("--grade-column", help="The header of the grades, if it is not grade or ICANS.")
@options.out_option
@options.sheet_option
@click.option(
    "--cache", type=options.OUTPUT_DIRECTORY, help="Where to keep features.  [default: OUT/.eeg-cache]"
)
@click.option(
    "--min-seconds", type=click.IntRange(10, 540), default=540, show_default=True, help="Of clean signal."
)
@click.option("--jobs", type=click.IntRange(1), help="Recordings to read at once.  [default: one a core]")
@options.full_grid_option
@options.seed_option
def eeg(
    source: Path,
    out: Path,
    cache: Path | None,
    jobs: int | None,
    full_grid: bool,
    seed: int,
    **recording_options: Any,
) -> None:
    """Fit a model of ICANS grade from the EEG signal (Eckhardt et al.).

    SOURCE is a folder of EDF or BDF recordings, or a table of features.
    """
    with convert_errors():
        from training.icans.site.cohort import RecordingSource
        from training.icans.site.pipeline import ALL_PENALTIES, PENALTIES, train_eeg

        recordings = RecordingSource(
            path=source, cache=cache or out / ".eeg-cache", jobs=jobs or -1, **recording_options
        )
        penalties = ALL_PENALTIES if full_grid else PENALTIES
        options.print_training_results(train_eeg(recordings, out, penalties, seed))
