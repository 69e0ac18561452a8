"""Timings of each `train` command with its defaults, from start to exit, on simulated cohorts.

python -m benchmarks.training [PATIENTS]...

Each command works on one thread, and two run at a time, so it needs two idle cores.
The papers had about 2,000 patients at most, but only 87 panels. So `train cytokines` runs at 20,000, which
takes three minutes, only when that size is named.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.commands import make_command_runner, print_timing
from eeg_features.features import FEATURE_LABELS
from tests.training import covid_site, ici_site


def simulate_graded_features(row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, len(FEATURE_LABELS))), columns=list(FEATURE_LABELS))
    grade = (table.iloc[:, :3].sum(axis=1) + rng.normal(size=row_count) + 2).clip(0, 4).round().astype(int)
    return table.assign(patient=[f"p{row // 2}" for row in range(row_count)], grade=grade)


def iter_jobs(directory, patient_count):
    """Yield each command's name and a function that runs it, slowest first."""
    directory.mkdir()
    ici_patients = ici_site.build_patients(ici_site.simulate_cohort(patient_count))
    ici_export = ici_site.write_export(directory / "ici", ici_patients)
    stays = covid_site.simulate_inpatients(patient_count, intervals=4).to_dict("records")
    inpatients = map(covid_site.build_inpatient, stays)
    covid_export = covid_site.write_patients_export(directory / "covid", inpatients)
    covid_site.simulate_panels(patient_count, analyte_count=48).to_csv(directory / "panels.csv", index=False)
    simulate_graded_features(patient_count).to_csv(directory / "eeg.csv", index=False)
    sources = {
        "cytokines": [directory / "panels.csv"],
        "covid": [covid_export],
        "eeg": [directory / "eeg.csv"],
        "ici": [ici_export],
        "recalibrate": ["covid-death", covid_export],
        "validate": ["covid-death", covid_export],
    }
    for name, source in sources.items():
        run_command = make_command_runner("train", name, *source, "--out", directory / f"{name}-out")
        yield f"train {name}, {patient_count:,}", run_command


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    sizes = sorted(map(int, sys.argv[1:] or (200, 2000, 20_000)), reverse=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        jobs = [job for size in sizes for job in iter_jobs(Path(scratch, str(size)), size)]
        jobs = [job for job in jobs if sys.argv[1:] or job[0] != "train cytokines, 20,000"]
        list(pool.map(lambda job: print_timing(*job, run_count=1), jobs))
