"""SwinUNETR's padding, shifting and cutting of a grid into windows, as one reordering of its voxels."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]


class Windows(NamedTuple):
    """Slots are ordered by window, sample and position. Voxels are ordered by sample and position.

    Only the last window along a shifted axis wraps around. So there are at most eight kinds of window, and
    those of one kind are consecutive.
    """

    voxel_of_slot: Tensor
    """Padding is the voxel after the last."""
    slot_of_voxel: Tensor
    counts: list[int]
    """The number of windows of each kind, over all samples."""
    regions: Tensor
    """(window, position) integers, which differ for voxels that only the shift brought together."""


def get_windows(batch_size: int, grid: Shape, window: Shape, shift: Shape, device: torch.device) -> Windows:
    build = _build_windows if torch.compiler.is_compiling() else _build_cached_windows
    return build(batch_size, grid, window, shift, device)


def _build_windows(
    batch_size: int, grid: Shape, window: Shape, shift: Shape, device: torch.device
) -> Windows:
    voxel_count = batch_size * math.prod(grid)
    padding = [n for side, size in zip(grid[::-1], window[::-1], strict=True) for n in (0, -side % size)]
    indices = functional.pad(
        torch.arange(voxel_count, device=device).view(-1, *grid), padding, value=voxel_count
    )
    indices = indices.roll([-step for step in shift], (1, 2, 3))
    for axis in (2, 1, 0):
        indices = indices.unflatten(axis + 1, (-1, window[axis]))
    indices = indices.permute(1, 3, 5, 0, 2, 4, 6)

    kinds_by_axis = []
    for size, step in zip(window, shift, strict=True):
        wrapped = torch.arange(size, device=device) >= size - step
        whole = torch.zeros_like(wrapped)
        kinds_by_axis.append(
            [(slice(-1), whole), (slice(-1, None), wrapped)] if step else [(slice(None), whole)]
        )
    groups, regions = [], []
    for (depths, in_depth), (heights, in_height), (widths, in_width) in itertools.product(*kinds_by_axis):
        groups.append(indices[depths, heights, widths].reshape(-1, math.prod(window)))
        region = (4 * in_depth[:, None, None] + 2 * in_height[:, None] + in_width).flatten()
        regions.append(region.int().expand_as(groups[-1]))
    order = torch.cat(groups).flatten()
    slots = order.new_empty(voxel_count + 1).scatter(0, order, torch.arange(len(order), device=device))
    return Windows(order, slots[:voxel_count], [len(group) for group in groups], torch.cat(regions))


# Inference-mode tensors could not serve training later. Nothing is evicted, since a CUDA graph may read it.
_build_cached_windows = functools.cache(torch.inference_mode(False)(_build_windows))


def reorder_rows(rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """Return `rows[index]`, with zeros for padding. The gradient is a gather by `inverse`."""
    result: Tensor = _Reorder.apply(rows, index, inverse)
    return result


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _gather_rows(rows, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather_rows(gradient, *ctx.saved_tensors), None, None


def _gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    padded = torch.cat([rows, torch.zeros_like(rows[:1])]) if len(index) > len(rows) else rows
    return padded.index_select(0, index)
