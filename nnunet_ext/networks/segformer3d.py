"""SegFormer3D (Perera et al., 2024), written from its description, with sigmoid outputs.

The original recovers its grid from the number of tokens, and so takes only cubes. This one keeps the grid.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.parts import SigmoidHead, cropped, padded


class Level(NamedTuple):
    kernel: int
    stride: int
    heads: int
    reduction: int
    """Keys and values come from a grid that is this much coarser."""


LEVELS = (Level(7, 4, 1, 4), Level(3, 2, 2, 2), Level(3, 2, 5, 1), Level(3, 2, 8, 1))
STRIDE = math.prod(level.stride for level in LEVELS)
HEAD_CHANNELS, DECODER_CHANNELS = 32, 256


class OnGrid(nn.Sequential):
    """Runs convolutional layers on tokens, which here are always (batch, depth, height, width, channel)."""

    def forward(self, input: Tensor) -> Tensor:
        grid: Tensor = super().forward(input.movedim(-1, 1))
        return grid.movedim(1, -1)


class Attention(nn.Module):
    def __init__(self, channels: int, level: Level) -> None:
        super().__init__()
        self.heads = level.heads
        self.query = nn.Linear(channels, channels)
        self.reduce = nn.Sequential()
        if level.reduction > 1:
            coarsen = nn.Conv3d(channels, channels, level.reduction, stride=level.reduction)
            self.reduce.extend([OnGrid(coarsen), nn.LayerNorm(channels)])
        self.key_value = nn.Linear(channels, 2 * channels)
        self.output = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.query(tokens), *self.key_value(self.reduce(tokens)).chunk(2, dim=-1)
        query, key, value = (
            p.flatten(1, 3).unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in projections
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        result: Tensor = self.output(attended.transpose(1, 2).reshape(tokens.shape))
        return result


class Block(nn.Module):
    def __init__(self, channels: int, level: Level) -> None:
        super().__init__()
        wide = 4 * channels
        self.attention = nn.Sequential(nn.LayerNorm(channels), Attention(channels, level))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, wide),
            OnGrid(nn.Conv3d(wide, wide, 3, padding=1, groups=wide), nn.BatchNorm3d(wide)),
            nn.GELU(),
            nn.Linear(wide, channels),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return torch.add(tokens, self.feed_forward(tokens))


class Fusion(nn.Sequential):
    """Mixes the features of all levels, finest first, on the finest one's grid."""

    def __init__(self, channels: int) -> None:
        mix = nn.Conv3d(len(LEVELS) * channels, channels, 1, bias=False)
        super().__init__(mix, nn.BatchNorm3d(channels), nn.ReLU(inplace=True))

    def forward(self, levels: list[Tensor]) -> Tensor:
        finest, *coarser = levels
        resized = [functional.interpolate(level, finest.shape[2:], mode="trilinear") for level in coarser]
        fused: Tensor = super().forward(torch.cat([*resized[::-1], finest], dim=1))
        return fused


class SegFormer3D(nn.Module):
    """Maps (batch, channel, *size) images of any size to the logits of a `SigmoidHead`."""

    def __init__(self, inputs: int, outputs: int, *, width: float = 1.0, background: bool = False) -> None:
        super().__init__()
        per_head, decoded = (max(round(n * width), 8) for n in (HEAD_CHANNELS, DECODER_CHANNELS))
        self.stages, self.projections = nn.ModuleList(), nn.ModuleList()
        for level in LEVELS:
            channels = per_head * level.heads
            embed = OnGrid(nn.Conv3d(inputs, channels, level.kernel, level.stride, padding=level.kernel // 2))
            blocks = (Block(channels, level) for _ in range(2))
            self.stages.append(nn.Sequential(embed, nn.LayerNorm(channels), *blocks, nn.LayerNorm(channels)))
            self.projections.append(nn.Sequential(nn.Linear(channels, decoded), nn.LayerNorm(decoded)))
            inputs = channels
        self.fuse = Fusion(decoded)
        self.apply(_initialise)
        self.head = SigmoidHead(decoded, outputs, background=background)

    def forward(self, image: Tensor) -> Tensor:
        whole = padded(image, STRIDE)
        tokens, levels = whole.movedim(1, -1), []
        for stage, project in zip(self.stages, self.projections, strict=True):
            tokens = stage(tokens)
            levels.append(project(tokens).movedim(-1, 1))
        logits = self.head(self.fuse(levels))
        return cropped(functional.interpolate(logits, whole.shape[2:], mode="trilinear"), image)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv3d):
        fan_out = math.prod(module.kernel_size) * module.out_channels // module.groups
        nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
    else:
        return
    if module.bias is not None:
        nn.init.zeros_(module.bias)
