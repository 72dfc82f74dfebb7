"""nnU-Net's augmentation and the multi-encoder paper's, on any device.

Every random choice but the noise is a plain number drawn on the host, so nothing here waits for a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from nnunet_ext.trainers.case_store import Scan
from nnunet_ext.trainers.geometry import OUTSIDE, Matrix
from nnunet_ext.trainers.sampling import Voxel

# The multi-encoder paper does not give the range. This is a tenth of the normalised intensities' spread.
INTENSITY_RANGE = 0.1
TINY = 1e-7


@dataclass(frozen=True)
class Augmentation:
    """This one changes nothing, which is what validation wants."""

    patch: Voxel
    window: Voxel
    """The box around the patch that a warp may draw on."""

    def draw_warp(self, random: Generator) -> Matrix | None:
        return None

    def apply(self, scan: Scan, random: Generator) -> Scan:
        """May overwrite `scan`."""
        return scan


class FlipsAndIntensity(Augmentation):
    def apply(self, scan: Scan, random: Generator) -> Scan:
        scale, shift = random.uniform(-INTENSITY_RANGE, INTENSITY_RANGE, 2).tolist()
        scan.image.mul_(1 + scale).add_(shift)
        return _mirrored(scan, random)


@dataclass(frozen=True)
class StockAugmentation(Augmentation):
    """The transforms of `nnUNetTrainer.get_training_transforms`, in its order and with its odds."""

    angles: tuple[float, float]
    in_plane: bool
    """Thick slices are only turned and scaled within their plane."""
    masked: Sequence[bool]
    """For each channel, whether it was normalised within the head, and so must stay 0 outside it."""

    def draw_warp(self, random: Generator) -> Matrix | None:
        turns, scales = random.random(2) < 0.2
        if not (turns or scales):
            return None
        angles = random.uniform(*self.angles, 3) if turns else np.zeros(3)
        factors = np.full(3, random.uniform(0.7, 1.4) if scales else 1.0)
        if self.in_plane:
            angles[1:], factors[0] = 0, 1
        return np.asarray(Rotation.from_euler("xyz", angles).as_matrix() * factors)

    def apply(self, scan: Scan, random: Generator) -> Scan:
        image = scan.image

        def channels(odds: float, odds_of_each: float = 1) -> list[Tensor]:
            is_applied = random.random() < odds
            return [channel for channel in image if random.random() < odds_of_each] if is_applied else []

        def around_one(low: float, high: float) -> float:
            return random.uniform(low, 1) if random.random() < 0.5 else random.uniform(1, high)

        if random.random() < 0.1:
            image.add_(torch.randn_like(image), alpha=random.uniform(0, 0.1))
        for channel in channels(0.2, 0.5):
            blur(channel, random.uniform(0.5, 1, 3).tolist())
        for channel in channels(0.15):
            channel.mul_(around_one(0.75, 1.25))
        for channel in channels(0.15):
            stretch_contrast(channel, around_one(0.75, 1.25))
        for channel in channels(0.25, 0.5):
            share = random.uniform(0.5, 1)
            coarsen(channel, [1 if self.in_plane else share, share, share])
        for channel in channels(0.1):
            bend(channel.neg_(), around_one(0.7, 1.5))
            channel.neg_()
        for channel in channels(0.3):
            bend(channel, around_one(0.7, 1.5))
        outside = scan.mask[0] == OUTSIDE
        for channel, is_masked in zip(image, self.masked, strict=True):
            if is_masked:
                channel.masked_fill_(outside, 0)
        return _mirrored(scan, random)


def _mirrored(scan: Scan, random: Generator) -> Scan:
    axes = [axis for axis in (1, 2, 3) if random.random() < 0.5]
    return Scan(scan.image.flip(axes), scan.mask.flip(axes)) if axes else scan


def blur(channel: Tensor, sigmas: Sequence[float]) -> None:
    """A Gaussian, as shifted sums: a convolution would need its weights sent to the device."""
    radii = [int(3 * sigma + 0.25) for sigma in sigmas]
    blurred = functional.pad(channel[None], np.repeat(radii[::-1], 2).tolist(), mode="reflect")[0]
    for axis, (sigma, radius) in enumerate(zip(sigmas, radii, strict=True)):
        bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        first, *others = (bell / bell.sum()).tolist()
        padded, side = blurred, channel.shape[axis]
        blurred = padded.narrow(axis, 0, side) * first
        for shift, weight in enumerate(others, start=1):
            blurred.add_(padded.narrow(axis, shift, side), alpha=weight)
    channel.copy_(blurred)


def stretch_contrast(channel: Tensor, factor: float) -> None:
    mean, (low, high) = channel.mean(), channel.aminmax()
    channel.sub_(mean).mul_(factor).add_(mean).clamp_(low, high)


def coarsen(channel: Tensor, shares: Sequence[float]) -> None:
    """As if it had been scanned with this share of the voxels along each axis."""
    shape = [round(side * share) for side, share in zip(channel.shape, shares, strict=True)]
    coarse = functional.interpolate(channel[None, None], shape, mode="nearest-exact")
    channel.copy_(functional.interpolate(coarse, channel.shape, mode="trilinear")[0, 0])


def bend(channel: Tensor, gamma: float) -> None:
    """A gamma curve over the channel's range, after which its mean and spread are restored."""
    mean, spread, (low, high) = channel.mean(), channel.std(), channel.aminmax()
    channel.sub_(low).div_((high - low).clamp_min(TINY)).pow_(gamma)
    channel.sub_(channel.mean()).mul_(spread / channel.std().clamp_min(TINY)).add_(mean)
