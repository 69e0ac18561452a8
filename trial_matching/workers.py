"""Task execution in local processes or on a Dask cluster."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from immune_cds_core.errors import SetupError
from immune_cds_core.files import create_scratch_directory
from immune_cds_core.processes import exit_with_parent


class WorkerPool(Struct, frozen=True):
    """A runner of task lists.

    `open_executor` provides an executor for one list of tasks, and cancels its work if a task fails.
    """

    open_executor: Callable[[], AbstractContextManager[Executor]] | None  # None runs tasks in this process
    worker_count: int = 1

    def run_tasks[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        on_submitted: Callable[[], object] = lambda: None,
    ) -> Iterator[Result]:
        """Yield the result of `function` for each task, in order of completion.

        `on_submitted` runs in this process while the workers are busy. A failure stops the other tasks before
        their scratch directory is deleted.
        """
        if self.open_executor is None:
            on_submitted()
            yield from map(function, tasks)
            return
        try:
            with self.open_executor() as executor:
                futures = as_completed([executor.submit(function, task) for task in tasks])
                on_submitted()
                for future in futures:
                    yield future.result()
        except Exception as error:
            if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
                raise SetupError("A worker process was killed, perhaps for lack of memory.") from None
            raise


def create_local_pool(worker_count: int | None = None) -> WorkerPool:
    """Return a pool of `worker_count` processes, by default one for each CPU."""
    worker_count = worker_count or os.process_cpu_count()
    if worker_count and worker_count > 1:
        return WorkerPool(partial(_open_process_executor, worker_count), worker_count)
    return WorkerPool(None)


@contextmanager
def _open_process_executor(worker_count: int) -> Iterator[Executor]:
    """Yield a new process pool, whose processes inherit what this process has loaded so far.

    Python's default, a fork server, would load it all again in each process, which doubles the time of a
    small run. Forking is safe here because no other thread is running, except on macOS, whose libraries start
    their own.
    """
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    existing_children = set(multiprocessing.active_children())
    gc.freeze()  # otherwise garbage collection would copy the shared memory pages
    with ProcessPoolExecutor(worker_count, context, _initialize_worker, initargs=(os.getpid(),)) as pool:
        try:
            with _defer_signals():
                pool.submit(int)  # the first task starts the processes
            yield pool
        except BaseException:
            for process in set(multiprocessing.active_children()) - existing_children:
                process.kill()
            pool.shutdown(cancel_futures=True)
            raise


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Delay SIGINT, SIGTERM and SIGHUP until the block ends.

    Python discards an exception that is raised during a fork, so Ctrl-C would be lost.
    """
    pending_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        pending_signals.append(signal_number)

    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, record_signal) for number in stop_signals}
    try:
        yield
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
        for signal_number in pending_signals:
            signal.raise_signal(signal_number)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the process `parent_pid` exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(parent_pid)


@contextmanager
def open_cluster_pool(address: str, scratch_directory: Path | None) -> Iterator[WorkerPool]:
    """Yield a pool that runs tasks on the Dask cluster at `address`.

    Dask retries the tasks of a lost worker. Workers read the encryption key from `scratch_directory`.
    """
    from trial_matching.encryption import EncryptingExecutor

    try:
        from distributed import Client
    except ImportError:
        raise SetupError("--scheduler needs Dask. Install immune-cds with its `cluster` extra.") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SetupError(f"No Dask scheduler answers at {address}: {error}") from None

    @contextmanager
    def open_executor() -> Iterator[Executor]:
        try:
            with create_scratch_directory(scratch_directory) as key_directory:
                yield EncryptingExecutor(client.get_executor(pure=False), key_directory)
        except BaseException:
            client.close()
            raise

    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError:
            raise SetupError(f"The Dask scheduler at {address} has no workers.") from None
        yield WorkerPool(open_executor, sum(client.nthreads().values()))
