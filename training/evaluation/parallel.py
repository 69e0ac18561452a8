"""Parallel execution in worker processes."""

import os

from joblib import Parallel

from immune_cds_core.processes import exit_with_parent


def create_worker_pool(job_count: int | None) -> Parallel:
    """Return a joblib pool that yields results in order as they become available.

    The workers exit with the parent process. By default they would outlive a killed parent.
    """
    return Parallel(job_count, return_as="generator", initializer=exit_with_parent, initargs=(os.getpid(),))
