"""The service's handling of SIGHUP when its terminal closes."""

import os
import signal
import subprocess
from contextlib import suppress

import pytest
import requests

from tests.clients import CdsClient, write_config
from tests.servers import wait_until
from tests.serving import CLI_EXECUTABLE, has_process_group_exited, run_server_process


@pytest.mark.parametrize("arguments", [["demo"], ["serve", "--open"]], ids=" ".join)
def test_an_unauthenticated_service_exits_when_its_terminal_closes(tmp_path, arguments):
    (temporary_directory := tmp_path / "scratch").mkdir()
    master_fd, slave_fd = os.openpty()
    process = subprocess.Popen(
        [CLI_EXECUTABLE, *arguments, "--port", "0"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary_directory), "BROWSER": "true"},
        preexec_fn=lambda: (signal.signal(signal.SIGHUP, signal.SIG_DFL), os.login_tty(slave_fd)),
    )
    os.close(slave_fd)
    try:
        with os.fdopen(master_fd, errors="replace") as terminal_output:
            assert any("http://127." in line for line in terminal_output)
            assert list(temporary_directory.iterdir())
        wait_until(lambda: has_process_group_exited(process.pid), 15)
        assert not list(temporary_directory.iterdir())
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("uses_nohup", [True, False], ids=["open under nohup", "configured"])
def test_a_configured_or_nohup_service_survives_sighup(tmp_path, uses_nohup):
    arguments = ["--open"] if uses_nohup else ["--config", write_config(tmp_path, CdsClient(tmp_path))]
    command = ["nohup", CLI_EXECUTABLE] if uses_nohup else [CLI_EXECUTABLE]
    with run_server_process(tmp_path, "serve", *arguments, "--workers", 1, command=command) as service:
        service.send_signal(signal.SIGHUP)
        wait_until(lambda: service.log.read_text().count("worker started") == 2)
        assert wait_until(lambda: requests.get(f"{service.url}/health", timeout=30)).ok
