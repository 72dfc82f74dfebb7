"""MedNeXt (Roy et al., 2023), from MONAI's blocks.

MONAI's own B, M and L give each down block the expansion of the level that it leaves. The original, and this
one, use that of the level it enters.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from monai.networks.blocks.mednext_block import (
    MedNeXtBlock,
    MedNeXtDownBlock,
    MedNeXtOutBlock,
    MedNeXtUpBlock,
)
from torch import Tensor, nn

from nnunet_ext.networks.parts import call_with_checkpointing, cropped, padded

DEPTH = 4


class Size(NamedTuple):
    """Both run through the encoder, the bottleneck and the decoder."""

    blocks: tuple[int, ...]
    expansions: tuple[int, ...]


SIZES = {
    "S": Size((2,) * 9, (2,) * 9),
    "B": Size((2,) * 9, (2, 3, 4, 4, 4, 4, 4, 3, 2)),
    "M": Size((3, 4, 4, 4, 4, 4, 4, 4, 3), (2, 3, 4, 4, 4, 4, 4, 3, 2)),
    "L": Size((3, 4, 8, 8, 8, 8, 8, 4, 3), (3, 4, 8, 8, 8, 8, 8, 4, 3)),
}


class MedNeXt(nn.Module):
    """Returns logits, or with `deep_supervision` a list of them from full resolution down to 1/16.

    `checkpointing` saves memory by computing each block again in the backward pass.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        size: str = "M",
        kernel: int = 3,
        width: float = 1.0,
        deep_supervision: bool = False,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.deep_supervision, self.checkpointing = deep_supervision, checkpointing
        blocks, expansions = SIZES[size]
        finest = max(round(32 * width), 4)
        channels = [finest * 2 ** min(stage, 2 * DEPTH - stage) for stage in range(2 * DEPTH + 1)]

        def block(kind: type[nn.Module], source: int, stage: int) -> nn.Module:
            return kind(
                channels[source], channels[stage], expansions[stage], kernel, use_residual_connection=True
            )

        self.stem = nn.Conv3d(inputs, finest, 1)
        self.stages = nn.ModuleList(
            nn.ModuleList(block(MedNeXtBlock, stage, stage) for _ in range(count))
            for stage, count in enumerate(blocks)
        )
        self.transitions = nn.ModuleList(
            block(MedNeXtDownBlock if stage < DEPTH else MedNeXtUpBlock, stage, stage + 1)
            for stage in range(2 * DEPTH)
        )
        # All heads always exist, since prediction loads the weights strictly.
        heads = nn.ModuleList(MedNeXtOutBlock(channels[level], outputs, "3d") for level in range(DEPTH + 1))
        self.head = nn.ModuleDict({"seg_layers": heads})

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        features = self.stem(padded(image, 2**DEPTH))
        skips: list[Tensor] = []
        decoded: list[Tensor] = []
        for stage, blocks in enumerate(self.stages):
            if stage:
                features = self._run(self.transitions[stage - 1], features)
            if stage > DEPTH:
                features = features + skips.pop()
            for block in blocks.children():
                features = self._run(block, features)
            (skips if stage < DEPTH else decoded).append(features)

        wanted = decoded[::-1] if self.deep_supervision else decoded[-1:]
        heads = zip(self.head["seg_layers"].children(), wanted, strict=False)
        logits = [cropped(head(level), image, 2**depth) for depth, (head, level) in enumerate(heads)]
        return logits if self.deep_supervision else logits[0]

    def _run(self, block: nn.Module, features: Tensor) -> Tensor:
        return call_with_checkpointing(block, features, enabled=self.checkpointing)


def from_original_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the weights of the authors' own implementation. Other keys are kept as they are."""
    names = {"bottleneck": f"stages.{DEPTH}"} | {f"out_{n}": f"head.seg_layers.{n}" for n in range(DEPTH + 1)}
    for level in range(DEPTH):
        names |= {
            f"enc_block_{level}": f"stages.{level}",
            f"down_{level}": f"transitions.{level}",
            f"up_{level}": f"transitions.{2 * DEPTH - 1 - level}",
            f"dec_block_{level}": f"stages.{2 * DEPTH - level}",
        }
    return {re.sub(r"^\w+", lambda m: names.get(m[0], m[0]), key): value for key, value in weights.items()}
