"""Convolutions and pooling that give their results channels-last."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.fast import onednn
from nnunet_ext.networks.fast.depthwise import depthwise, is_depthwise
from nnunet_ext.networks.fast.devices import predicting, uses_onednn, uses_triton, working_dtype
from nnunet_ext.networks.fast.folding import MIN_CHANNELS, choose_fold_factor, convolve_folded
from nnunet_ext.networks.fast.form import Draw, Form

POINT = (1, 1, 1)


def channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.channels_last_3d)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool = False) -> Tensor:
    """A 1x1x1 convolution of tokens, in their own type."""
    weight = weight.flatten(1).to(tokens.dtype)
    bias = None if bias is None else bias.to(tokens.dtype)
    if predicting() and uses_onednn(tokens):
        return onednn.linear(tokens, weight, bias, gelu=gelu)
    result = functional.linear(tokens, weight, bias)
    return functional.gelu(result) if gelu else result


def convolved(features: Tensor, layer: Any, bias: Tensor | None = None) -> Tensor:
    """What a `Conv3d` or `ConvTranspose3d` gives with `bias` in place of its own."""
    dtype = working_dtype(features)
    features = channels_last(features, dtype)
    bias = None if bias is None else bias.to(dtype)
    if is_depthwise(layer):
        result = depthwise(features, layer)
        return result if bias is None else result + bias.view(-1, *POINT)
    if uses_triton(features) and (factor := choose_fold_factor(layer, features.shape[-1])) > 1:
        return convolve_folded(features, layer.weight.to(dtype), bias, factor)
    weight = channels_last(layer.weight, dtype)
    if predicting() and uses_onednn(features) and not layer.transposed and layer.dilation == POINT:
        return onednn.convolve(features, weight, bias, layer.padding, layer.stride, layer.groups)
    if _is_pointwise(layer):
        weight = weight.transpose(0, 1) if layer.transposed else weight
        return linear(features.movedim(1, -1), weight, bias).movedim(-1, 1)
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
    thin = any(side < kernel for side, kernel in zip(features.shape[2:], layer.kernel_size, strict=True))
    if thin and features.is_cpu and dtype == torch.bfloat16 and torch.is_grad_enabled():
        # On a grid thinner than the kernel, oneDNN's bfloat16 gradient of the weights is garbage, or crashes.
        with torch.autocast("cpu", enabled=False):
            operands = features.float(), weight.float(), None if bias is None else bias.float()
            return torch.convolution(*operands, *geometry, layer.groups).to(dtype)
    return torch.convolution(features, weight, bias, *geometry, layer.groups)


def _is_pointwise(layer: Any) -> bool:
    unpadded = not any(layer.padding + layer.output_padding)
    return bool(layer.kernel_size == layer.stride == POINT and layer.groups == 1 and unpadded)


def is_convolution(layer: Any) -> bool:
    kinds = nn.Conv3d, nn.ConvTranspose3d, Convolution, TransposedConvolution
    return type(layer) in kinds and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


class Convolution(Form, nn.Conv3d):
    suits = staticmethod(is_convolution)

    def probe_arguments(self, draw: Draw) -> list[Any]:
        depth, height, width = (side * gap for side, gap in zip(self.kernel_size, self.dilation, strict=True))
        return [draw(1, self.in_channels, depth + 1, height + 2, MIN_CHANNELS * (width // 4 + 1))]

    def forward(self, input: Tensor) -> Tensor:
        return convolved(input, self, self.bias) if input.ndim == 5 else super().forward(input)


class TransposedConvolution(Form, nn.ConvTranspose3d):
    suits = staticmethod(is_convolution)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.ndim != 5 or output_size:
            return super().forward(input, output_size)
        return convolved(input, self, self.bias)


class AveragePool(Form, nn.AvgPool3d):
    """Torch's own changes the layout, and has no bfloat16 on the CPU."""

    kernel_size: Any

    @staticmethod
    def suits(layer: Any) -> bool:
        tiles = layer.kernel_size == layer.stride and not isinstance(layer.stride, int)
        return tiles and not (layer.padding or layer.ceil_mode or layer.divisor_override)

    def probe_arguments(self, draw: Draw) -> list[Any]:
        return [draw(1, 3, *(2 * side + 1 for side in self.kernel_size))]

    def forward(self, input: Tensor) -> Tensor:
        tokens = input.movedim(-4, -1)
        for axis, side in zip((-4, -3, -2), self.kernel_size, strict=True):
            whole_boxes = tokens.narrow(axis, 0, tokens.shape[axis] // side * side)
            first, *others = whole_boxes.unflatten(axis, (-1, side)).unbind(axis)
            tokens = sum(others, first)
        return torch.div(tokens, math.prod(self.kernel_size)).movedim(-1, -4)
