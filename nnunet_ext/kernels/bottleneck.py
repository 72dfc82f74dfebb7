"""The norm, expansion, GELU, compression and residual of a MedNeXt block, in half precision.

The hidden activations exist only in registers, and the backward pass recomputes them.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.kernels.instance_norm import (
    Normalization,
    compute_gradients,
    compute_moments,
    load_normalization,
    locate_block,
)
from nnunet_ext.kernels.launch import Tuning, ceil_div, launch_kernel, pad_for_dot

# Each block is voxels by hidden channels. The key is whether a layer has more than `NARROW_CHANNELS`.
OUTPUT_TUNING = {False: Tuning((128, 32)), True: Tuning((64, 32))}
INPUT_TUNING = {False: Tuning((64, 32)), True: Tuning((64, 32))}
WEIGHT_TUNING = {False: Tuning((64, 64)), True: Tuning((32, 64))}
NARROW_CHANNELS = 64
WEIGHT_PROGRAM_COUNT = 512


def apply_bottleneck(
    values: Tensor, residual: Tensor | None, parameters: Sequence[Tensor], eps: float
) -> Tensor:
    """Return `compress(gelu(expand(norm(values)))) + residual`, differentiably.

    `values` and `residual` are contiguous (batch, voxel, channel) tensors. `parameters` are the weight and
    the bias of each of `norm`, `expand` and `compress`.
    """
    squeezed = (parameter.flatten(1) if parameter.ndim > 2 else parameter for parameter in parameters)
    result: Tensor = _Bottleneck.apply(values, residual, *squeezed, eps)
    return result


class _Bottleneck(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, residual: Tensor | None, *parameters: Any) -> Tensor:
        norm_weight, norm_bias, expand, expand_bias, compress, compress_bias, ctx.eps = parameters
        norm = Normalization(*compute_moments(values), norm_weight, norm_bias, ctx.eps)
        expand, compress = (weight.to(values.dtype).contiguous() for weight in (expand, compress))
        ctx.save_for_backward(values, *norm[:4], expand, expand_bias, compress)
        result = values.new_empty(*values.shape[:2], len(compress))
        operands = values, *norm, expand, expand_bias, compress, compress_bias, residual, result
        _launch_over_voxels(_compute_output, OUTPUT_TUNING, compress, *operands)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, mean, variance, norm_weight, norm_bias, expand, expand_bias, compress = ctx.saved_tensors
        norm, gradient = Normalization(mean, variance, norm_weight, norm_bias, ctx.eps), gradient.contiguous()
        operands = values, *norm, expand, expand_bias, compress, gradient
        normalized_gradient = torch.empty_like(values)
        _launch_over_voxels(_compute_input_gradient, INPUT_TUNING, compress, *operands, normalized_gradient)
        values_gradient, *norm_gradients, _ = compute_gradients(normalized_gradient, values, norm)
        layer_gradients = (
            *_sum_weight_gradients(compress, *operands),
            gradient.sum((0, 1), dtype=torch.float32),
        )
        gradients = values_gradient, gradient, *norm_gradients, *layer_gradients, None
        return tuple(g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _get_sizes(values: Tensor, compress: Tensor) -> tuple[tuple[int, ...], bool]:
    """Return the kernels' size arguments, and the key of their tuning."""
    (_, voxel_count, input_count), (output_count, hidden_count) = values.shape, compress.shape
    blocks = pad_for_dot(input_count), pad_for_dot(output_count)
    return (voxel_count, input_count, hidden_count, output_count, *blocks), max(blocks) > NARROW_CHANNELS


def _launch_over_voxels(kernel: Any, tunings: dict[bool, Tuning], compress: Tensor, *operands: Any) -> None:
    sizes, is_wide = _get_sizes(operands[0], compress)
    tuning, (batch_size, voxel_count, _) = tunings[is_wide], operands[0].shape
    grid = ceil_div(voxel_count, tuning.block[0]), batch_size
    launch_kernel(kernel, grid, *operands, *sizes, *tuning.block, **tuning.options)


