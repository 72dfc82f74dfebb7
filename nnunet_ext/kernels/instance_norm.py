"""Instance norm of (batch, voxel, channel) tensors, fused with a residual and a leaky ReLU."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.kernels.launch import ceil_div, choose_block, launch_kernel

# Each sample's voxels are reduced in at most this many parts.
MAX_PART_COUNT = 512
BLOCK_ELEMENTS = 4096


class Normalization(NamedTuple):
    """The float32 (batch, channel) statistics of an input, and the layer's parameters."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def compute_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of each sample's channels."""
    batch_size, voxel_count, channel_count = values.shape
    grid, span, block = _split_voxels(values)
    parts = values.new_empty(batch_size, channel_count, 2, MAX_PART_COUNT, dtype=torch.float32)
    launch_kernel(
        _reduce_parts,
        grid,
        values,
        parts,
        voxel_count,
        span,
        channel_count,
        MAX_PART_COUNT,
        *block,
        num_warps=8,
    )
    mean, variance = (parts.new_empty(batch_size, channel_count) for _ in range(2))
    launch_kernel(_pool_parts, (mean.numel(),), parts, mean, variance, voxel_count, span, MAX_PART_COUNT)
    return mean, variance


def normalize(
    values: Tensor, norm: Normalization, residual: Tensor | None, slope: float, *, out: Tensor
) -> None:
    """Write `leaky_relu(norm(values) + residual, slope)` to `out`, which may be `values`."""
    grid, block = _tile_voxels(values)
    launch_kernel(_normalize, grid, values, *norm, residual, out, float(slope), *values.shape[1:], *block)


def compute_gradients(
    gradient: Tensor, values: Tensor, norm: Normalization, slope: float = 1.0, output: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `normalize` for the values, the weight, the bias and the residual.

    `output` is needed only with both a residual and a `slope` other than 1. Otherwise its sign is recomputed.
    """
    operands = gradient, values, *norm, output, float(slope)
    grid, span, block = _split_voxels(values)
    parts = values.new_empty(len(values), 2, values.shape[2], grid[0], dtype=torch.float32)
    launch_kernel(_reduce_gradient, grid, *operands, parts, span, *values.shape[1:], *block, num_warps=8)
    sums = parts.sum(3)

    values_gradient = torch.empty_like(values)
    residual_gradient = None if output is None else torch.empty_like(values)
    grid, block = _tile_voxels(values)
    results = values_gradient, residual_gradient
    launch_kernel(
        _propagate_gradient, grid, *operands, sums, *results, *values.shape[1:], *block, num_warps=8
    )
    bias_gradient, weight_gradient = sums.sum(0)
    return (
        values_gradient,
        weight_gradient,
        bias_gradient,
        gradient if residual_gradient is None else residual_gradient,
    )


def _tile_voxels(values: Tensor) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """Return a grid with one program for each block, and the block's size."""
    batch_size, voxel_count, channel_count = values.shape
    block = choose_block(channel_count, BLOCK_ELEMENTS)
    return (ceil_div(voxel_count, block[0]), ceil_div(channel_count, block[1]), batch_size), block


def _split_voxels(values: Tensor) -> tuple[tuple[int, int, int], int, tuple[int, int]]:
    """Return a grid with one program for each part, the voxels of a part, and the block's size."""
    (block_count, *others), block = _tile_voxels(values)
    span = block[0] * ceil_div(block_count, MAX_PART_COUNT)
    return (ceil_div(values.shape[1], span), others[0], others[1]), span, block


@triton.jit(do_not_specialize=["voxel_count", "span"])
def _reduce_parts(
    values, parts, voxel_count, span, channel_count: tl.constexpr, max_part_count: tl.constexpr,
    block_voxels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    part, sample = tl.program_id(0), tl.program_id(2)
    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)
    channel_mask = channel < channel_count
    count = tl.minimum(span, voxel_count - part * span)
    columns = values + (sample.to(tl.int64) * voxel_count + part * span) * channel_count + channel[None, :]
    # Shifting by one of the values avoids cancellation when the mean is large.
    pivot = tl.load(columns, channel_mask[None, :], 0.0).to(tl.float32)
    sums = tl.zeros((block_voxels, block_channels), tl.float32)
    squares = tl.zeros((block_voxels, block_channels), tl.float32)
    for start in range(0, count, block_voxels):
        voxel = start + tl.arange(0, block_voxels)[:, None]
        mask = (voxel < count) & channel_mask[None, :]
        shifted = tl.where(
            mask, tl.load(columns + voxel * channel_count, mask, 0.0).to(tl.float32) - pivot, 0.0
        )
        sums += shifted
        squares += shifted * shifted
    shifted_mean = tl.sum(sums, 0) / count
    variance = tl.maximum(tl.sum(squares, 0) / count - shifted_mean * shifted_mean, 0.0)
    target = parts + (sample * channel_count + channel) * 2 * max_part_count + part
    tl.store(target, tl.sum(pivot, 0) + shifted_mean, channel_mask)
    tl.store(target + max_part_count, variance, channel_mask)


@triton.jit(do_not_specialize=["voxel_count", "span"])
def _pool_parts(parts, mean, variance, voxel_count, span, max_part_count: tl.constexpr):
    column, part = tl.program_id(0), tl.arange(0, max_part_count)
    count = tl.minimum(tl.maximum(voxel_count - part * span, 0), span)
    fraction = count.to(tl.float32) / voxel_count
    source = parts + column * 2 * max_part_count
    pivot = tl.load(source)
    means = tl.load(source + part, count > 0, 0.0) - pivot
    variances = tl.load(source + max_part_count + part, count > 0, 0.0)
    pooled = tl.sum(fraction * means, 0)
    tl.store(mean + column, pivot + pooled)
    tl.store(variance + column, tl.sum(fraction * (variances + (means - pooled) * (means - pooled)), 0))


