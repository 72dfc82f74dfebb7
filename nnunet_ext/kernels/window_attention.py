"""Attention within windows, with a learnt bias that they share, in half precision.

The scores exist only in registers. They are in base 2, because `exp2` is a single instruction.
In the kernels, `size` is the number of tokens in a window.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from nnunet_ext.kernels.launch import Tuning, ceil_div, launch_kernel, pad_for_dot

# Each block is a rectangle of scores.
OUTPUT_TUNING = Tuning((64, 64))
QUERY_TUNING = Tuning((64, 64))
KEY_TUNING = Tuning((64, 64))
BIAS_TUNING = Tuning((64, 64))
BIAS_PROGRAM_COUNT = 1024
# The bias is padded to a multiple of every block size. Its padding excludes the keys beyond a window.
TOKEN_ALIGNMENT, EXCLUDED = 128, -30000.0
LOG2_E = tl.constexpr(math.log2(math.e))


def attend_windows(
    projected: Tensor, bias: Tensor, regions: Tensor | None, scale: float, penalty: float
) -> Tensor:
    """Return the differentiable (window, token, head, channel) result.

    `projected` is (window, token, 3, head, channel), with the queries, keys and values. `bias` is
    (head, token, token). `penalty` is added to the score of two tokens that differ in the (window, token)
    integers `regions`.
    """
    margin = -bias.shape[1] % TOKEN_ALIGNMENT
    padded = functional.pad(bias, (0, margin, 0, margin), value=EXCLUDED).to(projected.dtype)
    result: Tensor = _attend(projected.contiguous(), padded, regions, scale, penalty)[0]
    return result


def _launch_over_windows(kernel: Any, tuning: Tuning, *operands: Any, grid: tuple[int, ...] = ()) -> None:
    """The default `grid` has one program for each block of rows of each window and head."""
    (window_count, token_count, _, head_count, channel_count), bias = operands[0].shape, operands[1]
    grid = grid or (window_count * head_count * ceil_div(token_count, tuning.block[0]),)
    sizes = token_count, bias.shape[1], head_count, channel_count, pad_for_dot(channel_count)
    launch_kernel(kernel, grid, *operands, *sizes, *tuning.block, **tuning.options)


def _allocate_outputs(projected: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Return the result, and the base-2 logarithm of each row's softmax denominator."""
    window_count, token_count, _, head_count, channel_count = projected.shape
    log_sums = projected.new_empty(window_count, head_count, token_count, dtype=torch.float32)
    return projected.new_empty(window_count, token_count, head_count, channel_count), log_sums


# As an operator, it passes through torch.compile whole.
@torch.library.custom_op("nnunet_ext::window_attention", mutates_args=())
def _attend(
    projected: Tensor, bias: Tensor, regions: Tensor | None, scale: float, penalty: float
) -> tuple[Tensor, Tensor]:
    result, log_sums = _allocate_outputs(projected)
    _launch_over_windows(
        _compute_output, OUTPUT_TUNING, projected, bias, regions, scale, penalty, log_sums, result
    )
    return result, log_sums


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    projected, bias, regions, ctx.scale, ctx.penalty = inputs
    ctx.save_for_backward(projected, bias, regions, *output)


def _compute_gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    projected, bias, regions, result, log_sums = ctx.saved_tensors
    projected_gradient, offsets = torch.empty_like(projected), torch.empty_like(log_sums)
    operands = projected, bias, regions, ctx.scale, ctx.penalty, log_sums, gradient.contiguous(), offsets
    _launch_over_windows(_compute_query_gradient, QUERY_TUNING, *operands, result, projected_gradient)
    _launch_over_windows(_compute_key_gradient, KEY_TUNING, *operands, projected_gradient)

    window_count, head_count, token_count = log_sums.shape
    row_count, column_count = (ceil_div(token_count, size) for size in BIAS_TUNING.block)
    part_count = min(ceil_div(BIAS_PROGRAM_COUNT, head_count * row_count * column_count), window_count)
    parts = bias.new_zeros(part_count, *bias.shape, dtype=torch.float32)
    grid = column_count, head_count * row_count, part_count
    _launch_over_windows(_compute_bias_gradient, BIAS_TUNING, *operands, parts, window_count, grid=grid)
    return projected_gradient, parts.sum(0).to(bias.dtype), None, None, None


_attend.register_fake(_allocate_outputs)
_attend.register_autograd(_compute_gradients, setup_context=_save_operands)


@triton.jit
def _locate_program(size, head_count: tl.constexpr, block_rows: tl.constexpr):
    """Return this program's window, head and tokens."""
    block_count = tl.cdiv(size, block_rows)
    sequence, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    return sequence // head_count, sequence % head_count, block * block_rows + tl.arange(0, block_rows)


