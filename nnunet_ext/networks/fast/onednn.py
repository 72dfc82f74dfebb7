"""oneDNN's kernels for the CPU, called as torch's compiler calls them. They have no gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnunet_ext.networks.fast.memory import gets_huge_pages, new_zeros


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool) -> Tensor:
    activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    result: Tensor = torch.ops.mkldnn._linear_pointwise(tokens, weight.contiguous(), bias, *activation)
    return result


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    groups: int,
) -> Tensor:
    """For one sample with few channels or voxels, torch's own `conv3d` would choose a far slower kernel."""
    axes = zip(features.shape[2:], weight.shape[2:], padding, stride, strict=True)
    shape = len(features), *((n + 2 * pad - kernel) // step + 1 for n, kernel, pad, step in axes), len(weight)
    operands = features, weight, bias, padding, stride, (1, 1, 1), groups
    if not gets_huge_pages(features, shape):
        return torch.mkldnn_convolution(*operands)
    # Only the form that adds to a tensor lets us choose the result's memory.
    result = new_zeros(features, shape).movedim(-1, 1)
    torch.ops.mkldnn._convolution_pointwise_.binary(result, *operands, "add", None, None, [], None)
    return result
