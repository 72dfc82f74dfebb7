"""Attention with a learnt bias.

Torch's fused CPU kernel has no gradient for a bias, so in training torch would keep every score of every
window. Here the backward pass computes them again, a few windows at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.fast.devices import CHUNK, uses_tensor_cores
from nnunet_ext.networks.fast.windows import Windows

# What MONAI adds to the score of two voxels that only the shift brought into one window.
SHIFT_PENALTY = -100.0


def attend_windows(projected: Tensor, bias: Tensor, windows: Windows, scale: float) -> Tensor:
    """Map (window, token, 3, head, channel) queries, keys and values to (window, token, head, channel).

    `bias` is (head, token, token).
    """
    if uses_tensor_cores(projected):
        from nnunet_ext.kernels import window_attention

        regions = windows.regions if len(windows.counts) > 1 else None
        return window_attention.attend_windows(projected, bias, regions, scale, SHIFT_PENALTY)
    bias, results = bias[None].to(projected.dtype), []
    for group, regions in zip(
        projected.split(windows.counts), windows.regions.split(windows.counts), strict=True
    ):
        if len(group):
            query, key, value = group.permute(2, 0, 3, 1, 4)
            masked = bias.add(regions[0, :, None] != regions[0], alpha=SHIFT_PENALTY)
            results.append(attend(query, key, value, masked, scale).transpose(1, 2))
    return torch.cat(results)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Of (window, head, token, channel) tensors. All the windows share `bias`."""
    if query.is_cpu and bias.requires_grad and not torch.compiler.is_compiling():
        result: Tensor = _Recomputing.apply(query, key, value, bias, scale)
        return result
    return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.scale = scale
        return functional.scaled_dot_product_attention(query, key, value, bias.detach(), scale=scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *operands, bias = (tensor.float() for tensor in (gradient, *ctx.saved_tensors))
        step, of_bias, parts = max(CHUNK // bias.numel(), 1), torch.zeros_like(bias), []
        for outer, query, key, value in zip(*(whole.split(step) for whole in operands), strict=True):
            weights = (query * ctx.scale @ key.mT).add_(bias).softmax(-1)
            of_scores = torch._softmax_backward_data(outer @ value.mT, weights, -1, weights.dtype)
            of_bias += of_scores.sum(0)
            # Transposed, since products with few rows are faster than those with few columns.
            parts.append((key.mT @ of_scores.mT, query.mT @ of_scores, outer.mT @ weights))
        of_query, of_key, of_value = (torch.cat(each).mT for each in zip(*parts, strict=True))
        return of_query * ctx.scale, of_key * ctx.scale, of_value, of_bias, None
