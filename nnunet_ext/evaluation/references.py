"""Reference masks, and preparing a prediction to be scored against one."""

from dataclasses import dataclass
from typing import Self

from nnunet_ext.alignment import pad_cropped_mask
from nnunet_ext.dataset_json import IGNORE_LABEL
from nnunet_ext.labels import add_ignore_label
from nnunet_ext.masks import MaskFile
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume


@dataclass(frozen=True)
class Reference:
    mask: Volume
    """With background where the file has the ignore label."""
    ignored: Volume | None
    """True where the file has the ignore label. None if its data set has no such label."""

    @classmethod
    def read(cls, file: MaskFile, task: Task) -> Self:
        if not file.numbering.ignore_label:
            return cls(file.read(task), None)
        extended_task = add_ignore_label(task)
        mask = file.read(extended_task)
        ignored = mask.data == extended_task.labels[IGNORE_LABEL]
        return cls(Volume(mask.data * ~ignored, mask.grid), Volume(ignored, mask.grid))

    def choose_grid(self, prediction_grid: Grid) -> Grid:
        """Return the grid to score on, which is the prediction's if the reference is cropped from it."""
        return pad_cropped_mask(self.mask, prediction_grid).grid

    def align_prediction(self, prediction: Volume) -> tuple[Volume, Volume]:
        """Return `prediction` without the ignored voxels, and the reference. A cropped one is padded."""
        mask = pad_cropped_mask(self.mask, prediction.grid)
        prediction = pad_cropped_mask(prediction, mask.grid)
        if self.ignored:
            ignored = pad_cropped_mask(self.ignored, mask.grid).data
            prediction = Volume(prediction.on(mask.grid).data * ~ignored, mask.grid)
        return prediction, mask
