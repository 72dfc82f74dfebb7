"""The trainers. Each is a network and a recipe.

MONAI takes seconds to import, so only the networks that need it do, when they are built.
"""

import math
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

from nnunet_ext.dataset_json import DatasetJson
from nnunet_ext.networks.multi_encoder import MultiEncoderSE, group_sequences
from nnunet_ext.networks.segformer3d import SegFormer3D
from nnunet_ext.settings import Settings
from nnunet_ext.trainers import recipes
from nnunet_ext.trainers.base import BaseTrainer
from nnunet_ext.trainers.transfer import Weights

__all__ = [
    "nnUNetTrainerFast",
    "nnUNetTrainerMedNeXt",
    "nnUNetTrainerMultiEncoderSE",
    "nnUNetTrainerSegFormer3D",
    "nnUNetTrainerSwinUNETR",
]


class nnUNetTrainerMultiEncoderSE(BaseTrainer):
    default_recipe, paper_recipe = recipes.SIGMOID_DICE, recipes.SIGMOID_DICE_PAPER

    @classmethod
    def implied_settings(cls, dataset: DatasetJson) -> Settings:
        return super().implied_settings(dataset) | Settings(
            encoder_channels=group_sequences(dataset.sequences)
        )

    @classmethod
    def build_network(cls, settings: Settings, inputs: int, outputs: int) -> nn.Module:
        background = settings.background_logit
        return MultiEncoderSE(
            settings.encoder_channels, outputs - background, width=settings.width, background=background
        )

    def initialize(self) -> None:
        super().initialize()
        sequences = self.dataset.sequences
        groups = [" + ".join(sequences[index] for index in group) for group in self.settings.encoder_channels]
        self.print_to_log_file(f"Encoders: {'; '.join(groups)}")


class nnUNetTrainerSegFormer3D(BaseTrainer):
    default_recipe, paper_recipe = recipes.SIGMOID_DICE, recipes.SIGMOID_DICE_PAPER

    @classmethod
    def build_network(cls, settings: Settings, inputs: int, outputs: int) -> nn.Module:
        background = settings.background_logit
        return SegFormer3D(inputs, outputs - background, width=settings.width, background=background)


class nnUNetTrainerSwinUNETR(BaseTrainer):
    default_recipe, paper_recipe = recipes.SWIN_UNETR, recipes.SWIN_UNETR_PAPER

    @classmethod
    def build_network(cls, settings: Settings, inputs: int, outputs: int) -> nn.Module:
        from nnunet_ext.networks.swin_unetr import SwinUNETR

        return SwinUNETR(inputs, outputs, width=settings.width, checkpointing=settings.checkpointing)


class nnUNetTrainerMedNeXt(BaseTrainer):
    default_recipe, paper_recipe = recipes.MEDNEXT, recipes.MEDNEXT_PAPER
    deeply_supervised = True

    @classmethod
    def build_network(cls, settings: Settings, inputs: int, outputs: int) -> nn.Module:
        from nnunet_ext.networks.mednext import MedNeXt

        shape = settings.model_dump(include={"size", "kernel", "width", "checkpointing"})
        return MedNeXt(inputs, outputs, **shape)

    @classmethod
    def fitted_plan(cls, planned: dict[str, Any], widening: float) -> dict[str, Any]:
        # The coarse heads line up with their targets only if every halving is exact.
        return _divisible(planned["patch_size"], [16] * 3)

    @staticmethod
    def renamed_weights(weights: Weights) -> Weights:
        from nnunet_ext.networks.mednext import from_original_names

        return from_original_names(weights)

    def _get_deep_supervision_scales(self) -> list[list[float]]:
        return [[0.5**level] * 3 for level in range(5)]


class nnUNetTrainerFast(BaseTrainer):
    """Whatever network the plans name, with stock nnU-Net's weights' names and recipe."""

    default_recipe, paper_recipe = recipes.STOCK, recipes.STOCK_PAPER
    deeply_supervised = takes_2d_and_cascades = True
    build_network_architecture = staticmethod(nnUNetTrainer.build_network_architecture)
    set_deep_supervision_enabled = nnUNetTrainer.set_deep_supervision_enabled

    @classmethod
    def fitted_plan(cls, planned: dict[str, Any], widening: float) -> dict[str, Any]:
        architecture = planned["architecture"]
        arguments = architecture["arch_kwargs"]
        features = [max(round(count * widening), 4) for count in arguments["features_per_stage"]]
        strides = [math.prod(along_axis) for along_axis in zip(*arguments["strides"], strict=True)]
        scaled = architecture | {"arch_kwargs": arguments | {"features_per_stage": features}}
        return {"architecture": scaled} | _divisible(planned["patch_size"], strides)


def _divisible(patch_size: list[int], strides: list[int]) -> dict[str, list[int]]:
    """The next larger patch that the strides divide, with more than one voxel left at the coarsest level."""
    sides = [side + -side % stride for side, stride in zip(patch_size, strides, strict=True)]
    if sides == strides:
        sides[-1] *= 2
    return {"patch_size": sides}
