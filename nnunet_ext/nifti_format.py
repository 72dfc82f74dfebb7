"""Reading the headers and voxels of NIfTI files and `.hdr/.img` pairs."""

import math
import re
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from nnunet_ext.itk_formats import IMAGE_IO_BY_SUFFIX

# The upper bound of the DEFLATE format.
_MAX_COMPRESSION_RATIO = 1032
_PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
# gzip copies what it reads, and this many bytes stay in the processor's cache.
_CHUNK = 2**18


def list_pair_files(path: Path) -> list[Path]:
    """Return the header file and the data file of a `.hdr/.img` pair, or else `path` alone."""
    if not (match := _PAIR_SUFFIX.search(path.name)):
        return [path]

    def find_file(suffix: str) -> Path:
        spellings = (suffix, suffix.upper(), suffix.title(), f"{suffix}.gz", f"{suffix}.gz".upper())
        candidates = [path.with_name(path.name[: match.start()] + spelling) for spelling in spellings]
        is_given = suffix == f".{match[1].lower()}"
        return path if is_given else next(filter(Path.exists, candidates), candidates[0])

    return [find_file(".hdr"), find_file(".img")]


def read_nifti_header(path: Path) -> Any:
    """Return None for a format that SimpleITK reads. `nibabel.load` would reject a suffix in mixed case."""
    header_path = list_pair_files(path)[0]
    suffix = header_path.suffix.lower()
    if suffix in IMAGE_IO_BY_SUFFIX and suffix != ".hdr":
        return None
    with _open_stream(header_path) as stream:
        block = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr])
    if suffix != ".hdr":
        raise ValueError("it has no NIfTI header")
    return None


def read_nifti_voxels(volume_path: Path, header: Any) -> NDArray[Any]:
    """Return the unscaled voxels that `header` describes, as a flat array."""
    *header_paths, path = list_pair_files(volume_path)
    offset = max(header.get_data_offset(), 0 if header_paths else header.single_vox_offset)
    byte_count = require_voxel_bytes(header, path, offset)
    # NumPy's memory comes in huge pages, so this takes under half the time of nibabel's own read.
    content = np.empty(byte_count, np.uint8)
    with _open_stream(path) as stream:
        stream.seek(offset)
        size = sum(stream.readinto(content[start:][:_CHUNK]) for start in range(0, byte_count, _CHUNK))
        if size < byte_count:
            raise EOFError(f"{byte_count - size:,} bytes are missing")
        stream.read(1)  # gzip tests its checksum only on reaching the end
    return np.asarray(content.view(header.get_data_dtype()))


def require_voxel_bytes(header: Any, path: Path, offset: int) -> int:
    """Return the size of the voxels that `header` describes. Raises EOFError if `path` cannot hold them."""
    byte_count: int = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
    file_size = path.stat().st_size
    if offset + byte_count > file_size * (_MAX_COMPRESSION_RATIO if is_compressed(path) else 1):
        raise EOFError(f"its header claims {byte_count:,} bytes of voxels in a file of {file_size:,} bytes")
    return byte_count


def _open_stream(path: Path) -> Any:
    return igzip.open(path, "rb") if is_compressed(path) else path.open("rb")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
