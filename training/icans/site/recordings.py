"""Parallel feature extraction from recordings, cached by the hash of each file's content."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from joblib import delayed

import eeg_features
from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from immune_cds_core.progress import track_progress
from training.evaluation.parallel import create_worker_pool


def analyse_recordings(
    paths: Sequence[Path], cache_directory: Path, min_seconds: float, job_count: int
) -> list[dict[str, Any]]:
    """Return each recording's `digest`, features and findings, or else its error as `fault`."""
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    source_paths = sorted(Path(eeg_features.__file__).parent.glob("*.py"))
    source_code = b"".join(path.read_bytes() for path in source_paths)
    salt = hashlib.sha256(source_code + f"{min_seconds:g}".encode()).digest()
    results = create_worker_pool(job_count)(
        delayed(_analyse_with_cache)(path, cache_directory, min_seconds, salt) for path in paths
    )
    return list(track_progress(results, "Reading recordings", len(paths)))


def _analyse_with_cache(path: Path, cache_directory: Path, min_seconds: float, salt: bytes) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(salt)).hexdigest()
    except OSError as error:  # `str(error)` includes the file name, which may identify the patient
        return {"fault": f"The recording cannot be read: {error.strerror}."}
    cache_path = cache_directory / f"{digest}.json"
    try:
        return {"digest": digest, **json.loads(cache_path.read_bytes())}
    except FileNotFoundError, ValueError:  # not cached yet, or truncated by an interrupted run
        pass
    try:
        analysis = analyse(path, min_seconds)
    except RecordingError as error:
        return {"fault": str(error)}
    values = analysis.features | analysis.findings
    cache_path.write_text(json.dumps(values))
    return {"digest": digest, **values}
