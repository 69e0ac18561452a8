"""Published rates of immune-mediated adverse events by regimen, as used for informed consent."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.values import Features, get_reliable_values

type AdverseEvent = Literal[
    "pneumonitis", "hepatitis", "colitis", "hypothyroidism", "hypophysitis", "myocarditis"
]

# The event whose published rate is displayed with each model's estimate.
EVENT_BY_MODEL_ID: dict[str, AdverseEvent] = {
    "ici-pneumonitis-1y": "pneumonitis",
    "ici-hepatitis-1y": "hepatitis",
    "ici-colitis-1y": "colitis",
}


class EventRate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The percentage of patients with an event during treatment. None means not reported, not zero."""

    any_grade: float | None = None
    severe: float | None = None  # grade 3 or worse
    under: bool = False  # the source says only "less than" `any_grade`
    note: str | None = None  # set if the definition, population or source differs from the regimen's


class RegimenRates(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One regimen's entry in `event_rates.toml`."""

    name: str
    drugs: frozenset[str]
    when: tuple[FeatureCondition, ...]
    patients: int
    source: str
    rates: dict[AdverseEvent, EventRate]
    url: str | None = None
    stands_in: bool = False  # also used for other drugs of its class that have no entry
    setting: str = ""  # a setting in which an event is more common; displayed in addition to the main entry


class PublishedRates(msgspec.Struct, frozen=True):
    """The entries of `event_rates.toml` that apply to one patient."""

    regimens: tuple[RegimenRates, ...]  # two when the dose of ipilimumab is unknown, the higher dose first
    is_substitute: bool  # the rates are for another drug of the same class, and must be labelled as such
    setting_regimens: tuple[RegimenRates, ...]


def find_published_rates(drugs: Collection[str], features: Features) -> PublishedRates:
    """Return the rates for `drugs`, the generic names of the whole regimen including partner drugs."""
    values = get_reliable_values(features)
    applicable_rows = [
        row for row in load_regimen_rates() if all(condition.evaluate(values) for condition in row.when)
    ]
    matching_rows = [row for row in applicable_rows if row.drugs <= set(drugs)]
    main_rows = tuple(row for row in matching_rows if not row.setting)
    substitute_rows = () if main_rows else tuple(row for row in applicable_rows if row.stands_in)
    setting_rows = tuple(row for row in matching_rows if row.setting)
    return PublishedRates(main_rows or substitute_rows, bool(substitute_rows), setting_rows)


@cache
def load_regimen_rates() -> list[RegimenRates]:
    content = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(content, type=dict[str, list[RegimenRates]])["regimen"]
