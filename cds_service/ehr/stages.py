"""Loading stages: the data by which a service declares what it loads, and in what order."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from msgspec import Struct

from cds_service.ehr.loader import ChartLoader
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.resources import Encounter
from immune_cds_core.values import PrefetchKey


class LoadStage(Struct, frozen=True, kw_only=True):
    """One step of loading a chart. Its requests run concurrently with those of earlier stages."""

    needed: tuple[PrefetchKey, ...] = ()
    helpful: tuple[PrefetchKey, ...] = ()
    # The earliest date of dated records, as a period before the index time or as a function of the chart.
    since: timedelta | Callable[[ChartView], datetime] | None = None
    # Whether to read the Medications that the loaded records refer to.
    loads_medications: bool = False
    # Returns the encounters whose Locations to read.
    select_located_encounters: Callable[[ChartView], Iterable[Encounter]] | None = None
    # If true, prefetched keys are left for a later stage to decode, and only searches are started.
    starts_searches_only: bool = False

    # The stage runs only if this is true of the chart so far.
    when: Callable[[ChartView], object] | None = None
    # If true and `when` is false, loading ends without waiting for the searches in progress.
    is_gate: bool = False
    # The keys that the stage's functions read. By default, they wait for all earlier stages.
    reads: tuple[PrefetchKey, ...] | None = None
    # The stage runs only while this key is being fetched, and its functions read only the first page.
    while_fetching: PrefetchKey | None = None


def load_chart(loader: ChartLoader, stages: Iterable[LoadStage], index_time: datetime) -> ChartView:
    """Run `stages` in order, and return the loaded chart as of `index_time`."""
    view: ChartView | None = None

    def get_view(stage: LoadStage) -> ChartView:
        """Return the view that `stage` reads. An unchanged chart keeps its view and the cached queries."""
        nonlocal view
        chart = _get_stage_chart(loader, stage)
        if view is None or view.chart is not chart:
            view = chart.get_view(index_time)
        return view

    for stage in stages:
        if stage.while_fetching and not loader.is_fetching(stage.while_fetching):
            continue
        if stage.when and not stage.when(get_view(stage)):
            if stage.is_gate:
                return get_view(stage)
            continue
        if isinstance(stage.since, timedelta):
            since: datetime | None = index_time - stage.since
        else:
            since = stage.since(get_view(stage)) if stage.since else None
        encounters = (
            stage.select_located_encounters(get_view(stage)) if stage.select_located_encounters else None
        )
        needed = [
            key for key in stage.needed if not (stage.starts_searches_only and loader.is_prefetched(key))
        ]
        loader.load(needed, stage.helpful, since)
        if stage.loads_medications:
            loader.load_medications()
        if encounters is not None:
            loader.load_locations(encounters)
    return get_view(LoadStage())


def _get_stage_chart(loader: ChartLoader, stage: LoadStage) -> Chart:
    if stage.while_fetching:
        return loader.get_first_page_chart(stage.while_fetching)
    return loader.chart() if stage.reads is None else loader.get_partial_chart(stage.reads)
