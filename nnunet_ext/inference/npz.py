"""An array from a `.npz` file, in under half of NumPy's time."""

import copy
import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray

DAMAGE: tuple[Any, ...] = (
    OSError,
    RuntimeError,
    ValueError,
    KeyError,
    EOFError,
    zipfile.BadZipFile,
    isal_zlib.error,
)

# This much stays in the processor's cache.
_CHUNK = 2**18


def read_into(target: NDArray[Any], path: Path, name: str) -> None:
    """Fill `target`, which may be any view, slice by slice. Raises one of `DAMAGE`."""
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
        stream: Any = (
            _Inflating(archive, entry) if entry.compress_type == zipfile.ZIP_DEFLATED else archive.open(entry)
        )
        np.lib.format.read_magic(stream)
        shape, is_reversed, dtype = np.lib.format.read_array_header_1_0(stream)
        if shape != target.shape or dtype.kind != "f":
            raise ValueError(f"it has {dtype} in the shape {shape}, where {target.shape} is expected")
        target = target.T if is_reversed else target
        for index in np.ndindex(target.shape[:-2]):
            content = stream.read(math.prod(target.shape[-2:]) * dtype.itemsize)
            target[index] = np.frombuffer(content, dtype).reshape(target.shape[-2:])


class _Inflating:
    """zipfile cannot be given ISA-L, so the entry is taken as it is stored."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        stored = copy.copy(entry)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, entry.compress_size
        del stored.CRC
        self._stored: IO[bytes] = archive.open(stored)
        self._inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
        self._entry, self._size, self._checksum = entry, 0, 0

    def read(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            more = self._stored.read(_CHUNK) if self._inflater.needs_input else b""
            part = self._inflater.decompress(more, size - len(content))
            if not (more or part) and self._inflater.needs_input:
                raise EOFError("it ends early")
            content += part
        self._size, self._checksum = self._size + size, isal_zlib.crc32(content, self._checksum)
        if self._size == self._entry.file_size and self._checksum != self._entry.CRC:
            raise ValueError("its checksum is wrong")
        return content
