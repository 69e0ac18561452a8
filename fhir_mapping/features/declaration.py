"""Feature definitions, and the type of the functions that compute them."""

from collections.abc import Callable
from datetime import datetime, timedelta

from msgspec import Struct, field

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.values import FeatureValue

_BINARY_AGGREGATES = {"present", "ever_smoked", "smoked_and_present", "episode"}
_BINARY_AGGREGATES |= {"present_before_regimen", "taking", "allergic", "positive", "msi_high", "gene_variant"}
_BINARY_AGGREGATES |= {"current", "present_after_ici", "severely_allergic", "partner", "metastatic_site"}
_BINARY_AGGREGATES |= {"positive_unless_measured", "ever_positive", "steroid_before"}
_BINARY_AGGREGATES |= {"current_after_ici", "new_after_ici", "present_before_ici"}


class FeatureDefinition(Struct, frozen=True, forbid_unknown_fields=True):
    """One feature's entry in a file in `data/features/`. The field names are the file's keys."""

    label: str
    aggregate: str
    observations: tuple[str, ...] = ()
    diagnoses: tuple[str, ...] = ()
    drugs: tuple[str, ...] = ()
    procedures: tuple[str, ...] = ()
    genes: tuple[str, ...] = ()
    days: tuple[float, float] | None = None  # from the episode's start, both ends included
    # Instead of `days`: counts back from the index time, regardless of the episode's start.
    recent_days: float | None = None
    unless: tuple[str, ...] = ()  # diagnoses that explain a record of the same day
    unit: str | None = None  # if it differs from the first observation's unit
    is_displayed_by_note: bool = field(
        default=False, name="told_by_note"
    )  # display the value's note instead of its number
    numerals: tuple[str, ...] = ()  # display labels for the values 0, 1, 2 and so on
    on_treatment: bool = False  # exclude results from before `Episode.treatment_start`
    is_text: bool = False  # the value is a category, not a number
    levels: tuple[str, ...] = ()  # the categories, if they are a fixed list

    @property
    def display_unit(self) -> str | None:
        if self.unit is not None or not self.observations:
            return self.unit or None
        return OBSERVATIONS[self.observations[0]].unit

    @property
    def is_binary(self) -> bool:
        """Whether the value is 0 or 1. Also true for an episode's categories, which have no unit either."""
        return self.aggregate in _BINARY_AGGREGATES and self.unit is None and not self.numerals

    @property
    def has_window(self) -> bool:
        return bool(self.days or self.recent_days)

    def get_window(self, episode: Episode) -> QueryWindow:
        """Return the start and end of this feature's window in `episode`.

        A window that reaches the index time is open-ended, and the chart view determines which records are
        visible.
        """
        start, end = self._get_declared_window(episode)
        if self.on_treatment and episode.treatment_start:
            start = max(start, episode.treatment_start + timedelta.resolution)
        return QueryWindow(start, end)

    def _get_declared_window(self, episode: Episode) -> tuple[datetime, datetime]:
        if self.recent_days:
            return episode.index_time - timedelta(self.recent_days), MAX_DATETIME
        if self.days is None:
            return MIN_DATETIME, MAX_DATETIME
        start = episode.start
        first_day, last_day = self.days
        end = start + timedelta(last_day)
        if episode.uses_calendar_days:
            start = start.replace(hour=0, minute=0, second=0, microsecond=0)
            end = start + timedelta(days=last_day + 1, microseconds=-1)
        return start + timedelta(first_day), MAX_DATETIME if end >= episode.index_time else end


type AggregateFunction = Callable[[FeatureDefinition, ChartView, Episode], FeatureValue]
