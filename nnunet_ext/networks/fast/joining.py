"""A decoder's transposed convolution, written straight into its place beside the skip connections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnunet_ext.networks.fast.convolution import channels_last, is_convolution, linear
from nnunet_ext.networks.fast.devices import CHUNK, predicting, uses_triton, working_dtype
from nnunet_ext.networks.fast.memory import new_empty


def can_join(up: Any) -> bool:
    """Whether each voxel becomes a box of its own, which makes the layer a matrix product."""
    if not (is_convolution(up) and up.transposed and up.kernel_size == up.stride):
        return False
    return up.groups == 1 and up.dilation == (1, 1, 1) and not any(up.padding + up.output_padding)


def joined(features: Tensor, up: Any, skips: Sequence[Tensor]) -> Tensor:
    """`cat([up(features), *skips], dim=1)`."""
    if torch.compiler.is_compiling() or not (predicting() or uses_triton(features)):
        return torch.cat([up(features), *skips], dim=1)
    tokens = channels_last(features, working_dtype(features)).movedim(1, -1)
    weight = up.weight.movedim(1, -1).flatten(1).T
    bias = None if up.bias is None else up.bias.repeat(math.prod(up.stride))
    skip_tokens = (skip.movedim(1, -1).to(tokens.dtype) for skip in skips)
    result: Tensor = _Join.apply(up.stride, tokens, weight, bias, *skip_tokens)
    return result.movedim(-1, 1)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stride: Sequence[int], tokens: Tensor, weight: Tensor, bias: Tensor | None, *skips: Tensor
    ) -> Tensor:
        weight = weight.to(tokens.dtype)
        ctx.save_for_backward(tokens, weight)
        ctx.stride = stride
        ctx.widths = [len(weight) // math.prod(stride), *(skip.shape[-1] for skip in skips)]
        grid = [side * step for side, step in zip(tokens.shape[1:4], stride, strict=True)]
        result = new_empty(tokens, (len(tokens), *grid, sum(ctx.widths)))
        upsampled, *targets = result.split(ctx.widths, dim=-1)
        for target, skip in zip(targets, skips, strict=True):
            copy_strided(target, skip)
        boxes = _view_boxes(upsampled, stride)
        planes = max(4 * CHUNK // boxes[0].numel(), 1) if tokens.is_cpu else len(boxes)
        for source, target in zip(tokens.flatten(0, 1).split(planes), boxes.split(planes), strict=True):
            copy_strided(target, linear(source, weight, bias).view(target.shape))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        upsampled, *skips = gradient.contiguous().split(ctx.widths, dim=-1)
        boxes, *skip_gradients = (
            copy_strided(part.new_empty(part.shape), part)
            for part in (_view_boxes(upsampled, ctx.stride), *skips)
        )
        products = boxes.view(-1, len(weight))
        bias_gradient = products.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        weight_gradient = products.T @ tokens.flatten(0, 3)
        return None, (products @ weight).view(tokens.shape), weight_gradient, bias_gradient, *skip_gradients


def _view_boxes(tokens: Tensor, stride: Sequence[int]) -> Tensor:
    """View upsampled tokens as (batch * depth, height, width, *stride, channel) on the grid before."""
    _, _, height, width, channels = tokens.shape
    shape = -1, stride[0], height // stride[1], stride[1], width // stride[2], stride[2], channels
    return tokens.view(shape).permute(0, 2, 4, 1, 3, 5, 6)


def copy_strided(target: Tensor, source: Tensor) -> Tensor:
    """Copy into `target`, and return it. Torch moves one element at a time, so they are made wide."""
    parts = target, source
    strides = (n for part in parts for n in (part.shape[-1], part.storage_offset(), *part.stride()[:-1]))
    alignment = (
        math.gcd(*strides) * target.element_size() if target.stride(-1) == source.stride(-1) == 1 else 1
    )
    dtype = next(
        (wide for wide in (torch.complex128, torch.int64) if alignment % wide.itemsize == 0), target.dtype
    )
    target.view(dtype).copy_(source.view(dtype))
    return target
