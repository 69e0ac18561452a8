"""The schema of `card.json`: everything about a model except its graph."""

from typing import Annotated, Any, Literal

import msgspec

from immune_cds_core.expressions import FeatureCondition

type EvidenceLevel = Literal["external", "internal", "local", "literature", "experimental"]

EVIDENCE_DESCRIPTIONS: dict[EvidenceLevel, str] = {
    "external": "tested at another hospital",
    "internal": "cross-validated only",
    "local": "tested on this hospital's patients",
    "literature": "from published rates, not validated",
    "experimental": "experimental, not validated",
}

type ModelRole = Literal["death", "icu", "other", "panel"]
type Proportion = Annotated[float, msgspec.Meta(ge=0, le=1)]
type NonBlankText = Annotated[str, msgspec.Meta(pattern=r"\S")]

DEVICE_DISCLAIMER = "For research and local evaluation. This is not a cleared medical device."


class _CardStruct(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class InputFeature(_CardStruct, frozen=True, kw_only=True):
    """One column of the graph's input. A category is passed as its index in `levels`."""

    name: str
    label: NonBlankText
    unit: str | None = None
    levels: tuple[str, ...] = ()
    required: bool = False
    imputed: float | str | None = None  # the value that the graph substitutes for a missing one
    quantiles: tuple[float, ...] = ()  # evenly spaced over the training values, ends included
    shares: tuple[Proportion, ...] = ()  # the proportion of each level in the training data
    # Charts record this less often than the training data did, so a lower bound is used only if it raises
    # the risk.
    is_undercounted: bool = False

    def __post_init__(self) -> None:
        _check_quantiles(self.quantiles)
        if self.shares and len(self.shares) != len(self.levels):
            raise ValueError(
                f"`shares` must have one value for each of the {len(self.levels)} `levels`; "
                f"got {len(self.shares)}"
            )


class PopulationCriterion(_CardStruct, frozen=True, kw_only=True):
    """A condition that a patient must meet to be scored.

    If the condition is unknown, the patient is scored and `assumption` is displayed, unless it is empty. If
    `assumption` is None, the patient is not scored.
    """

    condition: FeatureCondition
    # Why a patient who fails is not scored. `{value}` is replaced by the feature's value.
    reason: NonBlankText
    assumption: str | None = None
    # Replaces the reason "missing X" when the value is unknown and not assumed.
    if_unknown: NonBlankText | None = None


class Guard(_CardStruct, frozen=True, kw_only=True):
    """A case in which the estimate would mislead, so it is withheld.

    Exactly one of `when`, `when_rule`, `when_capped` and `unless_beside` must be set.
    """

    id: NonBlankText
    reason: NonBlankText  # `{value}` and `{note}` are replaced from the feature that the guard reads
    if_unknown: str = ""  # follows "could not read X, so" when that feature could not be read
    when: FeatureCondition | None = None
    when_rule: str | None = None  # fires if this rule is met
    when_capped: str | None = None  # fires if this input is censored ("above X") and X lowers the risk
    unless_beside: ModelRole | None = None  # fires if no model with this role gave an estimate

    def __post_init__(self) -> None:
        if sum(map(bool, (self.when, self.when_rule, self.when_capped, self.unless_beside))) != 1:
            raise ValueError(
                f"guard {self.id!r} must set exactly one of "
                "`when`, `when_rule`, `when_capped` and `unless_beside`"
            )


class MinKnownFeatures(_CardStruct, frozen=True, kw_only=True):
    """The requirement that at least `count` of `features` are known."""

    features: tuple[str, ...]
    count: int
    reason: NonBlankText


class OutOfDistributionCheck(_CardStruct, frozen=True, kw_only=True):
    """Limits on how far a patient's inputs may lie from the training data.

    At most the proportion `share` of the known inputs may lie outside their training range. With `factor`,
    which is for concentrations, the inputs taken together may be at most that many times above or below their
    training medians. Wide ranges hide a different assay's scale, but a common factor reveals it.
    """

    share: float
    reason: NonBlankText
    factor: float | None = None


class WarningThreshold(_CardStruct, frozen=True, kw_only=True):
    """A probability at or above which the card is a warning."""

    at_least: Proportion
    meaning: NonBlankText


class UncertaintyInterval(_CardStruct, frozen=True, kw_only=True):
    """An interval of `log_odds` on either side of the estimate."""

    log_odds: Annotated[float, msgspec.Meta(ge=0, le=20)]
    meaning: str


class Caveat(_CardStruct, frozen=True, kw_only=True):
    """A sentence that is displayed with the estimate if the patient is known to meet `when`."""

    when: FeatureCondition
    text: NonBlankText


class ShapCap(_CardStruct, frozen=True, kw_only=True):
    """An upper limit of `log_odds` that the graph applies to the summed SHAP values of `features`."""

    features: tuple[str, ...]
    log_odds: float


class CalibrationBin(_CardStruct, frozen=True, kw_only=True):
    predicted: Proportion
    observed: Proportion
    n: int


class ModelSource(_CardStruct, frozen=True, kw_only=True):
    """A data set or a publication, and what the model takes from it."""

    title: str
    used_for: str
    url: str | None = None
    licence: str | None = None


class ModelCard(_CardStruct, frozen=True, kw_only=True):
    """The contents of `card.json`. The field names are the file's keys."""

    format: Literal[1]
    id: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
    version: NonBlankText
    service: str
    title: NonBlankText  # the risk's name on a CDS card, such as "Pneumonitis of any cause"
    outcome: str  # the full definition, with its horizon
    method: str
    evidence: EvidenceLevel
    sha256: str
    features: tuple[InputFeature, ...]
    kind: Literal["binary", "classes", "ordinal"] = "binary"
    classes: tuple[NonBlankText, ...] = ()
    role: ModelRole | None = None  # what a COVID-19 model predicts; determines its standard guards
    population: tuple[PopulationCriterion, ...] = ()
    guards: tuple[Guard, ...] = ()  # added to those in `guards.toml`, replacing any with the same id
    quorums: tuple[MinKnownFeatures, ...] = ()
    envelope: OutOfDistributionCheck | None = None
    thresholds: tuple[WarningThreshold, ...] = ()
    interval: UncertaintyInterval | None = None
    caveat: str | None = None  # one sentence that is always displayed with the estimate
    caveats: tuple[Caveat, ...] = ()
    cap: ShapCap | None = None
    chance_in_checks: bool = False  # no small-sample check found that it ranks patients better than chance
    limitations: tuple[str, ...] = ()
    # Each has cohort, n, events and auroc. The first determines the evidence level.
    validation: tuple[dict[str, Any], ...] = ()
    calibration: tuple[CalibrationBin, ...] = ()  # in the first validation cohort
    risk_quantiles: tuple[Proportion, ...] = ()  # evenly spaced over the reference cohort, ends included
    reference_cohort: str | None = None
    reference_year: int | None = None  # set if risks have fallen since that year, so a rank is more reliable
    tables: dict[str, list[dict[str, Any]]] = {}  # further results by heading, such as coefficients
    sources: tuple[ModelSource, ...] = ()
    source_attributes: dict[str, str] = {}  # HTI-1; see `source_attributes.py`

    def __post_init__(self) -> None:
        if self.thresholds and self.evidence in ("literature", "experimental"):
            raise ValueError(f"a model whose evidence is {self.evidence} may not have thresholds")
        if (self.kind == "binary") == bool(self.classes):
            raise ValueError(
                "`classes` must be empty if `kind` is 'binary', and non-empty otherwise; "
                f"got kind {self.kind!r} with {len(self.classes)} classes"
            )
        for item_type, names in (
            ("class", self.classes),
            ("feature", [feature.name for feature in self.features]),
        ):
            if len(set(names)) < len(names):
                raise ValueError(f"{item_type} names must be unique; got {list(names)}")
        if not all(isinstance(entry.get("cohort"), str) for entry in self.validation):
            raise ValueError("each `validation` entry must have a string `cohort`")
        _check_quantiles(self.risk_quantiles)

    @property
    def is_fit_for_summary(self) -> bool:
        """Whether the model may appear in a summary.

        Any validation, such as a site's own, takes precedence over `chance_in_checks`.
        """
        return bool(self.validation) or not self.chance_in_checks


def _check_quantiles(quantiles: tuple[float, ...]) -> None:
    if len(quantiles) == 1 or list(quantiles) != sorted(quantiles):
        raise ValueError(f"quantiles must be two or more values in ascending order; got {list(quantiles)}")
