"""Normalising and resampling a scan as a model's plans say, and bringing the logits back."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nnunet_ext.errors import InputError
from nnunet_ext.inference.frames import Frame, axis_codes
from nnunet_ext.inference.models import Model
from nnunet_ext.inference.resampling import resampled
from nnunet_ext.morphology import Box
from nnunet_ext.volumes import MAX_VOXELS, Grid, Volume

log = logging.getLogger(__name__)

# DICOM's, and that of most BraTS scans.
USUAL_ORIENTATION = "LPS"


@dataclass(frozen=True)
class Prepared:
    image: Tensor
    frame: Frame
    properties: dict[str, Any]
    """nnU-Net's record of how it cropped and resampled."""


class _QuickResampling(ConfigurationManager):
    def resampling_fn_data(self, channels: NDArray[np.float32], *grids: Any) -> NDArray[np.float32]:
        stock = ConfigurationManager(self.configuration)
        return resampled(stock, "data", torch.from_numpy(channels), *grids).numpy()

    def resampling_fn_seg(self, brain: NDArray[np.int8], *_: Any) -> NDArray[np.int8]:
        return brain  # of no use after normalising


def preparation_key(model: Model) -> str:
    """Models with the same key share one prepared image."""
    plan = model.configuration.configuration
    steps = ("preprocessor", "spacing", "normalization", "use_mask", "resampling")
    return json.dumps(
        [
            model.dataset.sequences,
            model.orientation,
            model.plans.transpose_forward,
            model.plans.foreground_intensity_properties_per_channel,
            {key: plan[key] for key in sorted(plan) if key.startswith(steps)},
        ]
    )


def prepare(images: Mapping[str, Volume], box: Box, model: Model) -> Prepared:
    """`box` holds all non-zero voxels. nnU-Net crops to them too, but takes far longer to find them."""
    volumes = [images[sequence] for sequence in model.dataset.sequences]
    grid = volumes[0].grid
    if not model.orientation and axis_codes(grid) != USUAL_ORIENTATION:
        log.warning(
            "%s is turned to %s. %s does not reorient, and has no validation masks to show what it saw.",
            *(grid.path, USUAL_ORIENTATION, model.folder.name),
        )
    frame = Frame(grid, model.orientation or USUAL_ORIENTATION)
    _require_feasible(grid, box, model)
    channels = np.ascontiguousarray(np.concatenate([frame.entered(v.data[box][None]) for v in volumes]))
    with model.following_plans():
        plan = _QuickResampling(model.configuration.configuration)
        image, _, properties = model.configuration.preprocessor_class(verbose=False).run_case_npy(
            channels, None, {"spacing": frame.spacing}, model.plans, plan, {}
        )
    return Prepared(torch.as_tensor(image), frame, properties)


def _require_feasible(grid: Grid, box: Box, model: Model) -> None:
    """A header in metres or microns would make the resampled scan vanish, or fill all memory."""
    extent, planned = grid.spacing * [side.stop - side.start for side in box], model.configuration.spacing
    if extent.max() < max(planned) or extent.prod() > MAX_VOXELS * np.prod(planned):
        cause = f"has a head of {'x'.join(f'{side:.3g}' for side in extent)} mm, by its header"
        raise InputError.at(grid.path, cause, "Export it again, with its voxels' size in mm")


def unresampled(
    logits: Tensor, properties: Mapping[str, Any], plans: PlansManager, configuration: ConfigurationManager
) -> Tensor:
    """At the scan's own spacing."""
    shape = properties["shape_after_cropping_and_before_resampling"]
    spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    planned = [*spacing[: 3 - len(configuration.spacing)], *configuration.spacing]  # 2D keeps its slices
    return resampled(configuration, "probabilities", logits, shape, planned, spacing)


def uncropped(probabilities: Tensor, properties: Mapping[str, Any], plans: PlansManager) -> Tensor:
    """On the grid that nnU-Net's preprocessor was given."""
    sides = zip(properties["bbox_used_for_cropping"], properties["shape_before_cropping"], strict=True)
    margins = [int(margin) for (start, stop), side in list(sides)[::-1] for margin in (start, side - stop)]
    return functional.pad(probabilities, margins).permute(0, *(axis + 1 for axis in plans.transpose_backward))
