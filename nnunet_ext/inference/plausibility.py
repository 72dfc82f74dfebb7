"""Noticing input that is unlike a model's training data."""

import math
from collections.abc import Mapping

import numpy as np

from nnunet_ext.errors import InputError
from nnunet_ext.inference.models import Model
from nnunet_ext.morphology import Box
from nnunet_ext.volumes import Grid, Volume

# Brains reach 2 litres and fit a box of about 3.2. With the skull, a head has 3 litres or more.
LARGEST_BRAIN_L, LARGEST_BRAIN_BOX_L = 2.3, 4.5
# A brain fills about half of its box.
MAX_SHARE_OF_BOX = 0.75
# Beyond this ratio, nnU-Net itself no longer interpolates between slices.
THICK_SLICES = 3
# Registered brains share nearly all their voxels, and a shift of a centimetre leaves about 0.8.
LEAST_SHARED_OUTLINE = 0.85


def require_like_training_data(images: Mapping[str, Volume], box: Box, model: Model) -> None:
    """The plans tell of skull stripping by normalising within a mask, and by their scans' extent."""
    plans = model.plans
    extent = zip(
        plans.original_median_shape_after_transp, plans.original_median_spacing_after_transp, strict=True
    )
    typical_box = math.prod(voxels * mm for voxels, mm in extent) / 1e6
    if not any(model.configuration.use_mask_for_norm) or typical_box > LARGEST_BRAIN_BOX_L:
        return
    for sequence in model.dataset.sequences:
        image = images[sequence]
        litres = np.count_nonzero(image.data[box]) * image.grid.voxel_mm3 / 1e6
        if litres > max(LARGEST_BRAIN_L, MAX_SHARE_OF_BOX * typical_box):
            cause = (
                f"is non-zero in {litres:.1f} litres, so it has a skull or a background, "
                f"but {model.folder.name} was trained on brains alone"
            )
            remedy = "Set all outside the brain to 0 with HD-BET or SynthStrip, or pass --allow-skull"
            raise InputError.at(image.grid.path, cause, remedy)


def has_thick_slices(grid: Grid, model: Model) -> bool:
    return bool(grid.spacing.max() > THICK_SLICES * max(model.plans.original_median_spacing_after_transp))


def outlines_differ(images: Mapping[str, Volume], model: Model) -> bool:
    """Stripped sequences that are registered to each other are non-zero in much the same voxels."""
    brains = np.array([images[name].data[::4, ::4, ::4] != 0 for name in model.dataset.sequences])
    is_stripped = any(model.configuration.use_mask_for_norm)
    return is_stripped and bool(brains.all(0).sum() < LEAST_SHARED_OUTLINE * brains.any(0).sum())
