"""Depthwise convolution with stride 1 or 2, plain or transposed, and its gradients.

Each relates a fine grid to a coarse one, on which voxel i lies over voxel `stride * i`. The plain convolution
goes from fine to coarse and the transposed one back, so each is the other's gradient.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.fast import onednn
from nnunet_ext.networks.fast.devices import predicting, uses_onednn, uses_triton
from nnunet_ext.networks.fast.memory import new_zeros

KERNELS, STRIDES = (3, 5), (1, 2)


def is_depthwise(layer: Any) -> bool:
    kernel, stride = layer.kernel_size[0], layer.stride[0]
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding
    return (
        1 < layer.groups == layer.in_channels == layer.out_channels
        and kernel in KERNELS
        and stride in STRIDES
        and geometry == tuple((n, n, n) for n in (kernel, stride, kernel // 2, 1, 0))
    )


def depthwise(features: Tensor, layer: Any) -> Tensor:
    """What the layer gives without its bias."""
    stride = layer.stride[0]
    grid = [(n - 1) * stride + 1 if layer.transposed else (n - 1) // stride + 1 for n in features.shape[2:]]
    function = _convolve if predicting() else _convolve_op
    result: Tensor = function(features.movedim(1, -1), layer.weight, grid, stride, layer.transposed)
    return result.movedim(-1, 1)


def _convolve(tokens: Tensor, weight: Tensor, grid: Sequence[int], stride: int, transposed: bool) -> Tensor:
    tokens = tokens.contiguous()
    if uses_triton(tokens):
        from nnunet_ext.kernels import depthwise as kernels

        return kernels.convolve(tokens, weight, grid, stride, transposed)
    channels, weight = len(weight), weight.to(tokens.dtype)
    if transposed:
        # oneDNN is fast only at the plain kind, even with seven zeros in eight.
        if stride > 1:
            coarse, tokens = tokens, new_zeros(tokens, (len(tokens), *grid, channels))
            tokens[:, ::stride, ::stride, ::stride] = coarse
        weight, stride = weight.flip(2, 3, 4), 1
    convolve = onednn.convolve if uses_onednn(tokens) else functional.conv3d
    padding, strides = [weight.shape[2] // 2] * 3, [stride] * 3
    features = convolve(tokens.movedim(-1, 1), weight, None, padding=padding, stride=strides, groups=channels)
    return features.movedim(1, -1).contiguous()


def _weight_gradient(fine: Tensor, coarse: Tensor, kernel: int, stride: int) -> Tensor:
    """For each channel and tap, the sum in float32 of the products of the voxels that the tap joins."""
    fine, coarse = fine.contiguous(), coarse.contiguous()
    if uses_triton(fine):
        from nnunet_ext.kernels import depthwise as kernels

        return kernels.compute_weight_gradient(fine, coarse, kernel, stride)
    fine = functional.pad(fine, (0, 0, *[kernel // 2] * 6))
    along_axes = [[slice(tap, tap + stride * n, stride) for tap in range(kernel)] for n in coarse.shape[1:4]]
    products = torch.empty_like(coarse)
    sums = [
        torch.mul(fine[:, d, h, w], coarse, out=products).sum((0, 1)).sum((0, 1), dtype=torch.float32)
        for d, h, w in itertools.product(*along_axes)
    ]
    return torch.stack(sums, dim=1).view(-1, 1, kernel, kernel, kernel)


# As operators, the two pass through autograd and torch.compile whole.
_convolve_op = torch.library.custom_op("nnunet_ext::depthwise", _convolve, mutates_args=())
_weight_gradient_op = torch.library.custom_op(
    "nnunet_ext::depthwise_weights", _weight_gradient, mutates_args=()
)


@_convolve_op.register_fake
def _(tokens: Tensor, weight: Tensor, grid: Sequence[int], stride: int, transposed: bool) -> Tensor:
    return tokens.new_empty(tokens.shape[0], *grid, tokens.shape[-1])


@_weight_gradient_op.register_fake
def _(fine: Tensor, coarse: Tensor, kernel: int, stride: int) -> Tensor:
    return fine.new_empty(fine.shape[-1], 1, kernel, kernel, kernel, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, weight, _, ctx.stride, ctx.transposed = inputs
    ctx.save_for_backward(tokens, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    tokens, weight = ctx.saved_tensors
    gradient = gradient.contiguous()
    of_tokens = _convolve_op(gradient, weight, tokens.shape[1:4], ctx.stride, not ctx.transposed)
    fine, coarse = (gradient, tokens) if ctx.transposed else (tokens, gradient)
    of_weight = _weight_gradient_op(fine, coarse, weight.shape[2], ctx.stride)
    return of_tokens, of_weight.to(weight.dtype), None, None, None


_convolve_op.register_autograd(_backward, setup_context=_remember)
