"""Reading NRRD, MetaImage and Analyze files through SimpleITK."""

import os
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import InputError

IMAGE_IO_BY_SUFFIX = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".hdr": "NiftiImageIO",
}
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# A header that declares compression, up to the first byte of the compressed voxels in the same file.
_COMPRESSED_HEADER = re.compile(
    rb"NRRD(?:.+\n)*?encoding: gz(?:ip)?\r?\n(?:[^\r\n].*\n)*\r?\n(?=\x1f\x8b)"
    rb"|(?:.+\n)*?CompressedData = True\r?\n(?:.+\n)*?ElementDataFile = LOCAL\r?\n"
)
_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile =) *([^\r\n]+)", re.MULTILINE)
_MAX_HEADER_BYTES, _CHUNK_BYTES = 2**20, 2**14
# ITK's NRRD library keeps its error messages in global state.
_READER_LOCK = threading.Lock()


class Segment(NamedTuple):
    """A segment of a 3D Slicer segmentation: the voxels of `layer` that equal `value`."""

    name: str
    layer: int
    value: int


def read_itk_header(path: Path) -> Any:
    """Return a NIfTI header with the file's shape and RAS geometry. Components become the fourth axis."""
    with _open_reader(path) as reader:
        size, dimension = reader.GetSize(), reader.GetDimension()
    header: Any = nibabel.Nifti1Header()
    component_count = reader.GetNumberOfComponents()
    header.set_data_shape((*size, component_count) if component_count > 1 else size)
    header.set_xyzt_units("mm")
    # ITK substitutes the identity for an NRRD file that names no anatomical space.
    is_nrrd = reader.GetImageIO() == "NrrdImageIO"
    if dimension >= 3 and (not is_nrrd or reader.HasMetaDataKey("NRRD_space")):
        affine = np.eye(4)
        directions = np.reshape(reader.GetDirection(), (dimension, dimension))
        affine[:3, :3] = (directions * reader.GetSpacing())[:3, :3]
        affine[:3, 3] = reader.GetOrigin()[:3]
        header.set_sform(_LPS_TO_RAS @ affine, code="scanner")
        header.set_qform(_LPS_TO_RAS @ affine, code="scanner")
    return header


def read_itk_voxels(path: Path) -> NDArray[Any]:
    """Return the voxels with the shape (x, y, z, frames)."""
    import SimpleITK

    _verify_checksum(path)
    with _open_reader(path) as reader:
        image = reader.Execute()
    voxels = SimpleITK.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    return np.asfortranarray(voxels.T).reshape((*image.GetSize()[:3], -1), order="F")


def read_itk_segments(path: Path) -> list[Segment]:
    """Return the segments that an NRRD header lists, which are none unless 3D Slicer wrote it."""
    with _open_reader(path) as reader:
        fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    indices = [int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    # Before Slicer 4.11, each segment had its own layer and the value 1.
    return [
        Segment(
            fields[f"Segment{index}_Name"],
            int(fields.get(f"Segment{index}_Layer", index)),
            int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        for index in indices
    ]


def list_detached_files(path: Path) -> list[Path]:
    """Return the data file that a `.nhdr` or `.mhd` header names, if it exists."""
    with path.open("rb") as stream:
        names = _DATA_FILE.findall(stream.read(_MAX_HEADER_BYTES))
    return [file for name in names if (file := path.parent / os.fsdecode(name)).is_file()]


def _verify_checksum(path: Path) -> None:
    """Decompress to the end of the stream, since ITK returns damaged voxels without testing the checksum."""
    with path.open("rb") as stream:
        if not (header := _COMPRESSED_HEADER.match(stream.read(_MAX_HEADER_BYTES))):
            return
        stream.seek(header.end())
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # accepts gzip and zlib
        while not decompressor.eof:
            if not (chunk := stream.read(_CHUNK_BYTES)):
                raise EOFError("its compressed voxels end early")
            decompressor.decompress(chunk)


@contextmanager
def _open_reader(path: Path) -> Iterator[Any]:
    import SimpleITK  # slow to import, and NIfTI files do not need it

    path.open("rb").close()  # ITK reports a missing file like a damaged one
    if re.search("[\ud800-\udfff]", str(path)):
        raise InputError.at(path, "has a path that is not UTF-8, which SimpleITK cannot open", "Rename it")
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(IMAGE_IO_BY_SUFFIX[path.suffix.lower()])
    reader.SetFileName(str(path))
    with _READER_LOCK:
        try:
            reader.ReadImageInformation()
            yield reader
        except RuntimeError as error:
            # The message starts with a source location. A last line of "Reason:" holds an unrelated errno.
            lines = [line for line in str(error).splitlines() if line and not line.startswith("Reason:")]
            raise ValueError(lines[-1].rpartition("): ")[2]) from None
