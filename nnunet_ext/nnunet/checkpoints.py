"""Reading checkpoints without running any code that they hold."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_ext.errors import InputError

# The training log in a checkpoint holds NumPy scalars, whose maker NumPy 2 has moved.
_NUMPY_SCALARS: list[Any] = [
    *((np.float32(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int64")),
]
_READ_ERRORS = (
    OSError,
    RuntimeError,
    EOFError,
    TypeError,
    ValueError,
    LookupError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_checkpoint(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """With `lazily` only the tensors that are used are read, and the file must outlast them."""
    try:
        if is_archive := zipfile.is_zipfile(path):
            _verify_checksums(path)
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and is_archive))
    except pickle.UnpicklingError:
        cause = "is not a checkpoint of plain tensors and numbers, and reading it could run code"
        raise InputError.at(
            path, cause, "If you trust it, load it yourself and save just its weights"
        ) from None
    except _READ_ERRORS as error:
        cause = f"cannot be read as a checkpoint ({str(error).partition('. ')[0]})"
        raise InputError.at(path, cause, "Check the path, or copy the file again") from None


def _verify_checksums(path: Path) -> None:
    """Test the CRC-32 of each record, which `torch.load` does not."""
    with zipfile.ZipFile(path) as archive:
        # torch can be told to save without checksums, and then writes 0 for all of them.
        if any(entry.CRC for entry in archive.infolist()) and (record := archive.testzip()):
            raise InputError.at(
                path, f"is damaged: its record {record} fails the CRC check", "Copy the file again"
            )
