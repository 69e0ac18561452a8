"""The safety rules' warning rate on two trials' laboratory series.

Usage: python -m benchmarks.alerts DATA
"""

import csv
import re
import sys
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec

from cds_service.demo.fhir import SimulatedPatient
from cds_service.dispatcher import HookDispatcher, PendingCard
from cds_service.hooks.request import HookRequest
from cds_service.settings import Settings, build_open_client
from model_artifacts.rules import RuleResult

TRIAL_FILES = {
    "AMADEUS": "ici/amadeus2024/AMADEUS_primarycohort_labs.csv",
    "PORTER": "ici/porter2025/PORTER_labs_public.csv",
}
# By test name prefix: the concept, and the unit to use if the file gives none.
LAB_TESTS = {
    "Alanine": ("alt", "U/L"),
    "Aspartate": ("ast", "U/L"),
    "Alkaline": ("alp", "U/L"),
    "Total Bilirubin": ("bilirubin", "mg/dL"),
    "Creatinine": ("creatinine", "umol/L"),
    "Sodium": ("sodium", "mmol/L"),
    "Glucose": ("glucose", "mg/dL"),
    "Thyroid stimulating": ("tsh", "mIU/L"),
    "Free [Tt]hyroxine": ("free_t4", "ng/dL"),
    "Hemoglobin": ("hemoglobin", "g/dL"),
    "Platelet": ("platelets", "10*9/L"),
    "Neutrophils": ("neutrophils", "10*9/L"),
}
DAY_ZERO = datetime(2020, 1, 1, 8, tzinfo=UTC)

_DOSE_VISIT_PATTERN = re.compile(r"cycle \d+( day 1\b|$)", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"([<>]?)(-?\d+(?:\.\d+)?)")

type CsvRow = dict[str, str]


class WarningCounts(NamedTuple):
    dose_count: int
    warning_count: int
    new_warning_count: int  # warnings with a rule that did not warn at the previous dose
    critical_count: int
    counts_by_rule: Counter[str]


def count_warnings(path: Path) -> WarningCounts:
    """Count the warnings at every dose after the first.

    The files record no doses, so each cycle's first day is taken as a dose.
    """
    dispatcher = HookDispatcher(Settings(public_url="http://localhost"))
    rows_by_patient = defaultdict(list)
    with path.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if _NUMBER_PATTERN.fullmatch(row["study.day"]):
                rows_by_patient[row["manuscript.id"]].append(row)
    dose_count = 0
    warning_count = 0
    new_warning_count = 0
    critical_count = 0
    counts_by_rule = Counter[str]()
    for rows in rows_by_patient.values():
        visits = {
            row["visit"]: int(row["study.day"]) for row in rows if _DOSE_VISIT_PATTERN.search(row["visit"])
        }
        first_day = min(
            (day for visit, day in visits.items() if re.search(r"(?i)cycle 1 day 1\b", visit)), default=1
        )
        dose_days = sorted({first_day, *(day for day in visits.values() if day > first_day + 7)})
        previous_rules = set[str]()
        for index in range(1, len(dose_days)):
            flags = _find_warning_flags(dispatcher, rows, dose_days[:index], dose_days[index])
            met_rules = {flag.rule.text for flag in flags}
            critical_count += any(flag.is_critical for flag in flags)
            dose_count += 1
            if met_rules:
                warning_count += 1
            if met_rules - previous_rules:
                new_warning_count += 1
            counts_by_rule.update(met_rules)
            previous_rules = met_rules
    return WarningCounts(dose_count, warning_count, new_warning_count, critical_count, counts_by_rule)


def _find_warning_flags(
    dispatcher: HookDispatcher, rows: list[CsvRow], earlier_dose_days: list[int], day: int
) -> list[RuleResult]:
    """Return the rules that warn at the dose on `day`, with that morning's results in the chart."""
    patient = SimulatedPatient("p", "Trial", "male", 60, DAY_ZERO + timedelta(day, hours=4))
    drugs = ["nivolumab"]
    if "Ipilimumab" in rows[0]["treatment"]:
        drugs.append("ipilimumab")
    for dose_day in earlier_dose_days:
        for drug in drugs:
            patient.add_medication_request(drug, day - dose_day)
    for row in rows:
        test = next((test for prefix, test in LAB_TESTS.items() if re.match(prefix, row["lab.test"])), None)
        value_match = _NUMBER_PATTERN.fullmatch(row["lab.value"])
        if not (test and value_match):
            continue
        days_ago = day - int(row["study.day"])
        if days_ago < 0:
            continue
        unit = row.get("lab.unit") or test[1]
        limits = {"low": row["lower.limit.normal"], "high": row["upper.limit.normal"]}
        reference_range = {
            side: {"value": float(limit), "unit": unit}
            for side, limit in limits.items()
            if _NUMBER_PATTERN.fullmatch(limit) and limit[0] not in "<>"
        }
        quantity = {"value": float(value_match[2]), "unit": unit}
        if value_match[1]:
            quantity["comparator"] = value_match[1]
        patient.add_observation(
            test[0],
            days_ago + 1 / 6,
            valueQuantity=quantity,
            referenceRange=[reference_range] if reference_range else None,
        )
    orders = [patient.build_draft_order(drug) for drug in drugs]
    body = msgspec.json.encode(patient.build_hook_request("order-sign", orders))
    request = msgspec.json.decode(body, type=HookRequest)
    invocation = dispatcher.build_invocation(request, build_open_client(), patient.now, is_live=True)
    pending_card = dispatcher.build_card(dispatcher.get_use_case("ici-risk"), invocation)
    flags = pending_card.presentation.evaluation.flags if isinstance(pending_card, PendingCard) else []
    return [flag for flag in flags if flag.tier != "note"]


if __name__ == "__main__":
    for trial, name in TRIAL_FILES.items():
        counts = count_warnings(Path(sys.argv[1]) / name)
        rate = 100 * counts.warning_count / counts.dose_count
        new_rate = 100 * counts.new_warning_count / counts.dose_count
        print(
            f"{trial}: {counts.dose_count} later doses; "
            f"{rate:.1f} warnings per 100, of which {new_rate:.1f} are new "
            f"and {100 * counts.critical_count / counts.dose_count:.1f} critical"
        )
        print(*(f"  {count:3} {cause}" for cause, count in counts.counts_by_rule.most_common()), sep="\n")
