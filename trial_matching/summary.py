"""Aggregate counts over the result rows. The report receives no row-level data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from trial_matching.screening import ScreeningRow
from trial_matching.trial.definition import Trial

BIN_COUNT = 50
ALL_SCORED_GROUP = "Everyone scored"
BEFORE_RISK_GROUP = "Before risk criteria"
ELIGIBLE_GROUP = "Eligible"


class RiskDistribution:
    """The count, sum and histogram of one model's risks in one group of patients."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.bins = [0] * BIN_COUNT

    def add_risk(self, risk: float) -> None:
        self.count += 1
        self.total += risk
        self.bins[min(int(risk * BIN_COUNT), BIN_COUNT - 1)] += 1


class TrialSummary:
    """Aggregate counts for one trial."""

    def __init__(self, trial: Trial, cut_off: float | None) -> None:
        self.trial = trial
        self.cut_off = cut_off
        self.latest_record_date = ""
        self.status_counts: Counter[str] = Counter()
        self.pattern_counts: Counter[tuple[bool | None, ...]] = Counter()  # by step results
        self.missing_counts: Counter[str] = Counter()
        self.only_missing_counts: Counter[str] = Counter()
        self.risk_distributions: dict[tuple[str, str], RiskDistribution] = defaultdict(RiskDistribution)
        self._non_risk_indices = [
            index for index, criterion in enumerate(trial.criteria) if not criterion.uses_risk
        ]

    def accumulate_rows(self, rows: Iterable[ScreeningRow]) -> Iterator[ScreeningRow]:
        """Yield each of `rows` after adding it to the counts."""
        for row in rows:
            self._add_row(row)
            yield row

    def count_remaining(self, step_index: int) -> tuple[int, int]:
        """Return how many patients failed no step, and passed every step, up to `step_index`.

        The step at `step_index` is included.
        """
        remaining_count = 0
        passed_count = 0
        for pattern, count in self.pattern_counts.items():
            step_results = pattern[: step_index + 1]
            if False not in step_results:
                remaining_count += count
                if None not in step_results:
                    passed_count += count
        return remaining_count, passed_count

    def count_step_results(self, step_index: int, result: bool | None) -> int:
        """Return how many patients have `result` at `step_index`, regardless of other steps."""
        return sum(count for pattern, count in self.pattern_counts.items() if pattern[step_index] is result)

    def _add_row(self, row: ScreeningRow) -> None:
        status = row.status
        self.status_counts[status] += 1
        self.pattern_counts[tuple(row.step_results)] += 1
        self.latest_record_date = max(self.latest_record_date, row.last_contact or "")
        if status == "unknown":
            self.missing_counts.update(row.missing_items)
            if len(row.missing_items) == 1:
                self.only_missing_counts.update(row.missing_items)
        for model, risk in row.risks.items():
            if risk.probability is not None:
                groups = [ALL_SCORED_GROUP]
                if status == "eligible":
                    groups.append(ELIGIBLE_GROUP)
                if all(row.step_results[index] for index in self._non_risk_indices):
                    groups.append(BEFORE_RISK_GROUP)
                for group in groups:
                    self.risk_distributions[model, group].add_risk(risk.probability)
