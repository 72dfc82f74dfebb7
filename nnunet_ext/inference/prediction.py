"""One case's result."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.inference.meaning import Channels
from nnunet_ext.morphology import Box, bounding_box, in_all_channels
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume


@dataclass(frozen=True)
class Estimate:
    """An ensemble's probabilities within `box`. The rest of `grid` is background."""

    probabilities: Tensor
    channels: Channels
    grid: Grid
    box: Box

    def mask(self) -> Volume:
        labels = np.zeros(self.grid.shape, np.uint8, order="F")
        labels[self.box] = self.channels.decode(self.probabilities).cpu().numpy()
        return Volume(labels, self.grid)


@dataclass(frozen=True)
class Prediction:
    mask: Volume
    """`mask.data` has the task's label numbers, in the input's own axis order."""
    volumes_ml: dict[str, float]
    flags: list[str]
    """Reasons to look at it, such as `empty`. docs/prediction.md lists them."""
    subtype: int | None
    estimate: Estimate
    task: Task

    @classmethod
    def of(cls, mask: Volume, estimate: Estimate, task: Task, subtype: int | None = None) -> "Prediction":
        flags = list(_doubts(estimate, int(np.count_nonzero(mask.data))))
        return cls(mask, volumes_ml(mask, task), flags, subtype, estimate, task)

    @property
    def probabilities(self) -> dict[str, NDArray[np.float32]]:
        """Each tissue's or region's probability before post-processing, on the mask's grid."""
        estimate, names = self.estimate, self.estimate.channels.names(self.task)
        whole = np.zeros((len(names), *estimate.grid.shape), np.float32)
        whole[in_all_channels(estimate.box)] = estimate.probabilities.cpu().numpy()
        return dict(zip(names, whole, strict=True))


def _doubts(estimate: Estimate, tumour_voxels: int) -> Iterator[str]:
    if not tumour_voxels:
        yield "empty"
        return
    certainty = estimate.channels.tumour(estimate.probabilities).sub_(0.5).abs_()
    if (certainty < 0.25).count_nonzero() > tumour_voxels / 2:
        yield "uncertain"


def volumes_ml(mask: Volume, task: Task) -> dict[str, float]:
    voxels = np.bincount(mask.data[bounding_box(mask.data)].ravel("K"), minlength=task.label_count)
    return {
        region: round(int(voxels[task.numbers(region)].sum()) * mask.grid.voxel_mm3 / 1000, 3)
        for region in task.all_regions
    }
