"""Locating the head in a scan, and sampling it coarsely."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.morphology import occupied_span

# The head is measured on at most this many voxels along each axis.
_MAX_DENSE_SIZE = 64
# Voxels that differ from the background by less than this fraction of the mean are outside the head.
_THRESHOLD = 0.05
_MIN_SPARSE_SIGMA = 2.5


@dataclass(frozen=True)
class Head:
    background: float
    intensity: float
    """The mean absolute difference from the background."""
    centre: NDArray[np.float64]
    spread: NDArray[np.float64]
    """The mean and the standard deviation of the head's voxel indices, along each axis."""

    @classmethod
    def from_voxels(cls, voxels: NDArray[Any]) -> Self:
        """Measure the head in `voxels`, which is fastest if they are in C order."""
        background = float(np.median(voxels[np.ix_([0, -1], [0, -1], [0, -1])]))
        strides = [1 + size // _MAX_DENSE_SIZE for size in voxels.shape]
        sample = voxels[:: strides[0], :: strides[1], :: strides[2]].astype(np.float32)
        sample -= background
        np.abs(sample, out=sample)
        intensity = float(sample.sum()) / max(int(np.count_nonzero(sample != 0)), 1)
        is_head = sample > np.float32(intensity * _THRESHOLD)
        projection = is_head.sum(axis=0, dtype=np.uint16)
        profiles = [
            np.array([np.count_nonzero(plane) for plane in is_head]),
            projection.sum(axis=1),
            projection.sum(axis=0),
        ]
        centre, spread = np.zeros(3), np.zeros(3)
        for axis, profile in enumerate(profiles):
            indices, weights = np.arange(len(profile)) * strides[axis], profile / max(profile.sum(), 1)
            centre[axis] = indices @ weights
            spread[axis] = np.sqrt((indices - centre[axis]) ** 2 @ weights)
        return cls(background, intensity, centre, spread)

    def contains(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(np.abs(values - self.background) > self.intensity * _THRESHOLD)


def sample_smoothed(
    voxels: NDArray[Any], background: float, centres: Sequence[NDArray[Any]], sigmas: Iterable[float]
) -> NDArray[np.float32]:
    """Return Gaussian means of `voxels - background` at each axis's `centres`, with `sigmas` in voxels."""
    kernels, spans = [], []
    for axis, (size, axis_centres, sigma) in enumerate(zip(voxels.shape, centres, sigmas, strict=True)):
        # A wide kernel needs only some of the slices and rows. Skipping within a row would save nothing.
        stride = 2 if axis < 2 and sigma > _MIN_SPARSE_SIGMA else 1
        distances = np.abs(np.arange(0, size, stride) - axis_centres[:, None]) / max(sigma, 0.5)
        weights = np.exp(-0.5 * distances**2) * (distances < 3)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-6)
        span = occupied_span(weights.any(axis=0))
        kernels.append(weights[:, span].astype(np.float32))
        spans.append(slice(span.start * stride, span.stop * stride, stride))
    samples = voxels[*spans].astype(np.float32)
    if background:
        samples -= background
    for kernel in kernels:
        samples = np.tensordot(samples, kernel, (0, 1))
    return samples


def normalize_rows(rows: NDArray[Any]) -> NDArray[np.float32]:
    """Return rows with mean 0 and length 1, so that their dot products are correlations."""
    centred = rows.astype(np.float32)
    centred -= centred.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6))
