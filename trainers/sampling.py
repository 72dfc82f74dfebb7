"""Which case each patch comes from, and where in it."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nnunet_ext.settings import Settings

Voxel = NDArray[np.integer[Any]]


class Landmarks(NamedTuple):
    """A case's shape, and the samples of its voxels that preprocessing took."""

    shape: Voxel
    tissues: list[Voxel]
    """One array of voxels for each label or region that the case has."""
    annotated: list[Voxel]
    """With an ignore label, one array of voxels that do not carry it."""

    @classmethod
    def of(cls, shape: Sequence[int], locations: Mapping[Hashable, Any]) -> "Landmarks":
        landmarks = cls(np.array(shape), [], [])
        for labels, voxels in locations.items():
            # nnU-Net files the annotated voxels under all the labels, led by that of the outside.
            is_annotated = isinstance(labels, tuple) and -1 in labels
            if len(voxels):
                small = voxels[:, 1:].astype(np.min_scalar_type(max(shape)))
                (landmarks.annotated if is_annotated else landmarks.tissues).append(small)
        return landmarks


class Draw(NamedTuple):
    case: str
    on_tumour: bool
    random: Generator
    """The patch's own, so that the order in which threads finish changes nothing."""


def batches_per_pass(cases: Sequence[str], settings: Settings, whole_batch: int) -> int:
    return math.ceil(len(cases) * settings.patches_per_case / whole_batch)


@dataclass(frozen=True)
class Sampler:
    """Draws cases at random as nnU-Net does, or each once a pass as the papers do."""

    cases: Sequence[str]
    settings: Settings
    whole_batch: int
    """Counts the patches on all ranks."""
    tumour_share: float
    rank: int = 0
    ranks: int = 1
    first_batch: int = 0

    @property
    def batch_size(self) -> int:
        return len(range(self.rank, self.whole_batch, self.ranks))

    def draws(self) -> Iterator[Draw]:
        random = np.random.default_rng([np.random.randint(2**31), self.rank])
        anywhere = round(self.batch_size * (1 - self.tumour_share))
        for number in itertools.count(self.first_batch):
            for place, index in enumerate(self._batch(number, random)):
                # A share of a batch of one would be none, so there chance decides.
                on_tumour = place >= anywhere if self.whole_batch > 1 else random.random() < self.tumour_share
                yield Draw(self.cases[index], on_tumour, np.random.default_rng(random.integers(2**63)))

    def _batch(self, number: int, random: Generator) -> Voxel:
        if self.settings.sampling == "random":
            return random.integers(len(self.cases), size=self.batch_size)
        # Each batch is a function of its number, so ranks and resumed runs share out a pass without talking.
        which_pass, place = divmod(number, batches_per_pass(self.cases, self.settings, self.whole_batch))
        order = np.random.default_rng(which_pass).permutation(len(self.cases))
        places = range(place * self.whole_batch, (place + 1) * self.whole_batch)
        # A pass's last batch is filled up from its start.
        return order.repeat(self.settings.patches_per_case).take(places, mode="wrap")[self.rank :: self.ranks]

    def corner(self, draw: Draw, landmarks: Landmarks, patch: Voxel, window: Voxel) -> Voxel:
        """Where the window starts, within which augmentation turns the patch. It may jut out of the case."""
        overhang = window - np.minimum(patch, landmarks.shape)
        lowest = -overhang // 2
        if choices := (draw.on_tumour and landmarks.tissues) or landmarks.annotated:
            voxels = choices[draw.random.integers(len(choices))]
            corner = np.maximum(lowest, voxels[draw.random.integers(len(voxels))] - window // 2)
        else:
            corner = draw.random.integers(lowest, landmarks.shape - window - lowest, endpoint=True)
        if self.settings.sampling == "passes":
            # Along an axis on which the whole image fits, centring on the tumour would cut some of it off.
            corner = np.where(landmarks.shape <= patch, lowest, corner)
        return np.asarray(corner)
