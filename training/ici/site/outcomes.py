"""The paper's four outcomes, each with its features from Table 3."""

from typing import NamedTuple

HORIZON_DAYS = 365
LIVER_TESTS = ("ast", "alt", "alp", "bilirubin")
HEPATITIS_ULN_MULTIPLE = 3


class IciOutcome(NamedTuple):
    """A one-year outcome, with the default features of its model."""

    names: tuple[str, ...]  # the accepted column names
    features: tuple[str, ...]
    is_in_chart: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label_names(self) -> tuple[str, ...]:
        return (*self.names, f"{self.name} 1y")

    @property
    def model_id(self) -> str:
        return f"ici-{self.name}-1y"


DEATH = IciOutcome(
    ("death", "died", "dead", "deceased", "vital status", "os event"),
    (
        "chemotherapy_days",
        "albumin",
        "albumin_twa",
        "neutrophil_percent",
        "lymphocyte_percent",
        "ldh",
        "alp_120d",
        "alp_twa_120d",
        "alt_difference",
        "hematocrit_difference",
        "spo2",
        "c78_days",
        "age",
    ),
    is_in_chart=True,
)
HEPATITIS = IciOutcome(
    ("hepatitis",),
    tuple(f"{test}{summary}" for test in LIVER_TESTS for summary in ("", "_min", "_max", "_twa")),
    is_in_chart=True,
)
PNEUMONITIS = IciOutcome(
    ("pneumonitis",),
    (
        "lung_related_share",
        "c34_share",
        "c78_share",
        "j44",
        "smoker",
        "smoker_with_c34_or_c78",
        "spo2_twa",
        "bmi_twa",
    ),
)
COLITIS = IciOutcome(
    ("colitis",),
    (
        "bowel_disorder_share",
        "chemotherapy",
        "c43",
        "anti_ctla4",
        "anti_pd1",
        "ici_drug_count",
        *(
            f"{test}_share_{side}"
            for test in ("hemoglobin", "albumin", "rbc", "lymphocytes", "wbc")
            for side in ("below", "above")
        ),
    ),
)

OUTCOMES = {outcome.name: outcome for outcome in (DEATH, HEPATITIS, PNEUMONITIS, COLITIS)}
