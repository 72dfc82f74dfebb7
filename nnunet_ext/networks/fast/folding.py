"""Convolution of few channels on a GPU, with neighbouring voxels folded into the channel axis.

cuDNN and cuBLAS are fast only from about 8 channels on. In the channels-last layout, viewing `factor` voxels
along the width as one voxel with `factor` times the channels is free. Only the weight must be rearranged.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MIN_CHANNELS = 8


def choose_fold_factor(layer: Any, width: int) -> int:
    """Return how many voxels to fold for an input of this `width`, or 1 if the layer does not gain."""
    keeps_shape = all(size == 2 * pad + 1 for size, pad in zip(layer.kernel_size, layer.padding, strict=True))
    if layer.transposed or not keeps_shape or {*layer.stride, *layer.dilation, layer.groups} != {1}:
        return 1
    fewest = min(layer.in_channels, layer.out_channels)
    factor = MIN_CHANNELS // math.gcd(fewest, MIN_CHANNELS) if fewest < MIN_CHANNELS else 1
    return factor if width % factor == 0 else 1


def convolve_folded(features: Tensor, weight: Tensor, bias: Tensor | None, factor: int) -> Tensor:
    """Return the shape-preserving convolution of channels-last `features`."""
    outputs, inputs, *kernel_size = weight.shape
    span = kernel_size[2] * factor
    margin = (span + factor - 1 - kernel_size[2]) // 2
    # Window p holds the taps of the p-th voxel of a group, at their offsets among the neighbouring groups.
    windows = (
        functional.pad(weight, (margin, margin)).unfold(-1, span, 1).flip(-2).unflatten(-1, (-1, factor))
    )
    folded_weight = windows.permute(4, 0, 2, 3, 5, 6, 1).reshape(
        factor * outputs, *kernel_size, factor * inputs
    )
    folded_bias = None if bias is None else bias.repeat(factor)
    tokens = features.movedim(1, -1)
    folded = tokens.reshape(*tokens.shape[:3], -1, factor * inputs)
    if max(kernel_size) == 1:
        result = functional.linear(folded, folded_weight.flatten(1), folded_bias)
    else:
        padding = [size // 2 for size in kernel_size]
        operands = folded.movedim(-1, 1), folded_weight.movedim(-1, 1), folded_bias
        result = torch.conv3d(*operands, padding=padding).movedim(1, -1)
    return result.reshape(*tokens.shape[:4], outputs).movedim(-1, 1)
