"""The blocks of stock nnU-Net's networks and of the multi-encoder network, with their norms fused."""

from typing import Any

from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from nnunet_ext.networks.fast.convolution import convolved, is_convolution
from nnunet_ext.networks.fast.form import Draw, Form
from nnunet_ext.networks.fast.joining import can_join, joined
from nnunet_ext.networks.fast.norm import is_instance_norm, normalised
from nnunet_ext.networks.multi_encoder import DecoderLevel, ResidualBlock


def can_fuse(convolution: Any = None, norm: Any = None, activation: Any = None, *others: Any) -> bool:
    leaky = type(activation) is nn.LeakyReLU and activation.negative_slope >= 0
    rectifies = leaky or activation is None or type(activation) is nn.ReLU
    return is_convolution(convolution) and is_instance_norm(norm) and rectifies and not others


def fused(
    features: Tensor, convolution: Any, norm: Any, activation: Any = None, *, residual: Tensor | None = None
) -> Tensor:
    """`activation(norm(convolution(features)) + residual)`, for layers that `can_fuse`."""
    slope = 1.0 if activation is None else getattr(activation, "negative_slope", 0.0)
    unbiased = convolved(features, convolution)
    return normalised(unbiased, norm, residual=residual, slope=slope, cancelled=convolution.bias)


class StockBlock(Form, ConvDropoutNormReLU):
    all_modules: nn.Sequential

    @staticmethod
    def suits(layer: Any) -> bool:
        return can_fuse(*layer.all_modules)

    def forward(self, x: Tensor) -> Tensor:
        return fused(x, *self.all_modules)


class StockResidualBlock(Form, BasicBlockD):
    @staticmethod
    def suits(layer: Any) -> bool:
        extras = layer.apply_se or layer.apply_stochastic_depth
        return not extras and can_fuse(*layer.conv2.all_modules, layer.nonlin2)

    def forward(self: Any, x: Tensor) -> Tensor:
        return fused(self.conv1(x), self.conv2.conv, self.conv2.norm, self.nonlin2, residual=self.skip(x))


class StockDecoder(Form, UNetDecoder):
    @staticmethod
    def suits(layer: Any) -> bool:
        return len(layer.transpconvs) > 0 and all(map(can_join, layer.transpconvs))

    def probe_arguments(self: Any, draw: Draw) -> list[Any]:
        # A norm over fewer voxels would amplify rounding errors.
        coarsest = (
            -(-side // step) for side, step in zip((2, 2, 4), self.transpconvs[0].stride, strict=True)
        )
        skips = [draw(1, self.transpconvs[0].in_channels, *coarsest)]
        for up in self.transpconvs:
            grid = (side * step for side, step in zip(skips[0].shape[2:], up.stride, strict=True))
            skips.insert(0, draw(1, up.out_channels, *grid))
        return [skips]

    def forward(self: Any, skips: list[Tensor]) -> Tensor | list[Tensor]:
        features, logits = skips[-1], []
        levels = zip(self.transpconvs, self.stages, self.seg_layers, skips[-2::-1], strict=True)
        for up, stage, head, skip in levels:
            features = stage(joined(features, up, [skip]))
            if self.deep_supervision or head is self.seg_layers[-1]:
                logits.append(head(features))
        return logits[::-1] if self.deep_supervision else logits[0]


class MultiEncoderBlock(Form, ResidualBlock):
    def forward(self, features: Tensor) -> Tensor:
        return fused(features, *self.shortcut, residual=fused(features, *self.body))


class MultiEncoderDecoderLevel(Form, DecoderLevel):
    def probe_arguments(self: Any, draw: Draw) -> list[Any]:
        skip_channels = self.blocks[0].body[0].in_channels - self.up.out_channels
        return [draw(1, self.up.in_channels, 1, 2, 3), [draw(1, skip_channels, 2, 4, 6)]]

    def forward(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        merged: Tensor = self.blocks(joined(features, self.up, skips))
        return merged


FORMS = (StockBlock, StockResidualBlock, StockDecoder, MultiEncoderBlock, MultiEncoderDecoderLevel)
