"""How commands write their outputs: lock, validate, write the replacement completely, then swap.

A hidden receipt holds the hash of each file written. Only a file that still has that hash is ever replaced.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.io.atomic import get_hidden_sibling, replace_directory, replace_files, reserve_temporary_path
from nnunet_ext.io.hashing import hash_file
from nnunet_ext.io.locking import lock_output
from nnunet_ext.storage import StoredRecord, read_json, validated, write_json

RECEIPT = ".receipt.json"


class _Receipt(StoredRecord):
    files: dict[str, list[str]] = {}
    """By relative path, the hash of the new content and of any content that it was about to replace."""


def require_replaceable(
    expected_hashes: Mapping[Path, Collection[str]], error_type: type[InputError] = UsageError
) -> None:
    """Raise `error_type` unless each path is absent, an empty file, or has one of its `expected_hashes`."""
    protected_paths = [
        path
        for path, hashes in expected_hashes.items()
        if os.path.lexists(path)
        and not (path.is_file() and (not path.stat().st_size or hash_file(path) in hashes))
    ]
    if protected_paths:
        raise create_overwrite_error(protected_paths, error_type)


def create_overwrite_error(paths: Sequence[Path], error_type: type[InputError] = UsageError) -> InputError:
    cause = "would be lost, and was either edited or not written by this command"
    return error_type.at(listing(paths, 3), cause, "Move or delete it, or choose another output")


def require_own_directory(directory: Path, writer: str, *, is_own: bool) -> None:
    """Raise `UsageError` unless `directory` is absent, has only hidden files, or `is_own`."""
    if directory.is_file() or (not is_own and any(directory.glob("[!.]*"))):
        raise UsageError.at(
            directory, f"holds files that {writer} did not write", "Choose a new or empty folder"
        )


class OutputFiles:
    """Files that one command writes together into `directory`, which may hold other files too.

    With `is_own_directory`, files that have no receipt yet count as this command's.
    """

    def __init__(self, directory: Path, names: Sequence[str], *, is_own_directory: bool = False) -> None:
        self._paths = {name: directory / name for name in names}
        self._first_path = directory / names[0]
        self._receipt_path = get_hidden_sibling(self._first_path, suffix=RECEIPT)
        self._is_own_directory = is_own_directory

    def require_replaceable(self) -> None:
        if self._receipt_path.exists() or not self._is_own_directory:
            hashes = _read_hashes(self._receipt_path)
            require_replaceable({path: hashes.get(name, ()) for name, path in self._paths.items()})

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield a staging directory. The files written into it replace the outputs if the block succeeds."""
        with lock_output(self._first_path), reserve_temporary_path(self._first_path) as staging:
            self.require_replaceable()
            staging.mkdir()
            yield staging
            self.require_replaceable()
            names = [name for name in self._paths if (staging / name).exists()]
            hashes = {
                name: sorted({hash_file(file) for file in (path, staging / name) if file.exists()})
                for name, path in self._paths.items()
            }
            write_json(staging / RECEIPT, _Receipt(files=hashes))
            # The receipt comes first, so that it covers the files wherever the renames are interrupted.
            replace_files(
                {self._receipt_path: staging / RECEIPT} | {self._paths[n]: staging / n for n in names}
            )


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces the output file `path` if the block succeeds."""
    with OutputFiles(path.parent, [path.name]).stage() as staging:
        yield staging / path.name


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory that replaces the whole of `directory` if the block succeeds."""
    directory = directory.resolve()
    with lock_output(directory), reserve_temporary_path(directory) as staging:
        _require_replaceable_directory(directory)
        staging.mkdir()
        yield staging
        hashes = {name: [hash_file(path)] for name, path in _list_files(staging).items()}
        write_json(staging / RECEIPT, _Receipt(files=hashes))
        _require_replaceable_directory(directory)
        replace_directory(directory, staging)


def _require_replaceable_directory(directory: Path) -> None:
    if directory.is_file():
        raise create_overwrite_error([directory])
    hashes, files = _read_hashes(directory / RECEIPT), _list_files(directory)
    if unknown_paths := [path for name, path in files.items() if name not in hashes]:
        raise create_overwrite_error(unknown_paths)
    require_replaceable({path: hashes[name] for name, path in files.items()})


def _list_files(directory: Path) -> dict[str, Path]:
    """Return the files and symbolic links below `directory` by relative path, without its receipt."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(directory).as_posix(): path for path in paths if path != directory / RECEIPT}


def _read_hashes(receipt_path: Path) -> dict[str, list[str]]:
    with suppress(InputError):  # a missing or damaged receipt proves nothing
        return validated(_Receipt, read_json(receipt_path), receipt_path, "").files
    return {}
