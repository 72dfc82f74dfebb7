"""One region of one mask, in the pieces that BraTS scores: components, grouped by dilation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.surfaces import Spacing, Surface, surface_of
from nnunet_ext.morphology import Box, bounding_box, dilated, grown

Integers = NDArray[np.int64]


@dataclass
class Numbered:
    """Parts of a mask, numbered from 1. Arrays cover only `box`, since a tumour fills little of its scan."""

    box: Box
    mask: NDArray[np.bool_]
    reach: NDArray[Any]
    """Each part's number, in its own voxels and in those of its dilation."""
    count: int


class Pieces(Numbered):
    """Numbered in the order in which a C-order scan meets their dilations."""

    def __init__(self, mask: NDArray[np.bool_], origin: Sequence[int], steps: int, spacing: Spacing) -> None:
        box = grown(bounding_box(mask), steps, mask.shape)
        in_scan = tuple(slice(s.start + at, s.stop + at) for s, at in zip(box, origin, strict=True))
        mask = np.ascontiguousarray(mask[box])
        reach, count = cc3d.connected_components(dilated(mask, steps), connectivity=26, return_N=True)
        super().__init__(in_scan, mask, reach, count)
        self.spacing = spacing
        self.sizes: Integers = np.bincount(self.reach[mask], minlength=count + 1)

    def middle(self, numbers: Sequence[int]) -> tuple[int, int, int]:
        """The voxel at the middle of the box around these pieces."""
        corners = [limits[number - 1] for limits in self._extents for number in numbers]
        x, y, z = ((min(axis) + max(axis) - 1) // 2 for axis in zip(*corners, strict=True))
        return x, y, z

    def surface_of(self, numbers: Sequence[int]) -> Surface:
        """Voxels that share a corner are in one piece, so a piece's surface is a part of the whole's."""
        surface, order, starts = self._numbered_surface
        return surface.part(np.concatenate([order[starts[n] : starts[n + 1]] for n in numbers]))

    @cached_property
    def _extents(self) -> list[list[list[int]]]:
        """The lowest corner of each piece, and the highest."""
        surface, order, starts = self._numbered_surface
        corners = surface.corners.take(order, axis=1)
        return [
            limit.reduceat(corners, starts[1:-1], axis=1).T.tolist() for limit in (np.minimum, np.maximum)
        ]

    @cached_property
    def _numbered_surface(self) -> tuple[Surface, NDArray[np.intp], NDArray[np.intp]]:
        surface, voxels = surface_of(self.mask, [side.start for side in self.box], self.spacing)
        numbers = self.reach.ravel()[voxels]
        order = np.argsort(numbers, kind="stable")
        return surface, order, np.searchsorted(numbers[order], np.arange(self.count + 2))

    def meetings(self, other: Numbered, within: NDArray[np.bool_] | None = None) -> Integers:
        """Three rows: own piece, `other`'s part, and its voxels in our reach, or in that much `within`."""
        starts = [max(a.start, b.start) for a, b in zip(self.box, other.box, strict=True)]
        stops = [
            max(min(a.stop, b.stop), start) for a, b, start in zip(self.box, other.box, starts, strict=True)
        ]
        ours, theirs = (
            tuple(
                slice(start - s.start, stop - s.start)
                for start, stop, s in zip(starts, stops, box, strict=True)
            )
            for box in (self.box, other.box)
        )
        shared = other.mask[theirs] & (self.reach[ours] != 0 if within is None else within[ours])
        keys = self.reach[ours][shared].astype(np.int64) * (other.count + 1) + other.reach[theirs][shared]
        pairs, counts = np.unique(keys, return_counts=True)
        return np.array([*np.divmod(pairs, other.count + 1), counts])
