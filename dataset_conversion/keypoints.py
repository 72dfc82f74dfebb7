"""Recognising a scan after a small rotation, a crop, or the removal of its skull.

These change a head's outline, but not the blobs inside the brain. Two scans match if many blobs have both
the same neighbourhood and the same distances from each other.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import cdist

from nnunet_ext.dataset_conversion.head_sampling import Head, normalize_rows, sample_smoothed
from nnunet_ext.volumes import Volume

# Blobs are searched for in a cube around the head's centre, on a grid of this spacing and size.
GRID_SPACING_MM, GRID_SIZE = 3.0, 38
KEYPOINT_COUNT = 128
# Only this many of a scan's best keypoints are looked up in each other scan.
QUERY_COUNT = 40
MIN_CORRELATION = 0.85
MAX_DISTANCE_ERROR_MM = 2.5
MIN_MATCH_COUNT = 10

# A descriptor has 4x4x4 samples, 6 mm apart. Rotating by 10 degrees moves them by under half of that.
_SAMPLE_OFFSETS = np.array(list(itertools.product((-3, -1, 1, 3), repeat=3)))
_MARGIN = 4
# The standard deviation of a skull along the vertical axis, and the most that a neck moves its centre.
_SKULL_SPREAD_MM, _MAX_SHIFT_MM = 35, 40
_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Keypoints:
    """In descending order of salience. Unused rows are zero, and match nothing."""

    positions: NDArray[np.float32]
    """In mm, with the shape (KEYPOINT_COUNT, 3)."""
    descriptors: NDArray[np.float32]
    """Unit vectors, with the shape (KEYPOINT_COUNT, 64)."""


def detect_keypoints(image: Volume, head: Head) -> Keypoints:
    """Find the extrema of a difference of Gaussians that lie inside `head`, and describe each."""
    smoothed, foreground = _sample_cube(image, head)
    response = smoothed - ndimage.gaussian_filter(smoothed, 1.5, truncate=2.5)
    inner = (slice(_MARGIN, -_MARGIN),) * 3
    around = response[(slice(_MARGIN - 1, 1 - _MARGIN),) * 3]
    is_extremum = (response[inner] == _reduce_neighbours(around, np.maximum)) | (
        response[inner] == _reduce_neighbours(around, np.minimum)
    )
    # The outline is much the same in all brains, and disappears if the skull is left on.
    is_interior = ndimage.uniform_filter(foreground, 7, np.float32)[inner] > 0.95
    indices = np.argwhere(is_extremum & is_interior & (np.abs(response[inner]) > 1e-3 * head.intensity))
    indices += _MARGIN
    # Blobs in the scalp are far stronger than those in the brain, so the centre is preferred.
    radius_mm = np.linalg.norm(indices - (GRID_SIZE - 1) / 2, axis=1) * GRID_SPACING_MM
    salience = np.sqrt(np.abs(response[*indices.T])) * np.exp(-0.5 * (radius_mm / 40) ** 2)
    points = _refine_extrema(response, indices[np.argsort(-salience)[:KEYPOINT_COUNT]])

    coordinates = (points[:, None] + _SAMPLE_OFFSETS).transpose(2, 0, 1)
    samples = ndimage.map_coordinates(response, coordinates, order=1)
    # The square root keeps a few strong edges from deciding a correlation.
    samples = np.sign(samples) * np.sqrt(np.abs(samples))
    padding = ((0, KEYPOINT_COUNT - len(points)), (0, 0))
    positions = (points * GRID_SPACING_MM).astype(np.float32)
    return Keypoints(np.pad(positions, padding), np.pad(normalize_rows(samples), padding))


def _sample_cube(image: Volume, head: Head) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the smoothed intensities and the foreground around the head's centre, in RAS axis order."""
    offsets_mm = (np.arange(GRID_SIZE) - (GRID_SIZE - 1) / 2) * GRID_SPACING_MM
    voxels, spacing = image.data.T, image.grid.spacing[::-1]
    orientation = orientations.io_orientation(image.grid.affine)
    # A neck adds to the vertical spread and lowers the centre, which is moved back up into the brain.
    upward = np.where(orientation[:, 0] == 2, orientation[:, 1], 0)[::-1]
    shift_mm = upward * np.clip(1.75 * (head.spread * spacing - _SKULL_SPREAD_MM), 0, _MAX_SHIFT_MM)
    centres = list((head.centre + shift_mm / spacing)[:, None] + offsets_mm / spacing[:, None])
    smoothed = sample_smoothed(voxels, head.background, centres, GRID_SPACING_MM / spacing)
    nearest = [np.round(axis).astype(int) for axis in centres]
    clipped = [np.clip(axis, 0, size - 1) for axis, size in zip(nearest, voxels.shape, strict=True)]
    foreground = head.contains(voxels[clipped[0][:, None], clipped[1]][..., clipped[2]])
    for axis in range(3):
        foreground.swapaxes(0, axis)[nearest[axis] != clipped[axis]] = False
    return (
        np.ascontiguousarray(orientations.apply_orientation(smoothed.T, orientation)),
        orientations.apply_orientation(foreground.T, orientation),
    )