def _sum_weight_gradients(compress: Tensor, values: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the expansion's weight and bias, and of the compression's weight."""
    (batch_size, voxel_count, input_count), (output_count, hidden_count) = values.shape, compress.shape
    sizes, is_wide = _get_sizes(values, compress)
    tuning = WEIGHT_TUNING[is_wide]
    block_count, slice_count = map(ceil_div, (voxel_count, hidden_count), tuning.block)
    part_count = min(ceil_div(WEIGHT_PROGRAM_COUNT, slice_count * batch_size), block_count)
    # For each hidden channel: its row of `expand`, its column of `compress`, and its bias.
    columns = input_count, output_count, 1
    parts = values.new_empty(batch_size * part_count, hidden_count, sum(columns), dtype=torch.float32)
    grid = slice_count, part_count, batch_size
    launch_kernel(
        _compute_weight_gradient, grid, values, *others, parts, *sizes, *tuning.block, **tuning.options
    )
    expand_gradient, compress_gradient, bias_gradient = parts.sum(0).split(columns, 1)
    return expand_gradient, bias_gradient[:, 0], compress_gradient.T


@triton.jit
def _compute_gelu(x):
    """Return GELU to within 3e-5, and its derivative. This fit takes a third of the instructions of `erf`."""
    square = tl.minimum(x * x, 36.0)
    gate = 1.0 / (1.0 + tl.exp2(x * ((0.0010178724 * square - 0.1067979433) * square - 2.3010968669)))
    logit_slope = (-0.0035276769 * square + 0.2220800799) * square + 1.5949988055
    activation = x * gate
    return activation, gate + activation * (1.0 - gate) * logit_slope


@triton.jit
def _load_matrix(matrix, row, column, row_count: tl.constexpr, column_count: tl.constexpr):
    return tl.load(matrix + row * column_count + column, (row < row_count) & (column < column_count), 0.0)


@triton.jit
def _load_normalized(values, offsets, mask, center, inverse_deviation, scale, shift):
    block = tl.load(values + offsets, mask, 0.0)
    return ((block.to(tl.float32) - center) * (inverse_deviation * scale) + shift).to(block.dtype)


@triton.jit(do_not_specialize=["voxel_count"])
def _compute_output(
    values, mean, variance, norm_weight, norm_bias, eps, expand, expand_bias, compress, compress_bias,
    residual, result, voxel_count,
    input_count: tl.constexpr, hidden_count: tl.constexpr, output_count: tl.constexpr,
    block_inputs: tl.constexpr, block_outputs: tl.constexpr,
    block_voxels: tl.constexpr, block_hidden: tl.constexpr,
):  # fmt: skip
    sample, first_voxel = tl.program_id(1), tl.program_id(0) * block_voxels
    inputs, outputs = tl.arange(0, block_inputs), tl.arange(0, block_outputs)[None, :]
    norm = load_normalization(
        mean, variance, norm_weight, norm_bias, eps, sample, inputs[None, :], input_count
    )
    offsets, mask = locate_block(sample, first_voxel, voxel_count, inputs[None, :], input_count, block_voxels)
    normalized = _load_normalized(values, offsets, mask, *norm)

    total = tl.zeros((block_voxels, block_outputs), tl.float32)
    for start in range(0, hidden_count, block_hidden):
        units = start + tl.arange(0, block_hidden)
        hidden = tl.dot(
            normalized, _load_matrix(expand, units[None, :], inputs[:, None], hidden_count, input_count)
        )
        hidden += tl.load(expand_bias + units, units < hidden_count, 0.0).to(tl.float32)[None, :]
        activation, _ = _compute_gelu(hidden)
        weights = _load_matrix(compress, outputs, units[:, None], output_count, hidden_count)
        total = tl.dot(activation.to(weights.dtype), weights, total)

    total += tl.load(compress_bias + outputs, outputs < output_count, 0.0).to(tl.float32)
    out_offsets, out_mask = locate_block(
        sample, first_voxel, voxel_count, outputs, output_count, block_voxels
    )
    if residual is not None:
        total += tl.load(residual + out_offsets, out_mask, 0.0).to(tl.float32)
    tl.store(result + out_offsets, total, out_mask)


@triton.jit(do_not_specialize=["voxel_count"])
def _compute_input_gradient(
    values, mean, variance, norm_weight, norm_bias, eps, expand, expand_bias, compress, gradient,
    result, voxel_count, input_count: tl.constexpr, hidden_count: tl.constexpr, output_count: tl.constexpr,
    block_inputs: tl.constexpr, block_outputs: tl.constexpr,
    block_voxels: tl.constexpr, block_hidden: tl.constexpr,
):  # fmt: skip
    """Write the gradient of the normalized values."""
    sample, first_voxel = tl.program_id(1), tl.program_id(0) * block_voxels
    inputs, outputs = tl.arange(0, block_inputs)[None, :], tl.arange(0, block_outputs)
    norm = load_normalization(mean, variance, norm_weight, norm_bias, eps, sample, inputs, input_count)
    offsets, mask = locate_block(sample, first_voxel, voxel_count, inputs, input_count, block_voxels)
    normalized = _load_normalized(values, offsets, mask, *norm)
    out_offsets, out_mask = locate_block(
        sample, first_voxel, voxel_count, outputs[None, :], output_count, block_voxels
    )
    outer = tl.load(gradient + out_offsets, out_mask, 0.0)

    total = tl.zeros((block_voxels, block_inputs), tl.float32)
    for start in range(0, hidden_count, block_hidden):
        units = start + tl.arange(0, block_hidden)
        weights = _load_matrix(expand, units[:, None], inputs, hidden_count, input_count)
        hidden = tl.dot(normalized, tl.trans(weights))
        hidden += tl.load(expand_bias + units, units < hidden_count, 0.0).to(tl.float32)[None, :]
        _, derivative = _compute_gelu(hidden)
        inner = tl.dot(
            outer, _load_matrix(compress, outputs[:, None], units[None, :], output_count, hidden_count)
        )
        total = tl.dot((inner * derivative).to(weights.dtype), weights, total)
    tl.store(result + offsets, total, mask)


@triton.jit(do_not_specialize=["voxel_count"])
def _compute_weight_gradient(
    values, mean, variance, norm_weight, norm_bias, eps, expand, expand_bias, compress, gradient,
    parts, voxel_count, input_count: tl.constexpr, hidden_count: tl.constexpr, output_count: tl.constexpr,
    block_inputs: tl.constexpr, block_outputs: tl.constexpr,
    block_voxels: tl.constexpr, block_hidden: tl.constexpr,
):  # fmt: skip
    """Sum the gradients of one slice of hidden channels over one part of the voxels."""
    part, part_count, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    unit = tl.program_id(0) * block_hidden + tl.arange(0, block_hidden)[:, None]
    inputs, outputs = tl.arange(0, block_inputs)[None, :], tl.arange(0, block_outputs)[None, :]
    norm = load_normalization(mean, variance, norm_weight, norm_bias, eps, sample, inputs, input_count)
    expand_slice = _load_matrix(expand, unit, inputs, hidden_count, input_count)
    compress_slice = _load_matrix(compress, outputs, unit, output_count, hidden_count)
    bias_slice = tl.load(expand_bias + unit, unit < hidden_count, 0.0).to(tl.float32)

    expand_sums = tl.zeros((block_hidden, block_inputs), tl.float32)
    compress_sums = tl.zeros((block_hidden, block_outputs), tl.float32)
    bias_sums = tl.zeros((block_hidden,), tl.float32)
    for first_voxel in range(part * block_voxels, voxel_count, part_count * block_voxels):
        offsets, mask = locate_block(sample, first_voxel, voxel_count, inputs, input_count, block_voxels)
        normalized = _load_normalized(values, offsets, mask, *norm)
        out_offsets, out_mask = locate_block(
            sample, first_voxel, voxel_count, outputs, output_count, block_voxels
        )
        outer = tl.load(gradient + out_offsets, out_mask, 0.0)
        activation, derivative = _compute_gelu(tl.dot(expand_slice, tl.trans(normalized)) + bias_slice)
        inner = tl.dot(compress_slice, tl.trans(outer)) * derivative
        expand_sums = tl.dot(inner.to(outer.dtype), normalized, expand_sums)
        compress_sums = tl.dot(activation.to(outer.dtype), outer, compress_sums)
        bias_sums += tl.sum(inner, 1)

    rows = parts + ((sample * part_count + part) * hidden_count + unit) * (input_count + output_count + 1)
    tl.store(rows + inputs, expand_sums, (unit < hidden_count) & (inputs < input_count))
    tl.store(rows + input_count + outputs, compress_sums, (unit < hidden_count) & (outputs < output_count))
    tl.store(rows + input_count + output_count, bias_sums[:, None], unit < hidden_count)
