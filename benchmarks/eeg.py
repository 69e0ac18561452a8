"""Timings of the EEG pipeline and a baseline, on a simulated recording of 19 channels at 256 Hz.

    python -m benchmarks.eeg [--hours 24] [--skip-plain]

Each runs in a fresh process on one thread. The recording takes 35 MB of temporary disk for each hour.
Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

TARGET_SPEEDUP = 20
MAX_MEMORY_MB = 500


def write_recording(path, hours):
    """Write ten-minute segments of slowing, with one awake segment two thirds of the way through."""
    import edfio

    from eeg_features.edf import RECORD_COUNT_FIELD
    from eeg_features.simulate import simulate

    segments = []
    for seed, severity in enumerate((0, 2, 2)):
        simulate(path, severity, rate=256, seed=seed)
        plain_edf = edfio.Edf(edfio.read_edf(path, lazy_load_data=False).signals)
        segments.append(plain_edf.to_bytes()[plain_edf.bytes_in_header_record :])
    header = bytearray(plain_edf.to_bytes()[: plain_edf.bytes_in_header_record])
    header[RECORD_COUNT_FIELD] = b"%-8d" % (hours * 3600)
    with path.open("wb") as file:
        file.write(header)
        for index in range(hours * 6):
            file.write(segments[0 if index == hours * 4 else 1 + index % 2])


def run_project_pipeline(path):
    from eeg_features.analysis import analyse

    started_at = time.process_time()
    stage_start_times = {}
    result = analyse(
        path, progress=lambda stage, fraction: stage_start_times.setdefault(stage, time.process_time())
    )
    selected_at = stage_start_times["Reading the findings"]
    return (
        result.block.start_seconds,
        result.features,
        selected_at - started_at,
        time.process_time() - selected_at,
        _get_peak_memory_mb(),
    )


def run_baseline_pipeline(path):
    from benchmarks import eeg_baseline

    started_at = time.process_time()
    start, epochs = eeg_baseline.select_block(path)
    selected_at = time.process_time()
    features = eeg_baseline.compute_time_features(epochs) | eeg_baseline.compute_spectral_features(epochs)
    features |= eeg_baseline.compute_fooof_features(epochs)
    return start, features, selected_at - started_at, time.process_time() - selected_at, _get_peak_memory_mb()


def _get_peak_memory_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _run_in_subprocess(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _measure_pipeline(label, pipeline, path):
    start, features, search_seconds, block_seconds, peak_mb = _run_in_subprocess(pipeline, path)
    total_seconds = search_seconds + block_seconds
    print(
        f"{label:>5}: {total_seconds:6.1f} CPU s (search {search_seconds:.1f}, block {block_seconds:.1f}), "
        f"peak {peak_mb:.0f} MB, block at {start:.0f} s, {len(features)} features",
        flush=True,
    )
    return start, features, total_seconds, peak_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--skip-plain", action="store_true")
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "simulated.edf"
        _run_in_subprocess(write_recording, path, arguments.hours)
        start, features, seconds, peak_mb = _measure_pipeline("ours", run_project_pipeline, path)
        if arguments.skip_plain:
            return peak_mb < MAX_MEMORY_MB
        baseline_start, baseline_features, baseline_seconds, _ = _measure_pipeline(
            "plain", run_baseline_pipeline, path
        )
    # Skew is near zero, where a relative difference means nothing.
    differences = {
        name: abs(features[name] / value - 1) for name, value in baseline_features.items() if name != "skew"
    }
    worst_feature = max(differences, key=differences.get)
    median = sorted(differences.values())[len(differences) // 2]
    print(
        f"Features differ by {median:.2%} at the median, "
        f"and at most by {differences[worst_feature]:.1%} ({worst_feature})."
    )
    speedup = baseline_seconds / seconds
    print(
        f"{speedup:.1f} times as fast (target {TARGET_SPEEDUP}), in {peak_mb:.0f} MB (limit {MAX_MEMORY_MB})."
    )
    return start == baseline_start and speedup >= TARGET_SPEEDUP and peak_mb < MAX_MEMORY_MB


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