def _reduce_neighbours(values: NDArray[np.float32], function: np.ufunc) -> NDArray[np.float32]:
    """Apply `function` over each 3x3x3 neighbourhood. The result is 2 smaller along each axis."""
    for _ in range(3):
        values = np.moveaxis(function(function(values[:-2], values[1:-1]), values[2:]), 0, -1)
    return values


def _refine_extrema(response: NDArray[np.float32], indices: NDArray[Any]) -> NDArray[np.float64]:
    """Move each index to the vertex of a parabola along each axis."""
    points, centre = indices.astype(np.float64), response[*indices.T]
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, after = response[*(indices - step).T], response[*(indices + step).T]
        curvature = before - 2 * centre + after
        points[:, axis] += (before - after) / np.where(curvature == 0, np.inf, 2 * curvature)
    return points


def find_matching_scans(
    queries: Mapping[str, Keypoints], others: Mapping[str, Keypoints]
) -> Iterator[tuple[str, str]]:
    """Yield each case of `queries` that is in `others` too, with the name of its first match there."""
    if not others:
        return
    names = list(others)
    descriptors = np.concatenate([keypoints.descriptors for keypoints in others.values()])
    # A block's correlations stay in the processor's cache.
    row_count = _BLOCK_SIZE * KEYPOINT_COUNT
    blocks = np.split(descriptors, range(row_count, len(descriptors), row_count))
    for case, query in queries.items():
        match_counts = np.concatenate([_count_matches(query, block) for block in blocks])
        for index in np.flatnonzero(match_counts >= MIN_MATCH_COUNT):
            if count_consistent_matches(query, others[names[index]]) >= MIN_MATCH_COUNT:
                yield case, names[index]
                break


def _count_matches(query: Keypoints, descriptors: NDArray[np.float32]) -> NDArray[Any]:
    """For each scan in the concatenated `descriptors`, count the query's keypoints that have a match."""
    is_match = query.descriptors[:QUERY_COUNT] @ descriptors.T > MIN_CORRELATION
    return np.asarray(is_match.reshape(QUERY_COUNT, -1, KEYPOINT_COUNT).any(axis=2).sum(axis=0))


def count_consistent_matches(query: Keypoints, other: Keypoints) -> int:
    """Count the matched keypoints whose distances from each other are the same in both scans."""
    correlations = query.descriptors[:QUERY_COUNT] @ other.descriptors.T
    rows = np.flatnonzero(correlations.max(axis=1) > MIN_CORRELATION)
    first, second = query.positions[rows], other.positions[correlations[rows].argmax(axis=1)]
    conflicts = np.abs(cdist(first, first) - cdist(second, second)) > MAX_DISTANCE_ERROR_MM
    while conflicts.any():
        kept = np.arange(len(conflicts)) != conflicts.sum(axis=1).argmax()
        conflicts = conflicts[np.ix_(kept, kept)]
    return len(conflicts)
