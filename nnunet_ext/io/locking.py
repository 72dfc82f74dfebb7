"""Locks between processes, on one machine or across the nodes of a cluster.

They are leases, since `flock` is missing or node-local on many network file systems. A dead process's lock
is taken over at once on the same machine, and after `LEASE_SECONDS` without a heartbeat on any other.
"""

import _thread
import logging
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import LeaseCompromise, SoftFileLease, Timeout

from nnunet_ext.errors import InputError
from nnunet_ext.io.atomic import get_hidden_sibling, recover_path
from nnunet_ext.io.hashing import FileSignature, get_file_signature

log = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
HEARTBEAT_SECONDS = 0.5
# The timeout for a lock that its holders need for only one short update.
UPDATE_TIMEOUT_SECONDS = 60.0


class LockedError(InputError):
    """Another running process holds the lock."""


@contextmanager
def hold_lock(lock_path: Path, output: Path, timeout: float = 0) -> Iterator[None]:
    """Hold `lock_path`, which protects `output`.

    Raises `LockedError` if a running process still holds it after `timeout` seconds.
    """
    lease = SoftFileLease(
        lock_path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=_abort_command,
    )
    new_directories = list(takewhile(lambda directory: not directory.exists(), lock_path.parents))
    deadline, first_heartbeat = time.monotonic() + timeout, _read_heartbeat(lock_path)

    def is_holder_running() -> bool:
        return time.monotonic() >= deadline and _read_heartbeat(lock_path) != first_heartbeat

    try:
        try:
            claim = lease.acquire(timeout + 2 * LEASE_SECONDS, cancel_check=is_holder_running)
        except Timeout:
            raise _create_locked_error(lock_path, output) from None
        with claim:
            yield
    except BaseException:
        with suppress(OSError):  # a directory that is not empty stays
            for directory in new_directories:
                directory.rmdir()
        raise


@contextmanager
def lock_output(path: Path, timeout: float = 0) -> Iterator[None]:
    """Lock the file or directory `path`, and clean up after any earlier writer that was killed."""
    with hold_lock(get_hidden_sibling(path, suffix=".lock"), path, timeout):
        recover_path(path)
        yield


def is_locked(lock_path: Path, timeout: float = 0) -> bool:
    """Return whether a running process still holds `lock_path` after `timeout` seconds."""
    if not lock_path.exists():
        return False
    try:
        with hold_lock(lock_path, lock_path, timeout):
            return False
    except LockedError:
        return True


def require_unlocked(lock_paths: Sequence[Path], output: Path, timeout: float = 0) -> None:
    """Raise `LockedError` if any of `lock_paths` is held. Abandoned leases expire concurrently."""
    with ThreadPoolExecutor(len(lock_paths) or 1) as pool:
        for path, is_held in zip(
            lock_paths, pool.map(lambda p: is_locked(p, timeout), lock_paths), strict=True
        ):
            if is_held:
                raise _create_locked_error(path, output)


def _create_locked_error(lock_path: Path, output: Path) -> InputError:
    cause = f"is in use by another process, which holds {lock_path.name}"
    return LockedError.at(output, cause, "Wait for it to finish, or choose another output")


def _read_heartbeat(lock_path: Path) -> FileSignature | None:
    with suppress(FileNotFoundError):
        return get_file_signature(lock_path)
    return None


def _abort_command(compromise: LeaseCompromise) -> None:
    """Stop as on Ctrl-C: another process may have taken over while this one was suspended."""
    log.error(
        "error: %s: the lock was lost (%s). Run the command again.", compromise.lock_file, compromise.reason
    )
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell script's background job
        signal.raise_signal(signal.SIGTERM)
    _thread.interrupt_main()
