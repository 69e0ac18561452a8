"""No patient data is readable in a cluster's traffic."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.exports import make_default_patient, run_prescreen, write_export
from trial_matching.encryption import EncryptingExecutor

PATIENT_ID = "patient-5f3a9c"
TRIAL = "include: {name: women, sex: female}"


def test_cluster_traffic_holds_no_patient_data(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from distributed.comm import tcp

    frames = []
    serialize = tcp.to_frames

    async def record_frames(*args, **kwargs):
        serialized = await serialize(*args, **kwargs)
        frames.extend(map(bytes, serialized))
        return serialized

    monkeypatch.setattr(tcp, "to_frames", record_frames)
    export = write_export(tmp_path / "export", make_default_patient(PATIENT_ID).resources)
    expected = run_prescreen(tmp_path, export, TRIAL)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        options = ["--scheduler", cluster.scheduler_address, "--scratch", tmp_path]
        assert (
            run_prescreen(tmp_path, export, TRIAL, *options, "--previous", tmp_path / "result.csv")
            == expected
        )
    traffic = b"".join(frames)
    assert b"task-finished" in traffic
    assert PATIENT_ID.encode() not in traffic
    assert b"Simulated" not in traffic
    assert not list(tmp_path.glob(".immune-cds-*"))


def test_exception_is_encrypted_and_raised(tmp_path):
    futures = []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, *args):
            futures.append(super().submit(*args))
            return futures[-1]

    with RecordingExecutor() as executor, pytest.raises(ValueError, match=PATIENT_ID):
        EncryptingExecutor(executor, tmp_path).submit(int, PATIENT_ID).result(timeout=10)
    assert PATIENT_ID.encode() not in pickle.dumps(futures[0].result())
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
