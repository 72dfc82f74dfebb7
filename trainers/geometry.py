"""Cutting a patch out of a case, straight or turned and scaled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nnunet_ext.trainers.case_store import Scan
from nnunet_ext.trainers.sampling import Voxel

Matrix = NDArray[np.float64]

OUTSIDE = -1
# Bounds the memory that a data set with many labels needs.
LABELS_AT_ONCE = 8


@dataclass(frozen=True)
class Placement:
    """A patch in the middle of a window on a case. As in nnU-Net, it sees nothing beyond the window."""

    shape: Voxel
    patch: Voxel
    window: Voxel
    corner: Voxel
    warp: Matrix | None
    """Takes a step in the patch to a step in the case."""

    @property
    def _start(self) -> Voxel:
        return self.corner + self.window // 2 - self.patch // 2

    @property
    def _centre(self) -> Matrix:
        return self.corner + (self.window - 1) / 2

    @cached_property
    def box(self) -> list[slice]:
        """The part of the case that the patch draws on."""
        low, high = self._start, self._start + self.patch
        if self.warp is not None:
            reach = np.abs(self.warp) @ (self.patch - 1) / 2
            low = np.maximum(np.floor(self._centre - reach).astype(int), self.corner)
            high = np.minimum(np.ceil(self._centre + reach).astype(int) + 1, self.corner + self.window)
        return list(map(slice, np.maximum(low, 0).tolist(), np.minimum(high, self.shape).tolist()))

    def cut(self, boxed: Scan, labels: Sequence[int]) -> Scan:
        """A new patch, in float32, from what lies in `box`."""
        if self.warp is not None:
            grid = self._grid(self.warp, boxed.image.device)
            return Scan(_resampled(boxed.image, grid), _resampled_mask(boxed.mask, grid, labels))
        patch = self.patch.tolist()
        scan = Scan(
            boxed.image.new_zeros((len(boxed.image), *patch), dtype=torch.float32),
            boxed.mask.new_full((1, *patch), OUTSIDE),
        )
        starts = zip(self.box, self._start.tolist(), strict=True)
        filled = (slice(None), *(slice(side.start - start, side.stop - start) for side, start in starts))
        scan.image[filled], scan.mask[filled] = boxed
        return scan

    def _grid(self, warp: Matrix, device: torch.device) -> Tensor:
        """It is built from plain numbers, because sending a matrix to a GPU would wait for its queue."""
        z, y, x = (torch.arange(side, device=device) - (side - 1) / 2 for side in self.patch.tolist())
        coordinates = []
        for row, centre, side in zip(warp, self._centre, self.box, strict=True):
            # The box's outer faces are at -1 and 1.
            half = (side.stop - side.start) / 2
            a, b, c, offset = (np.append(row, centre + 0.5 - side.start - half) / half).tolist()
            coordinates.append((a * z + offset)[:, None, None] + (b * y)[:, None] + c * x)
        return torch.stack(coordinates[::-1], dim=-1)


def _resampled(values: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(values[None].float(), grid[None], align_corners=False)[0]


def _resampled_mask(mask: Tensor, grid: Tensor, labels: Sequence[int]) -> Tensor:
    """Each voxel takes the label with the largest share of it. What no label covers is the outside's."""
    winner = mask.new_full(grid.shape[:-1], OUTSIDE)
    largest, uncovered = grid.new_zeros(winner.shape), grid.new_ones(winner.shape)
    for first in range(0, len(labels), LABELS_AT_ONCE):
        group = labels[first : first + LABELS_AT_ONCE]
        shares = _resampled(torch.cat([mask == label for label in group]), grid)
        for label, share in zip(group, shares, strict=True):
            winner.masked_fill_(share > largest, label)
            largest = torch.maximum(largest, share)
        uncovered -= shares.sum(0)
    return winner.masked_fill_(uncovered > largest, OUTSIDE)[None]
