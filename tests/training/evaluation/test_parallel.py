import os
import signal
import subprocess
import sys
from contextlib import suppress

from tests.servers import wait_until
from tests.serving import has_process_group_exited

PARALLEL_SCRIPT = """
import time
from joblib import delayed
from training.evaluation.parallel import create_worker_pool
for _ in create_worker_pool(2)(delayed(time.sleep)(0.1) for _ in range(10_000)):
    print(flush=True)
"""


def test_workers_exit_when_their_parent_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARALLEL_SCRIPT], stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            assert process.stdout.readline()
            process.kill()
            wait_until(lambda: has_process_group_exited(process.pid), 30)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
