"""The built-in engine: 14 features of a lesion's shape, and 93 of each sequence within it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from nnunet_ext.errors import InputError
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.radiomics.counting import Counts, Layout, ranked
from nnunet_ext.postprocessing.radiomics.lesions import NoLesion, largest_lesion
from nnunet_ext.postprocessing.radiomics.presets import PRESETS, Intensities
from nnunet_ext.postprocessing.radiomics.resampling import Resampling
from nnunet_ext.postprocessing.radiomics.shape import shape_features
from nnunet_ext.postprocessing.radiomics.texture import entropy, texture_features
from nnunet_ext.postprocessing.subtypes import Preset, require_preset
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume

Features = dict[str, float]

# Time grows with the cube of this. Only a scan that is blank around the lesion comes near it.
MAX_LEVELS = 1000
# This many float64 voxels stay in the processor's cache.
_CHUNK = 2**16
_THREAD_POOLS = ThreadpoolController()


def lesion_features(
    images: Mapping[str, Volume], mask: Volume, task: Task, preset: Preset = "default"
) -> Features:
    """The features of the mask's largest lesion, named like `shape_Sphericity` and `t1c_glcm_Contrast`.

    `images` are by sequence, and may be in any orientation. All values are finite. Raises `NoLesion` if
    there is nothing to measure.
    """
    require_preset(preset)
    # The matrices are small, and sharing them among threads takes several times as long as the work.
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        return _measured(images, mask, task, PRESETS[preset])


def features_or_reason(
    images: Mapping[str, Volume], mask: Volume, task: Task, preset: Preset
) -> Features | str:
    """The features that decide a mask's subtype, or why it can have none."""
    try:
        return lesion_features(images, mask, task, preset)
    except NoLesion as reason:
        return str(reason)


def _measured(images: Mapping[str, Volume], mask: Volume, task: Task, intensities: Intensities) -> Features:
    lesion = largest_lesion(images, mask, task)
    resampling = Resampling.of(lesion, task.radiomics_spacing)
    inside, spacing = (resampling or lesion).inside, (resampling or lesion).spacing

    values, ranks, levels = [], [], []
    for sequence, scan in lesion.scans.items():
        mean, deviation = _mean_and_deviation(images[sequence])
        raw = resampling.values(scan) if resampling else lesion.values(sequence).astype(np.float64)
        values.append((raw - mean) / deviation * intensities.scale)
        bins = np.floor(values[-1] / intensities.bin_width).astype(np.intp)
        rank, present = ranked(bins - (bins.min() - 1))
        if len(present) > MAX_LEVELS:
            raise NoLesion("too many grey levels")
        ranks.append(rank)
        levels.append(present)

    classes = {"shape": shape_features(inside, spacing)}
    counted = Layout(inside).count(ranks, levels)
    for sequence, voxels, rank, present, counts in zip(
        lesion.scans, values, ranks, levels, counted, strict=True
    ):
        if not len(counts.pairs):
            raise NoLesion("scattered by resampling")
        classes[f"{sequence}_firstorder"] = _first_order(voxels, rank, intensities.shift, spacing.prod())
        classes |= {f"{sequence}_{kind}": found for kind, found in texture_features(counts, present).items()}
    return {f"{kind}_{name}": float(found[name]) for kind, found in classes.items() for name in sorted(found)}


def _mean_and_deviation(image: Volume) -> tuple[float, float]:
    """Over the whole scan, background included, as pyradiomics normalises."""
    voxels = image.data.ravel("K")
    background, total, squares = voxels[0], 0.0, 0.0
    for start in range(0, len(voxels), _CHUNK):
        chunk = voxels[start : start + _CHUNK]
        offsets = chunk[chunk != background].astype(np.float64) - background
        total += offsets.sum()
        squares += np.einsum("i,i", offsets, offsets)
    if not math.isfinite(squares):
        cause = "holds NaN or infinite voxels"
        raise InputError.at(image.grid.path, cause, "Export it again, with 0 outside the brain")
    count = len(voxels)
    return background + total / count, math.sqrt((squares - total**2 / count) / (count - 1))


def _first_order(values: Floats, ranks: Counts, shift: float, voxel_mm3: float) -> dict[str, Any]:
    ordered, count = np.sort(values), len(values)
    places = np.array([0.1, 0.25, 0.5, 0.75, 0.9]) * (count - 1)
    below = places.astype(np.intp)
    tenth, lower, median, upper, ninetieth = ordered[below] + (places - below) * (
        ordered[below + 1] - ordered[below]
    )
    middle = ordered[ordered.searchsorted(tenth) : ordered.searchsorted(ninetieth, side="right")]
    mean = ordered.mean()
    offsets = ordered - mean
    squares = offsets**2
    variance = squares.mean()
    mean_square = variance + (mean + shift) ** 2
    shares = np.bincount(ranks)[1:] / count
    return {
        "10Percentile": tenth,
        "90Percentile": ninetieth,
        "Energy": mean_square * count,
        "Entropy": entropy(shares),
        "InterquartileRange": upper - lower,
        "Kurtosis": (squares**2).mean() / variance**2 if variance else 0,
        "Maximum": ordered[-1],
        "Mean": mean,
        "MeanAbsoluteDeviation": np.abs(offsets).mean(),
        "Median": median,
        "Minimum": ordered[0],
        "Range": ordered[-1] - ordered[0],
        "RobustMeanAbsoluteDeviation": np.abs(middle - middle.mean()).mean(),
        "RootMeanSquared": math.sqrt(mean_square),
        "Skewness": (squares * offsets).mean() / variance**1.5 if variance else 0,
        "TotalEnergy": mean_square * count * voxel_mm3,
        "Uniformity": (shares**2).sum(),
        "Variance": variance,
    }
