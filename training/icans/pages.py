"""The VE-ICANS table: EEG pages of CAR-T patients, with clinicians' findings and the day's ICANS grade."""

from pathlib import Path

import pandas as pd

from eeg_features.findings import build_findings
from immune_cds_core.errors import DataError

# Each frequency band column, with its representative frequency in Hz and its published points.
FREQUENCY_COLUMNS = {
    "delta <=1Hz": (0.75, 10),
    "delta 1<=2Hz": (1.5, 6),
    "delta 2<=3Hz": (2.5, 5),
    "delta 3<=4Hz": (3.5, 3),
    "theta 4<=5Hz": (4.5, 2),
    "theta 5<=6Hz": (5.5, 1),
    "theta 6<=8Hz": (7.0, 1),
    "alpha <=8Hz": (8.0, 0),
    "alpha 8<=9Hz": (8.5, 0),
    "alpha >=10Hz": (10.0, -1),
}
# Each other column, with its finding name and its published points.
FINDING_COLUMNS = {
    "pdr present": ("posterior_dominant_rhythm", -1),
    "any GRDA": ("grda", 2),
    "any GPDs": ("gpds", 2),
    "mlv": ("low_voltage", 2),
    "elv": ("extreme_low_voltage", 0),
    "Burst suppression": ("burst_suppression", 0),
}
MAX_POINTS = 20


def read_pages(data_directory: Path) -> pd.DataFrame:
    """Return a row for each page: its findings, `patient`, `grade`, `by_rule` and `points`.

    `points` is the published score.
    """
    sheets = pd.read_excel(
        data_directory / "eeg/ve-icans/ImagesDataNewFeatures_deI.xlsx", sheet_name=["X", "y"]
    )
    ratings = sheets["X"]
    outcomes = sheets["y"]
    if not ratings["SID"].equals(outcomes["SID"]):
        raise DataError("The two VE-ICANS sheets do not list the same patients in the same order.")
    pages = pd.DataFrame(
        build_findings(
            [hertz for column, (hertz, _) in FREQUENCY_COLUMNS.items() if row[column]],
            {name: bool(row[column]) for column, (name, _) in FINDING_COLUMNS.items()},
        )
        for row in ratings.to_dict("records")
    )
    is_graded_by_rule = (pages["extreme_low_voltage"] + pages["burst_suppression"]) > 0
    points = sum(
        ratings[column] * column_points
        for column, (_, column_points) in (FREQUENCY_COLUMNS | FINDING_COLUMNS).items()
    )
    # Half grades are truncated, as their authors do.
    return pages.assign(
        patient=ratings["SID"],
        grade=outcomes["icans"].astype(int),
        by_rule=is_graded_by_rule,
        points=pd.Series(points).mask(is_graded_by_rule, MAX_POINTS),
    )
