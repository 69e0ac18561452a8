"""Disease status, and the range of stages that a tumour may have reached."""

import re

from fhir_mapping.chart.records import CodedResult
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.tumour.staging import STAGE_NUMERALS
from fhir_mapping.fhir.times import MIN_DATETIME
from immune_cds_core.values import Known

# The patterns are tried in this order, because "no progression" contains "progression".
DISEASE_STATUS_PATTERNS = {
    "no evidence": r"no evidence of (disease|cancer)|not detected|(complete|full) re(sp|mis)|^(ned|cr)$",
    "stable": r"(?<!un)stable|no (evidence of )?progression|^sd$",
    "responding": r"(?<!not )improv|(?<!not )responding|partial (response|remission)|^pr$",
    "progressing": r"(?<!not )(?<!without )(worse|progress)|^pd$",
}
HIGHEST_STAGE_INDEX = 499  # on the scale of `parse_stage_range`

_STAGE_PATTERN = re.compile(r"(IV|I{1,3}|[0-4]) ?(?:([A-D])([1-9])?)?")


def parse_stage_range(stage: str) -> range | None:
    """Return the indices that `stage` spans on an ordinal scale, or None if it is not a stage.

    Stage III spans IIIA to IIID, and IIIA includes IIIA1.
    """
    if not (match := _STAGE_PATTERN.fullmatch(stage.upper())):
        return None
    main_stage, letter, digit = match.groups()
    start = 100 * (int(main_stage) if main_stage.isdigit() else STAGE_NUMERALS.index(main_stage))
    start += 10 * "ABCD".index(letter or "A") + int(digit or 1) - 1
    if digit:
        return range(start, start + 1)
    return range(start, start + (10 if letter else 100))


def has_progressed_since(stage: Known, view: ChartView) -> bool:
    """Return whether a disease status of "progressing" is dated after a `stage` below IV."""
    return stage.value != 4 and any(
        classify_disease_status(answer) == "progressing"
        and (answer.time or view.index_time) > (stage.time or MIN_DATETIME)
        for answer in view.get_coded_results("disease_status").records
    )


def classify_disease_status(answer: CodedResult) -> str | None:
    for status, pattern in DISEASE_STATUS_PATTERNS.items():
        if re.search(pattern, answer.text):
            return status
    return None
