"""Depthwise convolution of (batch, depth, height, width, channel) tensors, and its weight gradient."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.kernels.launch import Tuning, ceil_div, choose_block, launch_kernel

# About this many programs saturate a large GPU.
MIN_PROGRAM_COUNT = 1024
MAX_PLANE_COUNT = 32
# Blocks are rectangles within a plane, so that most neighbours are already in the L1 cache.
BLOCK_WIDTH = 8
# Each block is a number of elements.
SWEEP_TUNING = Tuning((2048,))
RESAMPLE_TUNING = Tuning((2048,))
CORRELATE_TUNING = Tuning((2048,))


def convolve(tokens: Tensor, weight: Tensor, grid: Sequence[int], stride: int, transposed: bool) -> Tensor:
    """Return the convolution on the spatial `grid`, with a padding of half the kernel and no bias."""
    batch_size, *input_grid, channel_count = tokens.shape
    kernel_size, (depth, height, width) = weight.shape[2], grid
    taps = weight.new_empty(kernel_size**3, channel_count, dtype=torch.float32).copy_(weight.flatten(1).T)
    taps = taps.flip(0) if transposed else taps
    result = tokens.new_empty(batch_size, *grid, channel_count)
    tuning = SWEEP_TUNING if stride == 1 else RESAMPLE_TUNING
    block = choose_block(channel_count, *tuning.block)
    down, up = (1, stride) if transposed else (stride, 1)
    block_count = _count_blocks(ceil_div(height, up), ceil_div(width, up), channel_count, block)
    if stride == 1:
        plane_count = _choose_plane_count(batch_size * depth * block_count)
        programs = block_count, ceil_div(depth, plane_count), batch_size
        sizes = *grid, plane_count, channel_count, kernel_size, *block, BLOCK_WIDTH
        launch_kernel(_sweep_planes, programs, tokens, taps, result, *sizes, **tuning.options)
    else:
        programs = block_count * up * up, depth, batch_size
        sizes = *input_grid, *grid, channel_count, kernel_size, down, up, *block, BLOCK_WIDTH
        launch_kernel(_resample, programs, tokens, taps, result, *sizes, **tuning.options)
    return result


def compute_weight_gradient(fine: Tensor, coarse: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Return the correlation of each channel of `fine` and `coarse` at each tap, in the weight's shape."""
    batch_size, depth, height, width, channel_count = coarse.shape
    block = choose_block(channel_count, *CORRELATE_TUNING.block)
    block_count = _count_blocks(height, width, channel_count, block)
    part_count = block_count // ceil_div(channel_count, block[1])
    parts = fine.new_empty(batch_size * part_count, kernel_size**3, channel_count, dtype=torch.float32)
    sizes = *fine.shape[1:4], depth, height, width, channel_count, kernel_size, stride, *block, BLOCK_WIDTH
    programs = kernel_size**2, block_count, batch_size
    launch_kernel(_correlate, programs, fine, coarse, parts, *sizes, **CORRELATE_TUNING.options)
    return parts.sum(0).T.reshape(channel_count, 1, *[kernel_size] * 3).contiguous()


