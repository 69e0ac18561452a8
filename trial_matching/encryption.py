"""Encryption of the tasks, results and exceptions that a cluster transfers. All can hold patient data.

The key is a file in the shared scratch directory, so the cluster's connections carry only its path.
"""

import os
import pickle
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class EncryptingExecutor(Executor):
    """A wrapper of `executor` that uses a new AES-256-GCM key, written to the private `key_directory`."""

    def __init__(self, executor: Executor, key_directory: Path) -> None:
        self._executor = executor
        self._key = AESGCM.generate_key(256)
        self._key_path = key_directory / "key"
        self._key_path.touch(0o600)
        self._key_path.write_bytes(self._key)

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        task = _encrypt(self._key, partial(function, *args, **kwargs))
        result_future: Future[T] = Future()
        cluster_future = self._executor.submit(_run_encrypted_task, str(self._key_path), task)
        cluster_future.add_done_callback(partial(self._resolve_future, result_future))
        return result_future

    def _resolve_future(self, result_future: Future[Any], cluster_future: Future[bytes]) -> None:
        try:
            result, error = _decrypt(self._key, cluster_future.result())
        except Exception as cluster_error:
            result_future.set_exception(cluster_error)
            return
        if error is None:
            result_future.set_result(result)
        else:
            result_future.set_exception(error)


def _run_encrypted_task(key_path: str, task: bytes) -> bytes:
    """Run `task` in a worker, and return its encrypted `(result, exception)`."""
    key = Path(key_path).read_bytes()
    try:
        return _encrypt(key, (_decrypt(key, task)(), None))
    except Exception as error:
        return _encrypt(key, (None, error))


def _encrypt(key: bytes, value: object) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, pickle.dumps(value), None)


def _decrypt(key: bytes, message: bytes) -> Any:
    """Decrypt and unpickle `message`.

    GCM authenticates `message`, so only data from a holder of `key` is unpickled.
    """
    return pickle.loads(AESGCM(key).decrypt(message[:_NONCE_BYTES], message[_NONCE_BYTES:], None))