@triton.jit
def _locate_tokens(window, head, tokens, size, channel, head_count, channel_count):
    """Return the offsets of a block's queries in `projected`, those of its results, and their mask."""
    start, stride = tl.cast(window, tl.int64) * size, head_count * channel_count
    row, column = tokens[:, None] * stride, head * channel_count + channel
    mask = (tokens[:, None] < size) & (channel < channel_count)
    return start * (3 * stride) + (3 * row + column), start * stride + (row + column), mask


@triton.jit
def _load_bias(bias, head, query, key, padded_size):
    return tl.load(bias + ((head * padded_size + query) * padded_size + key)).to(tl.float32) * LOG2_E


@triton.jit
def _compute_scores(left, right, regions, window, rows, columns, size, scale, penalty, bias):
    """Return the base-2 scores between the tokens `rows` of `left` and the tokens `columns` of `right`."""
    scores = tl.dot(left, tl.trans(right)) * (scale * LOG2_E) + bias
    if regions is not None:
        row_regions = tl.load(regions + window * size + rows, rows < size, 0)
        column_regions = tl.load(regions + window * size + columns, columns < size, 0)
        scores = tl.where(row_regions[:, None] == column_regions[None, :], scores, scores + penalty * LOG2_E)
    return scores


@triton.jit(do_not_specialize=["size"])
def _compute_output(
    projected, bias, regions, scale, penalty, log_sums, result, size, padded_size,
    head_count: tl.constexpr, channel_count: tl.constexpr, block_channels: tl.constexpr,
    block_rows: tl.constexpr, block_columns: tl.constexpr,
):  # fmt: skip
    window, head, rows = _locate_program(size, head_count, block_rows)
    channel, stride = tl.arange(0, block_channels)[None, :], head_count * channel_count
    source, target, mask = _locate_tokens(window, head, rows, size, channel, head_count, channel_count)
    query = tl.load(projected + source, mask, 0.0)
    maximum = tl.full((block_rows,), float("-inf"), tl.float32)
    weight_sum = tl.zeros((block_rows,), tl.float32)
    total = tl.zeros((block_rows, block_channels), tl.float32)
    for start in range(0, size, block_columns):
        columns = start + tl.arange(0, block_columns)
        keys, _, key_mask = _locate_tokens(window, head, columns, size, channel, head_count, channel_count)
        key = tl.load(projected + stride + keys, key_mask, 0.0)
        value = tl.load(projected + 2 * stride + keys, key_mask, 0.0)
        shift = _load_bias(bias, head, rows[:, None], columns[None, :], padded_size)
        scores = _compute_scores(query, key, regions, window, rows, columns, size, scale, penalty, shift)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, correction = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        weight_sum = weight_sum * correction + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * correction[:, None])
        maximum = new_maximum
    tl.store(result + target, total / weight_sum[:, None], mask)
    statistics = (window * head_count + head) * size + rows
    tl.store(log_sums + statistics, maximum + tl.log2(weight_sum), rows < size)


@triton.jit(do_not_specialize=["size"])
def _compute_query_gradient(
    projected, bias, regions, scale, penalty, log_sums, gradient, offsets, result, projected_gradient,
    size, padded_size, head_count: tl.constexpr, channel_count: tl.constexpr,
    block_channels: tl.constexpr, block_rows: tl.constexpr, block_columns: tl.constexpr,
):  # fmt: skip
    """Also write `offsets`, the term that the softmax's gradient subtracts from each row."""
    window, head, rows = _locate_program(size, head_count, block_rows)
    channel, stride = tl.arange(0, block_channels)[None, :], head_count * channel_count
    source, target, mask = _locate_tokens(window, head, rows, size, channel, head_count, channel_count)
    query, outer = tl.load(projected + source, mask, 0.0), tl.load(gradient + target, mask, 0.0)
    statistics = (window * head_count + head) * size + rows
    offset = tl.sum(outer.to(tl.float32) * tl.load(result + target, mask, 0.0).to(tl.float32), 1)
    tl.store(offsets + statistics, offset, rows < size)
    log_sum = tl.load(log_sums + statistics, rows < size, 0.0)
    total = tl.zeros((block_rows, block_channels), tl.float32)
    for start in range(0, size, block_columns):
        columns = start + tl.arange(0, block_columns)
        keys, _, key_mask = _locate_tokens(window, head, columns, size, channel, head_count, channel_count)
        key = tl.load(projected + stride + keys, key_mask, 0.0)
        value = tl.load(projected + 2 * stride + keys, key_mask, 0.0)
        shift = _load_bias(bias, head, rows[:, None], columns[None, :], padded_size)
        scores = _compute_scores(query, key, regions, window, rows, columns, size, scale, penalty, shift)
        inner = tl.exp2(scores - log_sum[:, None]) * (tl.dot(outer, tl.trans(value)) - offset[:, None])
        total = tl.dot(inner.to(key.dtype), key, total)
    tl.store(projected_gradient + source, total * scale, mask)


