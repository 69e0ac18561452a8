"""Termination of worker processes, which hold patient data and must not outlive their parent."""

import os
import threading
import time


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that exits this worker process when the process `parent_pid` ends.

    It polls the parent process id, which changes even if the parent is killed with SIGKILL.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=poll_parent, daemon=True).start()
