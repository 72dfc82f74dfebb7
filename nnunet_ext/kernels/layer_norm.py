"""Layer norm over the last axis, with many tokens in each program. Torch uses a thread block for each."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.kernels.launch import ceil_div, launch_kernel

BLOCK_ELEMENTS = 2048
MAX_PART_COUNT = 1024


def apply_layer_norm(tokens: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Return the differentiable layer norm of contiguous `tokens`, in their dtype."""
    result: Tensor = _LayerNorm.apply(tokens, weight, bias, eps)
    return result


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        ctx.eps = eps
        block_count, sizes = _tile_tokens(tokens)
        result = torch.empty_like(tokens)
        launch_kernel(_normalize, (block_count,), tokens, weight, bias, result, eps, *sizes)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        block_count, sizes = _tile_tokens(tokens)
        parts = tokens.new_empty(min(block_count, MAX_PART_COUNT), 2, tokens.shape[-1], dtype=torch.float32)
        tokens_gradient = torch.empty_like(tokens)
        operands = gradient.contiguous(), tokens, weight, tokens_gradient, parts
        launch_kernel(_propagate_gradient, (len(parts),), *operands, ctx.eps, *sizes)
        gradients = tokens_gradient, *parts.sum(0), None
        return tuple(g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _tile_tokens(tokens: Tensor) -> tuple[int, tuple[int, int, int, int]]:
    """Return the number of blocks, and the kernels' size arguments."""
    channel_count = tokens.shape[-1]
    token_count, block_channels = tokens.numel() // channel_count, triton.next_power_of_2(channel_count)
    block_tokens = BLOCK_ELEMENTS // block_channels
    return ceil_div(token_count, block_tokens), (token_count, channel_count, block_tokens, block_channels)


@triton.jit
def _standardize(block, channel, eps, channel_count: tl.constexpr):
    """Return the standardized block, and each token's inverse standard deviation."""
    centered = tl.where(channel < channel_count, block - tl.sum(block, 1)[:, None] / channel_count, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / channel_count + eps)
    return centered * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["token_count"])
def _normalize(
    tokens, weight, bias, out, eps, token_count,
    channel_count: tl.constexpr, block_tokens: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * block_tokens + tl.arange(0, block_tokens)[:, None]
    channel = tl.arange(0, block_channels)[None, :]
    offsets, mask = token * channel_count + channel, (token < token_count) & (channel < channel_count)
    result, _ = _standardize(tl.load(tokens + offsets, mask, 0.0).to(tl.float32), channel, eps, channel_count)
    if weight is not None:
        result *= tl.load(weight + channel, channel < channel_count, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + channel, channel < channel_count, 0.0).to(tl.float32)
    tl.store(out + offsets, result, mask)


@triton.jit(do_not_specialize=["token_count"])
def _propagate_gradient(
    gradient, tokens, weight, tokens_gradient, parts, eps, token_count,
    channel_count: tl.constexpr, block_tokens: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    part, channels = tl.program_id(0), tl.arange(0, block_channels)
    channel = channels[None, :]
    weight_sums = tl.zeros((block_tokens, block_channels), tl.float32)
    bias_sums = tl.zeros((block_tokens, block_channels), tl.float32)
    for first_token in range(part * block_tokens, token_count, tl.num_programs(0) * block_tokens):
        token = (first_token + tl.arange(0, block_tokens)[:, None]).to(tl.int64)
        offsets, mask = token * channel_count + channel, (token < token_count) & (channel < channel_count)
        block = tl.load(tokens + offsets, mask, 0.0).to(tl.float32)
        outer = tl.load(gradient + offsets, mask, 0.0).to(tl.float32)
        standardized, inverse_deviation = _standardize(block, channel, eps, channel_count)
        weight_sums += outer * standardized
        bias_sums += outer
        if weight is not None:
            outer *= tl.load(weight + channel, channel < channel_count, 0.0).to(tl.float32)
        projection = tl.sum(outer, 1)[:, None] + standardized * tl.sum(outer * standardized, 1)[:, None]
        tl.store(tokens_gradient + offsets, (outer - projection / channel_count) * inverse_deviation, mask)
    target = parts + part * 2 * channel_count + channels
    tl.store(target, tl.sum(weight_sums, 0), channels < channel_count)
    tl.store(target + channel_count, tl.sum(bias_sums, 0), channels < channel_count)