@triton.jit(do_not_specialize=["size"])
def _compute_key_gradient(
    projected, bias, regions, scale, penalty, log_sums, gradient, offsets, projected_gradient,
    size, padded_size, head_count: tl.constexpr, channel_count: tl.constexpr,
    block_channels: tl.constexpr, block_rows: tl.constexpr, block_columns: tl.constexpr,
):  # fmt: skip
    """Write the gradients of the keys and the values. Here the rows are keys and the columns are queries."""
    window, head, rows = _locate_program(size, head_count, block_rows)
    channel, stride = tl.arange(0, block_channels)[None, :], head_count * channel_count
    source, _, mask = _locate_tokens(window, head, rows, size, channel, head_count, channel_count)
    key = tl.load(projected + stride + source, mask, 0.0)
    value = tl.load(projected + 2 * stride + source, mask, 0.0)
    key_total = tl.zeros((block_rows, block_channels), tl.float32)
    value_total = tl.zeros((block_rows, block_channels), tl.float32)
    for start in range(0, size, block_columns):
        columns = start + tl.arange(0, block_columns)
        queries, results, query_mask = _locate_tokens(
            window, head, columns, size, channel, head_count, channel_count
        )
        query = tl.load(projected + queries, query_mask, 0.0)
        outer = tl.load(gradient + results, query_mask, 0.0)
        statistics = (window * head_count + head) * size + columns
        log_sum = tl.load(log_sums + statistics, columns < size, 0.0)
        offset = tl.load(offsets + statistics, columns < size, 0.0)
        shift = _load_bias(bias, head, columns[None, :], rows[:, None], padded_size)
        scores = _compute_scores(key, query, regions, window, rows, columns, size, scale, penalty, shift)
        weights = tl.exp2(scores - log_sum[None, :])
        value_total = tl.dot(weights.to(outer.dtype), outer, value_total)
        inner = weights * (tl.dot(value, tl.trans(outer)) - offset[None, :])
        key_total = tl.dot(inner.to(query.dtype), query, key_total)
    tl.store(projected_gradient + stride + source, key_total * scale, mask)
    tl.store(projected_gradient + 2 * stride + source, value_total, mask)


@triton.jit(do_not_specialize=["window_count", "size"])
def _compute_bias_gradient(
    projected, bias, regions, scale, penalty, log_sums, gradient, offsets, parts, window_count,
    size, padded_size, head_count: tl.constexpr, channel_count: tl.constexpr,
    block_channels: tl.constexpr, block_rows: tl.constexpr, block_columns: tl.constexpr,
):  # fmt: skip
    """Sum the gradient of one block of scores over one part of the windows."""
    head, part = tl.program_id(1) % head_count, tl.program_id(2)
    rows = tl.program_id(1) // head_count * block_rows + tl.arange(0, block_rows)
    columns = tl.program_id(0) * block_columns + tl.arange(0, block_columns)
    channel, stride = tl.arange(0, block_channels)[None, :], head_count * channel_count
    shift = _load_bias(bias, head, rows[:, None], columns[None, :], padded_size)
    total = tl.zeros((block_rows, block_columns), tl.float32)
    for window in range(part, window_count, tl.num_programs(2)):
        queries, results, query_mask = _locate_tokens(
            window, head, rows, size, channel, head_count, channel_count
        )
        query = tl.load(projected + queries, query_mask, 0.0)
        outer = tl.load(gradient + results, query_mask, 0.0)
        keys, _, key_mask = _locate_tokens(window, head, columns, size, channel, head_count, channel_count)
        key = tl.load(projected + stride + keys, key_mask, 0.0)
        value = tl.load(projected + 2 * stride + keys, key_mask, 0.0)
        statistics = (window * head_count + head) * size + rows
        log_sum = tl.load(log_sums + statistics, rows < size, 0.0)
        offset = tl.load(offsets + statistics, rows < size, 0.0)
        scores = _compute_scores(query, key, regions, window, rows, columns, size, scale, penalty, shift)
        total += tl.exp2(scores - log_sum[:, None]) * (tl.dot(outer, tl.trans(value)) - offset[:, None])
    row_starts = ((part * head_count + head) * padded_size + rows[:, None]) * padded_size
    tl.store(parts + row_starts + columns[None, :], total)
