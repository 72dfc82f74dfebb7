"""The one reader and the one writer of volumes. Voxels always travel with their geometry."""

import itertools
import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel import orientations
from nibabel.affines import apply_affine
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling
from numpy.typing import ArrayLike, NDArray

from nnunet_ext.errors import InputError, first_line
from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.itk_formats import (
    Segment,
    list_detached_files,
    read_itk_header,
    read_itk_segments,
    read_itk_voxels,
)
from nnunet_ext.nifti_format import list_pair_files, read_nifti_header, read_nifti_voxels, require_voxel_bytes
from nnunet_ext.storage import PathLike

log = logging.getLogger(__name__)

# Over ten times the largest native BraTS grid, 512 x 512 x 176.
MAX_VOXELS = 2**29
# Grids whose corners are this close, in voxels, differ only by rounding in a header.
GRID_TOLERANCE = 0.3
# A header in the wrong unit is off by a factor of 1,000, and so falls outside these limits.
MIN_SPACING_MM, MAX_FIELD_OF_VIEW_MM = 0.02, 2000
# By the spatial code in the low three bits of `xyzt_units`. Any other code is read as mm.
_UNITS = {1: ("metres", 1000.0), 3: ("micrometres", 0.001)}

_DAMAGE: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    HeaderDataError,
    zlib.error,
    isal_zlib.error,
)


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the voxels of the file `path` lie in the world, in mm."""

    path: Path
    header: Any

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.header.get_data_shape()[:3])

    @cached_property
    def affine(self) -> NDArray[np.float64]:
        return self._scale_to_mm(self.header.get_best_affine())

    @cached_property
    def unit(self) -> tuple[str, float]:
        """The name of the header's spatial unit, and its length in mm."""
        return _UNITS.get(int(self.header["xyzt_units"]) & 7, ("mm", 1.0))

    @cached_property
    def form_conflict_mm(self) -> float:
        """The largest distance between the qform and the sform, or 0 if they agree or only one is usable."""
        if not (self.header["qform_code"] and self.header["sform_code"]):
            return 0.0
        try:
            distance = self.measure_distance(self._scale_to_mm(self.header.get_qform()))
        except (ValueError, HeaderDataError):
            return 0.0
        return distance if distance > self.tolerance_mm else 0.0

    @property
    def tolerance_mm(self) -> float:
        return float(GRID_TOLERANCE * self.spacing.min())

    @cached_property
    def spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @cached_property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    def measure_distance(self, affine: NDArray[np.float64]) -> float:
        """Return the largest distance, in mm, by which `affine` would move one of these voxels."""
        corners = list(itertools.product(*((0, size - 1) for size in self.shape)))
        return float(np.linalg.norm(apply_affine(affine - self.affine, corners), axis=1).max())

    def _scale_to_mm(self, affine: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(affine, np.float64) * np.array([[self.unit[1]]] * 3 + [[1.0]])

    def is_stored_as(self, other: "Grid") -> bool:
        """Whether this is a plain 3D file whose header gives exactly `other`'s geometry."""
        return (
            self.header.get_data_shape() == other.shape
            and self.header.get_zooms() == other.header.get_zooms()[:3]
            and np.array_equal(self.affine, other.affine)
            and self.form_conflict_mm == other.form_conflict_mm
        )

    def __str__(self) -> str:
        spacing = "x".join(f"{side:.3g}" for side in self.spacing)
        return f"{'x'.join(map(str, self.shape))} voxels of {spacing} mm"


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels in their file's axis order."""

    data: NDArray[Any]
    grid: Grid

    def on(self, target: Grid) -> "Volume":
        """The same voxels in `target`'s axis order. Nothing is resampled: other differences are errors."""
        source = self.grid
        data, affine = self.reorder_axes(target)
        remedy = "Register or resample it onto that grid, for example with ANTs or SimpleITK"
        if data.shape != target.shape:
            raise InputError.at(source.path, f"has {source}, but {target.path} has {target}", remedy)
        if (offset := target.measure_distance(affine)) > target.tolerance_mm:
            raise InputError.at(source.path, f"lies up to {offset:.1f} mm away from {target.path}", remedy)
        return Volume(data, target)

    def reorder_axes(self, target: Grid) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Return the voxels in the axis order of `target`, and their affine in that order."""
        orientation = orientations.io_orientation(np.linalg.solve(target.affine, self.grid.affine))
        affine = self.grid.affine @ orientations.inv_ornt_aff(orientation, self.grid.shape)
        return orientations.apply_orientation(self.data, orientation), affine


def read_grid(path: PathLike, frames: int = 1) -> Grid:
    """Read just the header of a file that should hold this many 3D volumes."""
    path = Path(path)
    with _reading(path):
        header = read_nifti_header(path) or read_itk_header(list_pair_files(path)[0])
        return _checked(Grid(path, header), frames)


def list_volume_files(path: Path) -> list[Path]:
    """Return every file that the volume at `path` is read from, so that a change to any of them is seen."""
    if path.suffix.lower() not in (".nhdr", ".mhd"):
        return list_pair_files(path)
    try:
        return [path, *list_detached_files(path)]
    except OSError:  # reading the volume reports the cause
        return [path]


def volume_from_array(voxels: ArrayLike, affine: ArrayLike, name: str) -> Volume:
    """`name` stands in for a file's in errors."""
    data, matrix = np.asarray(voxels), np.asarray(affine, np.float64)
    if data.dtype.kind not in "iuf" or matrix.shape != (4, 4):
        cause = f"holds {data.dtype}, with an affine of the shape {matrix.shape}"
        raise InputError.at(name, cause, "Give real numbers, and a 4x4 affine")
    header: Any = nibabel.Nifti1Header()
    header.set_data_shape(data.shape)
    header.set_sform(matrix, code="aligned")
    grid = _checked(Grid(Path(name), header), 1)
    header.set_qform(matrix, code="aligned")
    return Volume(data.reshape(grid.shape), grid)


def _checked(grid: Grid, frames: int) -> Grid:
    path = grid.path
    shape, kind, affine = grid.header.get_data_shape(), grid.header.get_data_dtype().kind, grid.affine
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) != frames:
        wanted = "one 3D volume" if frames == 1 else f"{frames} sequences along the fourth axis"
        raise InputError.at(path, f"has the shape {shape}", f"Save {wanted} in this file")
    if math.prod(shape) > MAX_VOXELS:
        cause = f"claims {grid}, and the limit is {MAX_VOXELS:,} voxels"
        raise InputError.at(path, cause, "Export it again, since its header is probably damaged")
    if kind not in "iuf":
        raise InputError.at(
            path, "holds colours or complex numbers", "Export it with one real number a voxel"
        )
    has_form = grid.header["qform_code"] or grid.header["sform_code"]
    if not (has_form and np.isfinite(affine).all() and grid.voxel_mm3 > 1e-6 * grid.spacing.prod()):
        cause = "has no usable qform, sform or NRRD space, so its orientation is unknown"
        raise InputError.at(path, cause, "Export it again with its geometry")
    field_of_view = grid.spacing * grid.shape
    if grid.spacing.min() < MIN_SPACING_MM or field_of_view.max() > MAX_FIELD_OF_VIEW_MM:
        cause = (
            f"has an impossible field of view of {'x'.join(f'{size:.6g}' for size in field_of_view)} mm "
            f"({grid}), with its header's lengths read as {grid.unit[0]}"
        )
        raise InputError.at(path, cause, "Correct its xyzt_units, or export it again with its spacing in mm")
    return grid


