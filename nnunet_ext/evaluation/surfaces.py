"""The 95th-percentile Hausdorff distance between surfaces, in DeepMind's definition, which BraTS uses.

A surface is the voxel corners that have both mask and background around them, each weighted by its
marching-cubes area.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

Spacing = tuple[float, ...]

TAIL = 0.05
# Corners in one cube of this side share a first guess at their nearest neighbour.
_CELL = 6
# A sample of a surface has one corner in this many.
_SAMPLE_STEP = 32
# Looking around on the grid ends this many voxels out, or once a search of the tree would be cheaper.
_REACH, _LOOKS_PER_CORNER = 6, 40
# A corner's code has one bit for each voxel around it. For each code, the place of one voxel that is set.
_SET_VOXEL = np.array([np.unravel_index(min(8 - code.bit_length(), 7), (2, 2, 2)) for code in range(256)]) - 1
_areas_by_code = lru_cache(maxsize=64)(create_table_neighbour_code_to_surface_area)


@dataclass(frozen=True, eq=False)
class Surface:
    corners: NDArray[np.intp]
    """Three rows. Corner (i, j, k) lies between the voxels (i - 1, j - 1, k - 1) and (i, j, k)."""
    areas: NDArray[np.float64]
    spacing: Spacing

    def __len__(self) -> int:
        return len(self.areas)

    def part(self, indices: NDArray[np.intp]) -> "Surface":
        if len(indices) == len(self):
            return self  # with its tree, if that is built
        return Surface(self.corners.take(indices, axis=1), self.areas[indices], self.spacing)

    @cached_property
    def points(self) -> NDArray[np.float64]:
        return np.stack([row * side for row, side in zip(self.corners, self.spacing, strict=True)], axis=1)

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points, leafsize=48, compact_nodes=False, balanced_tree=False)


def surface_of(
    mask: NDArray[np.bool_], origin: Sequence[int], spacing: Spacing
) -> tuple[Surface, NDArray[np.intp]]:
    """The surface of a mask whose first voxel is at `origin`, and a voxel at each corner, as a flat index."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:-1] * np.uint8(16) + codes[1:]
    codes = codes[:, :-1] * np.uint8(4) + codes[:, 1:]
    codes = codes[:, :, :-1] * np.uint8(2) + codes[:, :, 1:]
    mixed = np.flatnonzero(codes + np.uint8(1) > 1)  # 255 wraps around to 0
    found = codes.ravel()[mixed]
    corners = np.array(np.unravel_index(mixed, codes.shape))
    voxels = _flat(corners, mask.shape) + _flat(_SET_VOXEL.T, mask.shape)[found]
    return Surface(corners + np.array(origin)[:, None], _areas_by_code(spacing)[found], spacing), voxels


def hd95(first: Surface, second: Surface) -> float:
    """In mm. Neither surface may be empty."""
    return _directed(second, first, at_least=_directed(first, second, at_least=0.0))


def _directed(source: Surface, target: Surface, at_least: float) -> float:
    """The distance within which 95% of `source`'s area finds `target`, or `at_least` if that is more."""
    tail_area = TAIL * source.areas.sum()
    # A far speck in one direction makes the other moot, and a sample of `target` is enough to show that.
    if at_least > _REACH * min(source.spacing):
        sample = target.part(np.arange(0, len(target), _SAMPLE_STEP))
        if source.areas[_upper_bounds(source, sample) > at_least].sum() <= tail_area:
            return at_least
    radius, beyond = _look_around(source, target, tail_area)
    if beyond.areas.sum() <= tail_area:
        return max(radius, at_least)
    return _search_tail(beyond, target, tail_area, at_least)


def _look_around(source: Surface, target: Surface, tail_area: float) -> tuple[float, Surface]:
    """Look for `target` on the grid, ever farther from each corner. That settles a good prediction.

    Returns the radius reached, and the corners that found nothing within it.
    """
    origin = np.minimum(source.corners.min(axis=1), target.corners.min(axis=1))[:, None] - _REACH
    shape = np.maximum(source.corners.max(axis=1), target.corners.max(axis=1)) - origin[:, 0] + _REACH + 1
    occupied = np.zeros(shape.prod(), bool)
    occupied[_flat(target.corners - origin, shape)] = True
    places, left = _flat(source.corners - origin, shape), np.arange(len(source))
    radius, looks = 0.0, _LOOKS_PER_CORNER * len(source)
    for next_radius, offsets in _shells(source.spacing):
        looks -= len(left) * offsets.shape[1]
        if looks < 0 or source.areas[left].sum() <= tail_area:
            break
        missed = np.flatnonzero(~occupied.take(_flat(offsets, shape)[:, None] + places).any(axis=0))
        radius, places, left = next_radius, places[missed], left[missed]
    return radius, source.part(left)


@lru_cache(maxsize=64)
def _shells(spacing: Spacing) -> list[tuple[float, NDArray[np.intp]]]:
    """Offsets on the grid, grouped by their length, shortest first."""
    offsets = np.indices([2 * _REACH + 1] * 3).reshape(3, -1) - _REACH
    lengths = np.linalg.norm(offsets.T * spacing, axis=1).round(12)
    radii = np.unique(lengths[lengths <= _REACH * min(spacing)])
    return [(radius, offsets[:, lengths == radius]) for radius in radii.tolist()]


def _search_tail(source: Surface, target: Surface, tail_area: float, at_least: float) -> float:
    """The distance that just `tail_area` of `source` exceeds.

    Corners are searched in the order of a cheap upper bound, until no bound is left above the result.
    """
    bounds = _upper_bounds(source, target)
    pending = np.argsort(-bounds)
    in_tail = int(np.searchsorted(source.areas[pending].cumsum(), tail_area, side="right"))
    ceiling = bounds[pending[min(in_tail, len(source) - 1)]]
    if ceiling <= at_least:
        return at_least
    distances, result = np.empty(0), at_least
    while (done := len(distances)) < len(source) and bounds[pending[done]] > result:
        batch = pending[done : done + max(done // 3, in_tail + 200 - done)]
        batch.sort()  # in their stored order, consecutive corners walk the same branches of the tree
        # Beyond the ceiling a corner is surely in the tail, and its exact distance does not matter.
        found = target.tree.query(source.points[batch], distance_upper_bound=ceiling + 1e-6)[0]
        distances = np.append(distances, found)
        farthest = np.argsort(-distances)
        beyond = int(np.searchsorted(source.areas[pending[farthest]].cumsum(), tail_area, side="right"))
        result = max(result, float(min(distances[farthest[min(beyond, len(farthest) - 1)]], ceiling)))
    return result


def _upper_bounds(source: Surface, target: Surface) -> NDArray[np.float64]:
    """Each corner's distance to some corner of `target`: the one nearest to another corner of its cell."""
    cells = source.corners // _CELL
    cells -= cells.min(axis=1, keepdims=True)
    shape = cells.max(axis=1) + 1
    keys = _flat(cells, shape)
    in_cell = np.empty(shape.prod(), np.intp)
    in_cell[keys] = np.arange(len(source))
    delegates = np.flatnonzero(in_cell[keys] == np.arange(len(source)))
    in_cell[keys[delegates]] = target.tree.query(source.points[delegates], eps=0.1)[1]
    offsets = source.points - target.points.take(in_cell[keys], axis=0)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", offsets, offsets)))


def _flat(indices: NDArray[np.intp], shape: Any) -> NDArray[np.intp]:
    """As `ravel_multi_index`, but for negative offsets too."""
    return np.asarray((indices[0] * shape[1] + indices[1]) * shape[2] + indices[2])