def _count_blocks(height: int, width: int, channel_count: int, block: tuple[int, int]) -> int:
    rectangle_count = ceil_div(height, block[0] // BLOCK_WIDTH) * ceil_div(width, BLOCK_WIDTH)
    return rectangle_count * ceil_div(channel_count, block[1])


def _choose_plane_count(total_block_count: int) -> int:
    return min(ceil_div(total_block_count, MIN_PROGRAM_COUNT), MAX_PLANE_COUNT)


@triton.jit
def _is_within(index, length):
    return (index >= 0) & (index < length)


@triton.jit
def _locate_plane(tensor, plane, depth, height, width, channel_count: tl.constexpr):
    """Return a plane of this program's sample, and its height, which is 0 if it lies outside the volume."""
    start = tensor + (tl.program_id(2).to(tl.int64) * depth + plane) * height * width * channel_count
    return start, tl.where(_is_within(plane, depth), height, 0)


@triton.jit
def _locate_block(
    index, width, channel_count: tl.constexpr,
    block_voxels: tl.constexpr, block_channels: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    """Return the rows, the columns and the channels of the block with this `index` in a plane."""
    group_count: tl.constexpr = (channel_count + block_channels - 1) // block_channels
    rectangle, voxel = index // group_count, tl.arange(0, block_voxels)[:, None]
    row = rectangle // tl.cdiv(width, block_width) * (block_voxels // block_width) + voxel // block_width
    column = rectangle % tl.cdiv(width, block_width) * block_width + voxel % block_width
    return row, column, index % group_count * block_channels + tl.arange(0, block_channels)[None, :]


@triton.jit(do_not_specialize=["depth", "height", "width", "plane_count"])
def _sweep_planes(
    source, taps, target, depth, height, width, plane_count,
    channel_count: tl.constexpr, kernel_size: tl.constexpr,
    block_voxels: tl.constexpr, block_channels: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    """Convolve `plane_count` planes with stride 1. Each loaded value is added to all planes that need it."""
    radius: tl.constexpr = kernel_size // 2
    tap_stride: tl.constexpr = kernel_size * kernel_size * channel_count
    row, column, channel = _locate_block(
        tl.program_id(0), width, channel_count, block_voxels, block_channels, block_width
    )
    channel_mask, offsets = channel < channel_count, (row * width + column) * channel_count + channel
    first = tl.program_id(1) * plane_count
    # The sums of the planes from `plane - radius` on. Kernel size 3 leaves the last two at zero.
    sum0 = tl.zeros((block_voxels, block_channels), tl.float32)
    sum1, sum2, sum3, sum4 = sum0, sum0, sum0, sum0
    for plane in range(first - radius, tl.minimum(first + plane_count, depth) + radius):
        start, row_count = _locate_plane(source, plane, depth, height, width, channel_count)
        for h in range(kernel_size):
            line = start + (h - radius) * width * channel_count
            row_mask = _is_within(row + h - radius, row_count) & channel_mask
            for w in tl.static_range(kernel_size):
                mask = row_mask & _is_within(column + (w - radius), width)
                value = tl.load(line + offsets + (w - radius) * channel_count, mask, 0.0).to(tl.float32)
                tap = (
                    taps + (((kernel_size - 1) * kernel_size + h) * kernel_size + w) * channel_count + channel
                )
                sum0 += value * tl.load(tap, channel_mask, 0.0)
                sum1 += value * tl.load(tap - tap_stride, channel_mask, 0.0)
                sum2 += value * tl.load(tap - 2 * tap_stride, channel_mask, 0.0)
                if kernel_size == 5:
                    sum3 += value * tl.load(tap - 3 * tap_stride, channel_mask, 0.0)
                    sum4 += value * tl.load(tap - 4 * tap_stride, channel_mask, 0.0)
        if plane - radius >= first:
            finished, _ = _locate_plane(target, plane - radius, depth, height, width, channel_count)
            tl.store(finished + offsets, sum0, (row < height) & (column < width) & channel_mask)
        sum0, sum1, sum2, sum3, sum4 = sum1, sum2, sum3, sum4, tl.zeros_like(sum0)


@triton.jit(do_not_specialize=["depth", "height", "width", "out_depth", "out_height", "out_width"])
def _resample(
    source, taps, target, depth, height, width, out_depth, out_height, out_width,
    channel_count: tl.constexpr, kernel_size: tl.constexpr, down: tl.constexpr, up: tl.constexpr,
    block_voxels: tl.constexpr, block_channels: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    """Convolve with stride 2. Tap t of voxel o reads voxel (o * down + t - radius) / up, if it is integral.

    When upsampling, a block holds every second row and column, so that all its voxels use the same taps.
    """
    radius: tl.constexpr = kernel_size // 2
    index, out_plane = tl.program_id(0), tl.program_id(1)
    row_parity, column_parity = index // up % up, index % up
    row, column, channel = _locate_block(
        index // (up * up), tl.cdiv(out_width, up), channel_count, block_voxels, block_channels, block_width
    )
    channel_mask = channel < channel_count
    total = tl.zeros((block_voxels, block_channels), tl.float32)
    for d in range((out_plane + radius) % up, kernel_size, up):
        plane = (out_plane * down + d - radius) // up
        start, row_count = _locate_plane(source, plane, depth, height, width, channel_count)
        for h in range((row_parity + radius) % up, kernel_size, up):
            y = row * down + (row_parity + h - radius) // up
            for w in range((column_parity + radius) % up, kernel_size, up):
                x = column * down + (column_parity + w - radius) // up
                mask = _is_within(y, row_count) & _is_within(x, width) & channel_mask
                value = tl.load(start + ((y * width + x) * channel_count + channel), mask, 0.0).to(tl.float32)
                tap = taps + ((d * kernel_size + h) * kernel_size + w) * channel_count + channel
                total += value * tl.load(tap, channel_mask, 0.0)
    out_row, out_column = row * up + row_parity, column * up + column_parity
    out_start, _ = _locate_plane(target, out_plane, out_depth, out_height, out_width, channel_count)
    offsets = (out_row * out_width + out_column) * channel_count + channel
    tl.store(out_start + offsets, total, (out_row < out_height) & (out_column < out_width) & channel_mask)


@triton.jit(do_not_specialize=["fine_depth", "fine_height", "fine_width", "depth", "height", "width"])
def _correlate(
    fine, coarse, parts, fine_depth, fine_height, fine_width, depth, height, width,
    channel_count: tl.constexpr, kernel_size: tl.constexpr, stride: tl.constexpr,
    block_voxels: tl.constexpr, block_channels: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    """Sum one block's products through all planes, for one line of taps along the width."""
    radius: tl.constexpr = kernel_size // 2
    group_count: tl.constexpr = (channel_count + block_channels - 1) // block_channels
    line, index = tl.program_id(0), tl.program_id(1)
    row, column, channel = _locate_block(
        index, width, channel_count, block_voxels, block_channels, block_width
    )
    mask = (row < height) & (column < width) & (channel < channel_count)
    y, x = row * stride + line % kernel_size - radius, column * stride - radius
    coarse_offsets = (row * width + column) * channel_count + channel
    fine_offsets = (y * fine_width + x) * channel_count + channel
    sum0 = tl.zeros((block_voxels, block_channels), tl.float32)
    sum1, sum2, sum3, sum4 = sum0, sum0, sum0, sum0
    for plane in range(depth):
        coarse_start, _ = _locate_plane(coarse, plane, depth, height, width, channel_count)
        fine_plane = plane * stride + line // kernel_size - radius
        fine_start, row_count = _locate_plane(
            fine, fine_plane, fine_depth, fine_height, fine_width, channel_count
        )
        outer = tl.load(coarse_start + coarse_offsets, mask, 0.0).to(tl.float32)
        left, row_mask = fine_start + fine_offsets, mask & _is_within(y, row_count)
        sum0 += outer * tl.load(left, row_mask & _is_within(x, fine_width), 0.0)
        sum1 += outer * tl.load(left + channel_count, row_mask & _is_within(x + 1, fine_width), 0.0)
        sum2 += outer * tl.load(left + 2 * channel_count, row_mask & _is_within(x + 2, fine_width), 0.0)
        if kernel_size == 5:
            sum3 += outer * tl.load(left + 3 * channel_count, row_mask & _is_within(x + 3, fine_width), 0.0)
            sum4 += outer * tl.load(left + 4 * channel_count, row_mask & _is_within(x + 4, fine_width), 0.0)
    part = (tl.program_id(2) * tl.num_programs(1) + index) // group_count
    channels = index % group_count * block_channels + tl.arange(0, block_channels)
    target = parts + (part * kernel_size * kernel_size + line) * kernel_size * channel_count + channels
    tl.store(target, tl.sum(sum0, 0), channels < channel_count)
    tl.store(target + channel_count, tl.sum(sum1, 0), channels < channel_count)
    tl.store(target + 2 * channel_count, tl.sum(sum2, 0), channels < channel_count)
    if kernel_size == 5:
        tl.store(target + 3 * channel_count, tl.sum(sum3, 0), channels < channel_count)
        tl.store(target + 4 * channel_count, tl.sum(sum4, 0), channels < channel_count)