def read_volume(path: PathLike) -> Volume:
    """Read a NIfTI, NRRD, MetaImage or `.hdr/.img` file, with its scale factor applied."""
    return read_frames(path, 1)[0]


def read_frames(path: PathLike, frames: int, *, scaled: bool = True) -> list[Volume]:
    """Read each volume of a 4D file."""
    grid = read_grid(path, frames)
    if grid.form_conflict_mm:
        message = "%s: its qform and sform disagree by up to %.1f mm. The sform is used."
        log.warning(message, grid.path, grid.form_conflict_mm)
    with _reading(grid.path):
        if read_nifti_header(grid.path):
            data = read_nifti_voxels(grid.path, grid.header).reshape((*grid.shape, frames), order="F")
            data = apply_read_scaling(data, *grid.header.get_slope_inter()) if scaled else data
        else:
            data = _read_other_voxels(grid.path)
    return [Volume(data[..., frame], grid) for frame in range(frames)]


def read_segments(path: Path) -> list[Segment]:
    """Return the segments of a 3D Slicer segmentation, or an empty list for any other file."""
    with _reading(path):
        return read_itk_segments(path) if path.suffix.lower() == ".nrrd" else []


def _read_other_voxels(path: Path) -> NDArray[Any]:
    header_path, *data_paths = list_pair_files(path)
    if data_paths:
        # ITK would fill the missing part of a truncated Analyze file with zeros.
        with header_path.open("rb") as stream:
            header = nibabel.AnalyzeHeader.from_fileobj(stream)
        require_voxel_bytes(header, data_paths[0], header.get_data_offset())
        log.warning("%s: Analyze 7.5 does not record left and right reliably. Check its orientation.", path)
    data = read_itk_voxels(header_path)
    if data.dtype.kind not in "iuf":
        raise ValueError(f"it holds {data.dtype}, where real numbers are expected")
    return data


def encode_volume(volume: Volume, slope: float | None = None) -> bytes:
    """The content of a `.nii.gz` file: the grid's header with both forms, and no scaling but `slope`."""
    header = volume.grid.header.copy()
    header.set_data_dtype(volume.data.dtype)
    # The display range describes the image that lent its header.
    header["cal_min"] = header["cal_max"] = 0
    image = _image_class(volume.grid)(volume.data, None, header)
    image.header.set_slope_inter(slope, slope and 0)
    return bytes(igzip.compress(image.to_bytes(), mtime=0))


def write_volume(path: PathLike, volume: Volume) -> None:
    """Write a `.nii.gz` file."""
    with write_atomically(Path(path)) as scratch:
        scratch.write_bytes(encode_volume(volume))


def is_nifti_gz(path: Path) -> bool:
    return path.name.lower().endswith(".nii.gz")


def _image_class(grid: Grid) -> Any:
    return nibabel.Nifti2Image if isinstance(grid.header, nibabel.Nifti2Header) else nibabel.Nifti1Image


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise InputError.at(
            path, f"cannot be opened ({error})", "Check the path and its permissions"
        ) from None
    except MemoryError:
        cause = "does not fit into the available memory"
        raise InputError.at(path, cause, "Check that it is one scan, or allow more memory") from None
    except _DAMAGE as error:
        cause = f"is damaged or not in the format of its suffix ({first_line(error)})"
        raise InputError.at(path, cause, "Download or export it again") from None
