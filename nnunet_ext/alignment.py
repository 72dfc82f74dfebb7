"""Bringing a case's volumes onto one sound grid."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel import spaces
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray

from nnunet_ext.errors import InputError
from nnunet_ext.morphology import bounding_box
from nnunet_ext.volumes import MAX_VOXELS, Grid, Volume

log = logging.getLogger(__name__)

# As cosines of the angle between two axes: what float32 alone explains, and what a rounded header does.
_EXACT, _ROUNDING = 1e-5, 1e-2


def majority_grid(volumes: Sequence[Volume]) -> Grid:
    """The grid that most volumes share, so that the odd one out takes the blame."""
    keys = [(volume.grid.shape, *volume.grid.affine.round(4).flat) for volume in volumes]
    return volumes[keys.index(Counter(keys).most_common(1)[0][0])].grid


def finest_grid(volumes: Sequence[Volume]) -> Grid:
    return min((volume.grid for volume in volumes), key=lambda grid: round(grid.voxel_mm3, 4))


def normalize_grid(grid: Grid, *, resample: bool) -> Grid:
    """Return `grid` as nnU-Net assumes it: in mm, without shear, and with a consistent header."""
    directions = grid.affine[:3, :3] / grid.spacing
    shear = np.abs(directions.T @ directions - np.eye(3)).max()
    _, unit_mm = grid.unit
    if shear <= _EXACT and np.allclose(grid.header.get_zooms()[:3], grid.spacing / unit_mm, rtol=1e-4):
        is_normal = unit_mm == 1 and not grid.form_conflict_mm
        return grid if is_normal else _with_geometry(grid, grid.shape, grid.affine)
    if shear <= _ROUNDING:
        log.info("%s: rounding errors in its header are repaired in the copy.", grid.path)
        left, _, right = np.linalg.svd(directions)
        affine = grid.affine.copy()
        affine[:3, :3] = left @ right * grid.spacing
        return _with_geometry(grid, grid.shape, affine)
    if not resample:
        cause = f"is sheared by {math.degrees(math.asin(min(shear, 1))):.1f} degrees"
        raise InputError.at(grid.path, cause, "Pass --resample, or export it without gantry tilt")
    shape, affine = spaces.vox2out_vox((grid.shape, grid.affine), [grid.spacing.min()] * 3)
    if math.prod(shape) > MAX_VOXELS:
        raise InputError.at(grid.path, "is too large once its shear is undone", "Resample it more coarsely")
    return _with_geometry(grid, shape, affine)


def resampled(volume: Volume, target: Grid, *, is_mask: bool) -> Volume:
    """Linear for images and nearest-neighbour for masks, trusting both headers."""
    from scipy import ndimage  # slow to import, and seldom needed

    to_source = np.linalg.solve(volume.grid.affine, target.affine)
    kind: Any = np.uint8 if is_mask else np.float32
    output = np.empty(target.shape, kind, order="F")
    data = volume.data.astype(kind, copy=False)
    ndimage.affine_transform(data, to_source, output=output, order=0 if is_mask else 1, mode="grid-constant")
    return Volume(output, target)


def pad_cropped_mask(mask: Volume, target: Grid) -> Volume:
    """Return `mask` zero-padded to `target` if its voxels are a box of that grid's, or else unchanged."""
    data, affine = mask.reorder_axes(target)
    start = np.linalg.solve(target.affine, affine)[:3, 3].round().astype(int)
    stop = start + data.shape
    # An array that was cropped without updating its affine still has the full grid's origin.
    has_same_origin = np.linalg.norm((mask.grid.affine - target.affine)[:3, 3]) <= target.tolerance_mm
    if data.shape == target.shape or has_same_origin or (start < 0).any() or (stop > target.shape).any():
        return mask
    if _select_box(target, start, stop).measure_distance(affine) > target.tolerance_mm:
        return mask
    padded = np.zeros(target.shape, data.dtype, order="F")
    padded[tuple(map(slice, start, stop))] = data
    return Volume(padded, replace(target, path=mask.grid.path))


def extend_grid(grid: Grid, image: Volume) -> Grid:
    """Return `grid` with as many more voxels as it needs to cover the non-zero voxels of `image`."""
    corners = list(itertools.product(*((span.start, span.stop - 1) for span in bounding_box(image.data))))
    indices = apply_affine(np.linalg.solve(grid.affine, image.grid.affine), corners).round().astype(int)
    start, stop = np.minimum(indices.min(axis=0), 0), np.maximum(indices.max(axis=0) + 1, grid.shape)
    if math.prod((stop - start).tolist()) > MAX_VOXELS:
        cause = f"would exceed {MAX_VOXELS:,} voxels if it covered {image.grid.path}"
        raise InputError.at(grid.path, cause, "Export it on the grid of that image")
    return grid if tuple(stop - start) == grid.shape else _select_box(grid, start, stop)


def _select_box(grid: Grid, start: NDArray[Any], stop: NDArray[Any]) -> Grid:
    return _with_geometry(grid, (stop - start).tolist(), grid.affine @ from_matvec(np.eye(3), start))


def _with_geometry(grid: Grid, shape: Sequence[int], affine: NDArray[np.float64]) -> Grid:
    header = grid.header.copy()
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    header.set_qform(affine, code=int(header["qform_code"]) or "aligned")
    header.set_sform(affine, code=int(header["sform_code"]) or "aligned")
    return Grid(grid.path, header)
