"""The network of "Enhanced Segmentation of Glioma Subregions via Modality-Aware Encoding and Channel-Wise
Attention in Multimodal MRI".

The paper leaves these open: the widths, the 1x1x1 shortcut in each block, a fourth SE block that closes the
bottleneck, the initial weights, and the padding of odd sizes. The choices here give its 11.2 M parameters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.parts import SigmoidHead, cropped, padded

# The outputs of the two blocks at each level, from full resolution down.
SIDE_ENCODER = ((2, 4), (8, 16), (32, 64))
MAIN_ENCODER = ((4, 8), (16, 32), (64, 128))
BOTTLENECK = (256, 512)
# From the bottleneck up: the transposed convolution's output, then those of the level's blocks.
DECODER = ((256, 256, 128), (64, 64, 32), (16, 16))
STRIDE = 2 ** len(MAIN_ENCODER)
# Narrowing stops here, where fewer channels cost accuracy and save no time.
NARROWEST = 8


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(inputs, outputs, 3, padding=1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(0.01, inplace=True),
        )
        self.shortcut = nn.Sequential(nn.Conv3d(inputs, outputs, 1), nn.InstanceNorm3d(outputs, affine=True))

    def forward(self, features: Tensor) -> Tensor:
        return torch.add(self.body(features), self.shortcut(features))


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(channels, channels // 4, bias=False),
            nn.GELU(),
            nn.Dropout(0.2),
            nn.Linear(channels // 4, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.mul(features, self.gate(features.mean(dim=(2, 3, 4)))[..., None, None, None])


def _blocks(inputs: int, widths: Sequence[int]) -> list[nn.Module]:
    return [ResidualBlock(*pair) for pair in zip([inputs, *widths], widths, strict=False)]


class Encoder(nn.Module):
    """Returns each level's features, finest first. Levels from the third down end in an SE block."""

    def __init__(self, channels: Sequence[int], levels: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.channels = list(channels)
        self.widths = [widths[-1] for widths in levels]
        self.levels = nn.ModuleList()
        for depth, (inputs, widths) in enumerate(zip([len(channels), *self.widths], levels, strict=False)):
            attention = [SqueezeExcitation(widths[-1])] if depth >= 2 else []
            self.levels.append(nn.Sequential(*_blocks(inputs, widths), *attention))

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.levels[0](torch.stack([image[:, channel] for channel in self.channels], dim=1))]
        for level in self.levels[1:]:
            features.append(level(functional.max_pool3d(features[-1], 2)))
        return features


class DecoderLevel(nn.Module):
    def __init__(self, inputs: int, skip_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(inputs, widths[0], 2, stride=2)
        self.blocks = nn.Sequential(*_blocks(widths[0] + skip_channels, widths[1:]))

    def forward(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        merged: Tensor = self.blocks(torch.cat([self.up(features), *skips], dim=1))
        return merged


class MultiEncoderSE(nn.Module):
    """Maps (batch, channel, *size) images of any size to the logits of a `SigmoidHead`.

    `encoder_channels` lists the input channels of each encoder. The last is the main encoder, which is twice
    as wide and alone feeds the bottleneck. `width` scales every layer.
    """

    def __init__(
        self,
        encoder_channels: Sequence[Sequence[int]],
        outputs: int,
        *,
        width: float = 1.0,
        background: bool = False,
    ) -> None:
        super().__init__()

        def scaled(levels: Sequence[Sequence[int]]) -> list[list[int]]:
            return [[max(round(n * width), min(n, NARROWEST)) for n in widths] for widths in levels]

        *side_channels, main_channels = encoder_channels
        encoders = [Encoder(channels, scaled(SIDE_ENCODER)) for channels in side_channels]
        encoders.append(Encoder(main_channels, scaled([*MAIN_ENCODER, BOTTLENECK])))
        self.encoders = nn.ModuleList(encoders)
        self.decoder = nn.ModuleList()
        inputs = encoders[-1].widths[-1]
        for depth, widths in zip(reversed(range(len(DECODER))), scaled(DECODER), strict=True):
            self.decoder.append(DecoderLevel(inputs, sum(e.widths[depth] for e in encoders), widths))
            inputs = widths[-1]
        self.head = SigmoidHead(inputs, outputs, background=background)

    def forward(self, image: Tensor) -> Tensor:
        whole = padded(image, STRIDE)
        pyramids = [encoder(whole) for encoder in self.encoders]
        features = pyramids[-1].pop()
        for level in self.decoder:
            features = level(features, [pyramid.pop() for pyramid in pyramids])
        return cropped(self.head(features), image)


def group_sequences(sequences: Sequence[str]) -> list[list[int]]:
    """Assign channels to encoders by name: T1, then T2, then T1CE with FLAIR and any further sequences.

    An encoder with no sequence is left out, so that a single sequence gets the main encoder alone.
    """
    side_names, main_order = ("t1n", "t2w"), {"t1c": 0, "t2f": 1}
    groups = [[index for index, name in enumerate(sequences) if name == side] for side in side_names]
    rest = [index for index, name in enumerate(sequences) if name not in side_names]
    groups.append(sorted(rest, key=lambda index: (main_order.get(sequences[index], 2), sequences[index])))
    return [group for group in groups if group]