@triton.jit
def load_normalization(mean, variance, weight, bias, eps, sample, channel, channel_count: tl.constexpr):
    """Return the mean, the inverse standard deviation, the weight and the bias of `channel`, in float32."""
    mask = channel < channel_count
    center = tl.load(mean + sample * channel_count + channel, mask, 0.0)
    inverse_deviation = tl.rsqrt(tl.load(variance + sample * channel_count + channel, mask, 1.0) + eps)
    scale, shift = tl.full(channel.shape, 1.0, tl.float32), tl.zeros(channel.shape, tl.float32)
    if weight is not None:
        scale = tl.load(weight + channel, mask, 0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + channel, mask, 0.0).to(tl.float32)
    return center, inverse_deviation, scale, shift


@triton.jit
def locate_block(
    sample, first_voxel, voxel_count, channel, channel_count: tl.constexpr, block_voxels: tl.constexpr
):
    """Return the offsets of a (voxel, channel) block, and the mask of those inside the sample."""
    voxel = tl.arange(0, block_voxels)[:, None]
    start = (sample.to(tl.int64) * voxel_count + first_voxel) * channel_count
    mask = (first_voxel + voxel < voxel_count) & (channel < channel_count)
    return start + (voxel * channel_count + channel), mask


@triton.jit(do_not_specialize=["voxel_count"])
def _normalize(
    values, mean, variance, weight, bias, eps, residual, out, slope, voxel_count,
    channel_count: tl.constexpr, block_voxels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    sample, first_voxel = tl.program_id(2), tl.program_id(0) * block_voxels
    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    offsets, mask = locate_block(sample, first_voxel, voxel_count, channel, channel_count, block_voxels)
    block = tl.load(values + offsets, mask, 0.0).to(tl.float32)
    center, inverse_deviation, scale, shift = load_normalization(
        mean, variance, weight, bias, eps, sample, channel, channel_count
    )
    result = (block - center) * (inverse_deviation * scale) + shift
    if residual is not None:
        result += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    tl.store(out + offsets, tl.where(result > 0, result, result * slope), mask)


@triton.jit
def _load_gradient(gradient, values, output, slope, offsets, mask, center, inverse_deviation, scale, shift):
    """Return the gradient before the leaky ReLU, and the standardized values."""
    outer = tl.load(gradient + offsets, mask, 0.0).to(tl.float32)
    standardized = (tl.load(values + offsets, mask, 0.0).to(tl.float32) - center) * inverse_deviation
    activation = standardized * scale + shift
    if output is not None:
        activation = tl.load(output + offsets, mask, 0.0).to(tl.float32)
    return tl.where(activation > 0, outer, outer * slope), standardized


@triton.jit(do_not_specialize=["span", "voxel_count"])
def _reduce_gradient(
    gradient, values, mean, variance, weight, bias, eps, output, slope, parts, span, voxel_count,
    channel_count: tl.constexpr, block_voxels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    part, sample = tl.program_id(0), tl.program_id(2)
    channels = tl.program_id(1) * block_channels + tl.arange(0, block_channels)
    channel = channels[None, :]
    center, inverse_deviation, scale, shift = load_normalization(
        mean, variance, weight, bias, eps, sample, channel, channel_count
    )
    sums = tl.zeros((block_voxels, block_channels), tl.float32)
    products = tl.zeros((block_voxels, block_channels), tl.float32)
    for first_voxel in range(part * span, tl.minimum(part * span + span, voxel_count), block_voxels):
        offsets, mask = locate_block(sample, first_voxel, voxel_count, channel, channel_count, block_voxels)
        inner, standardized = _load_gradient(
            gradient, values, output, slope, offsets, mask, center, inverse_deviation, scale, shift
        )
        sums += inner
        products += inner * standardized
    part_count = tl.num_programs(0)
    target = parts + (sample * 2 * channel_count + channels) * part_count + part
    tl.store(target, tl.sum(sums, 0), channels < channel_count)
    tl.store(target + channel_count * part_count, tl.sum(products, 0), channels < channel_count)


@triton.jit(do_not_specialize=["voxel_count"])
def _propagate_gradient(
    gradient, values, mean, variance, weight, bias, eps, output, slope, sums, values_gradient,
    residual_gradient, voxel_count,
    channel_count: tl.constexpr, block_voxels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    sample, first_voxel = tl.program_id(2), tl.program_id(0) * block_voxels
    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    offsets, mask = locate_block(sample, first_voxel, voxel_count, channel, channel_count, block_voxels)
    center, inverse_deviation, scale, shift = load_normalization(
        mean, variance, weight, bias, eps, sample, channel, channel_count
    )
    inner, standardized = _load_gradient(
        gradient, values, output, slope, offsets, mask, center, inverse_deviation, scale, shift
    )
    source = sums + sample * 2 * channel_count + channel
    mean_gradient = tl.load(source, channel < channel_count, 0.0) / voxel_count
    mean_product = tl.load(source + channel_count, channel < channel_count, 0.0) / voxel_count
    result = (inner - mean_gradient - standardized * mean_product) * (inverse_deviation * scale)
    tl.store(values_gradient + offsets, result, mask)
    if residual_gradient is not None:
        tl.store(residual_gradient + offsets, inner, mask)
