"""The readers, against the counts and units that the data's publishers give."""

import pytest

from tests.training.covid_data import read_cached
from training.covid import cohorts


@pytest.mark.parametrize(
    ("reader", "arguments", "patient_count", "events"),
    [
        (cohorts.read_montefiore, (), 4711, {"death": 1148}),
        (cohorts.read_stony_brook_tcia, (), 1025, {"death": 181, "icu": 260}),
        (cohorts.read_stony_brook_li, ("death",), 1020, {"death": 142}),
        (cohorts.read_stony_brook_li, ("icu",), 1106, {"icu": 271}),
        (cohorts.read_tongji, (), 375, {"death": 174}),
        (cohorts.read_st_antonius, (), 260, {"death": 61, "icu": 42}),
    ],
)
def test_each_cohort_has_its_patients_in_the_service_units(
    data_directory, reader, arguments, patient_count, events
):
    patients = read_cached(reader, data_directory, *arguments)
    assert len(patients) == patient_count
    assert {outcome: patients[outcome].sum() for outcome in events} == events
    assert patients.age.min() >= 18
    median_ranges = {
        "crp": (50, 110),
        "creatinine": (0.8, 1.2),
        "urea_nitrogen": (12, 20),
        "lymphocyte_percent": (11, 16),
    }
    for name, (low, high) in median_ranges.items():
        assert name not in patients or low < patients[name].median() < high


def test_missing_value_sentinels_are_not_values(data_directory):
    montefiore = read_cached(cohorts.read_montefiore, data_directory)
    assert montefiore.il6.count() == 2075
    assert montefiore[["crp", "spo2", "wbc", "creatinine"]].min().min() > 0
    assert read_cached(cohorts.read_tongji_draws, data_directory).platelets.min() > 0


def test_tongji_gives_first_values_and_none_from_after_day_2(data_directory):
    draws = read_cached(cohorts.read_tongji_draws, data_directory)
    patients = read_cached(cohorts.read_tongji, data_directory)
    assert patients.il8.count() == 162
    for patient_number, patient_draws in draws.dropna(subset="ldh").groupby("patient"):
        first = patient_draws.iloc[0]
        assert patient_draws.day.is_monotonic_increasing
        assert (patients.ldh[patient_number - 1] == first.ldh) == (first.day <= 2)
