"""A lesion on cubic voxels: pyradiomics' grid and cubic B-spline, computed around the lesion alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.morphology import Box, bounding_box, grown
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.radiomics.lesions import Lesion, NoLesion, require_shape

# A voxel's pull on a cubic spline shrinks 3.7 times with each step, to 1e-11 at this distance.
_REACH = 20
# A box of 400 mm a side at 1 mm. A larger one comes from a header in other units.
MAX_LESION_VOXELS = 2**26


@dataclass(frozen=True, eq=False)
class Resampling:
    spacing: Floats
    inside: NDArray[np.bool_]
    window: Box
    weights: list[Floats]
    """For each axis, each new voxel's share of each old one in the window."""

    @classmethod
    def of(cls, lesion: Lesion, side: float | None) -> Self | None:
        """None if the voxels can stay as they are. A lesion in one slice keeps that slice's thickness."""
        spacing = np.where(np.array(lesion.inside.shape) > 1, side or lesion.spacing, lesion.spacing)
        if np.allclose(lesion.spacing, spacing):
            return None
        steps = spacing / lesion.spacing
        if lesion.inside.size / steps.prod() > MAX_LESION_VOXELS:
            raise NoLesion("too large to resample")
        places = [_places(span, step) for span, step in zip(lesion.box, steps, strict=True)]
        nearest = [_nearest(along) - span.start for along, span in zip(places, lesion.box, strict=True)]
        inside = lesion.inside[np.ix_(*nearest)]
        require_shape(inside)
        box, window = bounding_box(inside), grown(lesion.box, _REACH, lesion.scan_shape)
        weights = [
            _spline_weights(along[kept] - span.start, span.stop - span.start)
            for along, kept, span in zip(places, box, window, strict=True)
        ]
        return cls(spacing, inside[box], window, weights)

    def values(self, scan: NDArray[Any]) -> Floats:
        across, rows, columns = self.weights
        # Slice by slice, the work stays in the processor's cache, and fine pixels are the first to shrink.
        slices = [rows @ (plane.astype(np.float64) @ columns.T) for plane in scan[self.window]]
        return np.tensordot(across, slices, 1)[self.inside]


def _places(span: slice, step: float) -> Floats:
    """The centres of the new voxels within `span`, in old voxels. Both grids start at the scan's corner."""
    places = (np.arange(int(span.start / step), int(span.stop / step) + 1) + 0.5) * step - 0.5
    nearest = _nearest(places)
    return np.asarray(places[(span.start <= nearest) & (nearest < span.stop)])


def _nearest(places: Floats) -> NDArray[np.intp]:
    """A place halfway between two voxels takes the later one, despite rounding errors."""
    return np.floor(places + (0.5 + 1e-9)).astype(np.intp)


def _spline_weights(places: Floats, length: int) -> Floats:
    """From `length` values, mirrored at both ends, to their interpolating spline at `places`."""

    def basis(at: Floats) -> Floats:
        knots = np.floor(at).astype(np.intp)[:, None] + np.arange(-1, 3)
        distance = np.abs(at[:, None] - knots)
        heights = ((2 - distance) ** 3 - 4 * (1 - distance).clip(0) ** 3) / 6
        period = max(2 * length - 2, 1)
        matrix = np.zeros((len(at), length))
        np.add.at(matrix, (np.arange(len(at))[:, None], np.minimum(knots % period, -knots % period)), heights)
        return matrix

    return np.asarray(np.linalg.solve(basis(np.arange(length, dtype=np.float64)).T, basis(places).T).T)
