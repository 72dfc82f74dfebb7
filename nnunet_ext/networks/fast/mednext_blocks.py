"""MedNeXt's three blocks. On a GPU, and in prediction, their wide hidden layer is never stored whole."""

from typing import Any

import torch
from monai.networks.blocks.mednext_block import MedNeXtBlock, MedNeXtDownBlock, MedNeXtUpBlock
from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.fast.convolution import channels_last, convolved, linear
from nnunet_ext.networks.fast.depthwise import is_depthwise
from nnunet_ext.networks.fast.devices import CHUNK, predicting, uses_tensor_cores, working_dtype
from nnunet_ext.networks.fast.form import Form
from nnunet_ext.networks.fast.joining import copy_strided
from nnunet_ext.networks.fast.memory import new_empty, new_zeros
from nnunet_ext.networks.fast.norm import is_instance_norm, normalised, rows

# Wider blocks have few voxels and large weights, which suit cuBLAS better than the fused kernel.
WIDEST_FUSED = 128


class _Bottleneck(Form):
    @staticmethod
    def suits(layer: Any) -> bool:
        usual = layer.dim == "3d" and not layer.global_resp_norm and is_instance_norm(layer.norm)
        return usual and is_depthwise(layer.conv1) and getattr(layer, "resample_do_res", layer.do_res)

    @staticmethod
    def _tokens(features: Tensor) -> Tensor:
        return channels_last(features, working_dtype(features)).movedim(1, -1).contiguous()

    def _branch(self: Any, tokens: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        """Depthwise convolution, norm, expansion, GELU, compression with `bias`, and the residual."""
        features = convolved(tokens.movedim(-1, 1), self.conv1)
        expand, compress = self.conv2, self.conv3
        narrow = max(expand.in_channels, compress.out_channels) <= WIDEST_FUSED
        if narrow and uses_tensor_cores(tokens) and not torch.compiler.is_compiling():
            from nnunet_ext.kernels.bottleneck import apply_bottleneck

            # The depthwise bias cancels in the norm, but optimisers and DDP expect a gradient for it.
            shift = self.norm.bias if predicting() else self.norm.bias + 0 * self.conv1.bias
            parameters = self.norm.weight, shift, expand.weight, expand.bias, compress.weight, bias
            added = None if residual is None else residual.flatten(1, 3)
            result = apply_bottleneck(rows(features), added, parameters, self.norm.eps)
            return result.view(len(features), *features.shape[2:], -1)

        def mix(part: Tensor) -> Tensor:
            return linear(linear(part, expand.weight, expand.bias, gelu=True), compress.weight, bias)

        tokens = normalised(features, self.norm, cancelled=self.conv1.bias).movedim(1, -1)
        if not (predicting() and tokens.is_cpu):
            return mix(tokens) if residual is None else mix(tokens) + residual
        same_width = expand.in_channels == compress.out_channels
        result = tokens if same_width else new_empty(tokens, (*tokens.shape[:-1], compress.out_channels))
        step = max(CHUNK // expand.out_channels, 256)
        sources, targets = (whole.flatten(0, 3).split(step) for whole in (tokens, result))
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if residual is None:
                target.copy_(mix(source))
            else:
                torch.add(mix(source), residual.flatten(0, 3)[index * step : (index + 1) * step], out=target)
        return result


class Block(_Bottleneck, MedNeXtBlock):
    def forward(self: Any, x: Tensor) -> Tensor:
        tokens = self._tokens(x)
        return torch.movedim(self._branch(tokens, self.conv3.bias, tokens), -1, 1)


class DownBlock(_Bottleneck, MedNeXtDownBlock):
    def forward(self: Any, x: Tensor) -> Tensor:
        tokens = self._tokens(x)
        residual = linear(tokens[:, ::2, ::2, ::2].contiguous(), self.res_conv.weight, self.res_conv.bias)
        return torch.movedim(self._branch(tokens, self.conv3.bias, residual), -1, 1)


class UpBlock(_Bottleneck, MedNeXtUpBlock):
    def forward(self: Any, x: Tensor) -> Tensor:
        tokens = self._tokens(x)
        # The shortcut adds its bias to every voxel, and its product to only one in eight.
        result = _padded_in_front(self._branch(tokens, self.conv3.bias + self.res_conv.bias))
        result[:, 1::2, 1::2, 1::2] += linear(tokens, self.res_conv.weight.transpose(0, 1), None)
        return result.movedim(-1, 1)


def _padded_in_front(tokens: Tensor) -> Tensor:
    if not predicting():
        return functional.pad(tokens, (0, 0, 1, 0, 1, 0, 1, 0))
    batch, depth, height, width, channels = tokens.shape
    result = new_zeros(tokens, (batch, depth + 1, height + 1, width + 1, channels))
    copy_strided(result[:, 1:, 1:, 1:], tokens)
    return result


FORMS = (Block, DownBlock, UpBlock)
