"""nnU-Net's default resampling, as one matrix product for each axis, on the data's own device."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy import ndimage
from torch import Tensor

_DEFAULT = "resample_data_or_seg_to_shape"


def resampled(
    configuration: ConfigurationManager,
    kind: Literal["data", "probabilities"],
    channels: Tensor,
    shape: Sequence[int],
    spacing: Sequence[float],
    new_spacing: Sequence[float],
) -> Tensor:
    """As the plans' function for this `kind` would give it."""
    name = f"resampling_fn_{kind}"
    if channels.shape[1:] == tuple(shape):
        return channels
    if configuration.configuration[name] != _DEFAULT:
        function = getattr(configuration, name)
        return torch.as_tensor(function(channels.cpu(), shape, spacing, new_spacing)).float()
    options = configuration.configuration[f"{name}_kwargs"]
    thick = _thick_axis(options, spacing, new_spacing)
    smooth = [axis for axis in range(3) if axis != thick]
    result = channels.new_empty((len(channels), *shape))
    for channel, target in zip(channels, result, strict=True):
        # A spline overshoots at edges, and nnU-Net cuts it back to the range that it was made from.
        limits = channel.amin(smooth, keepdim=True), channel.amax(smooth, keepdim=True)
        for axis in smooth:
            channel = _along(channel, axis, shape[axis], options.get("order", 3))
        channel = channel.clamp(*limits)
        target[:] = (
            channel if thick is None else _along(channel, thick, shape[thick], options.get("order_z", 0))
        )
    return result


def _thick_axis(
    options: Mapping[str, Any], spacing: Sequence[float], new_spacing: Sequence[float]
) -> int | None:
    """The axis across thick slices, which has an order of its own."""
    # It brings pandas along, which commands that never resample should not wait for.
    from nnunetv2.preprocessing.resampling.default_resampling import (
        ANISO_THRESHOLD,
        determine_do_sep_z_and_axis,
    )

    threshold = options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD)
    _, axis = determine_do_sep_z_and_axis(
        options.get("force_separate_z", False), spacing, new_spacing, threshold
    )
    return None if axis is None else int(axis)


def _along(volume: Tensor, axis: int, length: int, order: int) -> Tensor:
    side = volume.shape[axis]
    if side == length:
        return volume
    places = side / length * (np.arange(length) + 0.5) - 0.5
    shares = ndimage.map_coordinates(
        np.eye(side), np.meshgrid(np.arange(side), places), order=order, mode="nearest"
    )
    # The spline's far tails would be denormal numbers, which a CPU multiplies very slowly.
    matrix = volume.new_tensor(shares.round(9))
    return (volume.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
