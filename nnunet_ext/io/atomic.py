"""Atomic replacement of files and directories: write to a temporary path, `fsync`, then rename."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_PATTERN = ".partial-????????-*"
# File systems allow 255 bytes, which must also hold the prefix and suffix of a hidden sibling.
_MAX_NAME_BYTES = 128


def get_hidden_sibling(path: Path, prefix: str = "", suffix: str = "") -> Path:
    """Return `.{prefix}{name}{suffix}` in the directory of `path`. A long name is replaced by its hash."""
    encoded_name = os.fsencode(path.name)
    name = path.name if len(encoded_name) <= _MAX_NAME_BYTES else hashlib.sha256(encoded_name).hexdigest()
    return path.with_name(f".{prefix}{name}{suffix}")


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path in the directory of `path`, and remove whatever it holds on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_hidden_sibling(path, f"partial-{uuid.uuid4().hex[:8]}-")
    try:
        yield temporary_path
    finally:
        remove_path(temporary_path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces the file `path` only if the block succeeds."""
    with reserve_temporary_path(path) as temporary_path:
        try:
            yield temporary_path
            replace_files({path: temporary_path})
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error


def replace_files(sources: Mapping[Path, Path]) -> None:
    """Rename each source to its key in `sources`, in order, once all of them are on disk."""
    for source in sources.values():
        sync_path(source)
    for destination, source in sources.items():
        destination.parent.mkdir(exist_ok=True)
        source.replace(destination)
    for directory in {destination.parent for destination in sources}:
        _sync_directory(directory)


def replace_directory(path: Path, source: Path, *, is_synced: bool = False) -> None:
    """Rename the directory `source` to `path`. After an interruption, `path` has its old or new content.

    If the process is killed between the two renames, `recover_path` restores the old content.
    `is_synced` states that the files in `source` are already on disk.
    """
    for entry in [*source.rglob("*"), source]:
        if entry.is_dir():
            _sync_directory(entry)
        elif not is_synced:
            sync_path(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    _resolve_backup(path)
    try:
        if path.exists():
            path.rename(_get_backup_path(path))
        source.rename(path)
        _sync_directory(path.parent)
    finally:
        _resolve_backup(path)


def recover_path(path: Path) -> None:
    """Undo what a killed writer of `path` left behind. The caller must hold the lock of `path`."""
    _resolve_backup(path)
    name = get_hidden_sibling(path).name.removeprefix(".")
    for leftover in path.parent.glob(TEMPORARY_PATTERN.replace("*", glob.escape(name))):
        remove_path(leftover)


def remove_temporary_paths(directory: Path, *, recursive: bool = False) -> None:
    """Remove every temporary path in `directory`, in which no other process may be writing."""
    for leftover in list((directory.rglob if recursive else directory.glob)(TEMPORARY_PATTERN)):
        remove_path(leftover)


def remove_path(path: Path) -> None:
    """Remove a file, symbolic link or directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Block until the content of `path` is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # SMB shares reject fsync on a directory
        sync_path(directory)


def _get_backup_path(path: Path) -> Path:
    return get_hidden_sibling(path, suffix=".replaced")


def _resolve_backup(path: Path) -> None:
    """Restore the backup of `path` if its replacement is missing, and otherwise remove it."""
    backup_path = _get_backup_path(path)
    if not backup_path.exists():
        return
    # The rename comes first, so that a partly removed backup is never restored.
    with reserve_temporary_path(path) as temporary_path:
        backup_path.rename(temporary_path if path.exists() else path)
