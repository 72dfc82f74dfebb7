"""Change detection. Receipts, manifests and studies store these values, so their definitions are fixed."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.errors import InputError
from nnunet_ext.storage import StoredRecord, read_json, validated, write_json

_SAMPLE_BYTES = 2**20


class FileSignature(NamedTuple):
    size: int
    modified_ns: int


def get_file_signature(path: Path) -> FileSignature:
    """Return the size and modification time of `path`, without reading it."""
    status = path.stat()
    return FileSignature(status.st_size, status.st_mtime_ns)


def hash_content(content: object) -> str:
    """Return the SHA-256 of bytes, or of the JSON encoding of any other value."""
    data = content if isinstance(content, bytes) else json.dumps(content, default=str).encode()
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`. Raises `InputError` if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError.at(path, f"cannot be read ({error.strerror})", "Check the path") from None


def hash_file_sample(path: Path) -> object:
    """Return `hash_file` for up to 1 MiB, and the signature with the hash of 1 MiB for a larger file."""
    signature = get_file_signature(path)
    if signature.size <= _SAMPLE_BYTES:
        return hash_file(path)
    # The signature alone is ambiguous: archives give all files one time, and a model's folds have one size.
    with path.open("rb") as file:
        file.seek(signature.size // 4)
        return [*signature, hash_content(file.read(_SAMPLE_BYTES))]


class _CacheRecord(StoredRecord):
    files: dict[str, tuple[int, int, str]] = {}
    """Size, modification time and hash, by path."""


class HashCache:
    """Content hashes stored in the file `path`. A file is read again only if its signature has changed."""

    def __init__(self, path: Path) -> None:
        self._path, self._stored = path, _CacheRecord()
        with suppress(InputError):  # a missing or damaged cache only means that the files are read again
            self._stored = validated(_CacheRecord, read_json(path), path, "")
        self._entries = dict(self._stored.files)

    def get_hash(self, path: Path) -> str:
        try:
            signature, entry = get_file_signature(path), self._entries.get(str(path))
            if entry is None or entry[:2] != signature:
                entry = self._entries[str(path)] = (*signature, hash_file(path))
        except (InputError, OSError):
            return "unreadable"  # the step that reads the file reports the cause
        return entry[2]

    def save(self) -> None:
        if self._entries != self._stored.files:
            write_json(self._path, _CacheRecord(files=self._entries))
