"""The 14 features of a lesion's shape."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.postprocessing.arrays import Floats

# Each is measured in the planes across one axis: axial, coronal and sagittal.
_PLANES = ("Slice", "Column", "Row")
_BLOCK = 32


def shape_features(inside: NDArray[np.bool_], spacing: Floats) -> dict[str, float]:
    padded = np.pad(inside, 1)
    area, volume = _area_and_volume(padded, spacing)
    least, minor, major = 4 * np.sqrt(np.linalg.eigvalsh(_covariance(inside, spacing)).clip(0))
    vertices = _vertices(padded)
    points = vertices * (spacing[:, None] / 2)
    in_planes = {
        f"Maximum2DDiameter{plane}": _largest_diameter(np.delete(points, axis, axis=0), vertices[axis])
        for axis, plane in enumerate(_PLANES)
    }
    return in_planes | {
        "Elongation": minor / major,
        "Flatness": least / major,
        "LeastAxisLength": least,
        "MajorAxisLength": major,
        "Maximum3DDiameter": _largest_diameter(points, np.zeros_like(vertices[0])),
        "MeshVolume": volume,
        "MinorAxisLength": minor,
        "Sphericity": (36 * math.pi * volume**2) ** (1 / 3) / area,
        "SurfaceArea": area,
        "SurfaceVolumeRatio": area / volume if volume else 0,  # the mesh of a few voxels may enclose nothing
        "VoxelVolume": np.count_nonzero(inside) * spacing.prod(),
    }


def _covariance(inside: NDArray[np.bool_], spacing: Floats) -> Floats:
    """Of the voxels' places, from the lesion's three shadows."""
    covariance = np.empty((3, 3))
    for axis, (first, second) in enumerate([(1, 2), (0, 2), (0, 1)]):
        shadow = inside.sum(axis=axis, dtype=np.int32)
        shares = shadow / shadow.sum()
        places = np.indices(shadow.shape).reshape(2, -1) * spacing[[first, second], None]
        pair = np.ix_([first, second], [first, second])
        covariance[pair] = np.cov(places, aweights=shares.ravel(), bias=True)
    return covariance


def _area_and_volume(padded: NDArray[np.bool_], spacing: Floats) -> tuple[float, float]:
    """Of the marching-cubes mesh, added up over the 256 patterns that a cube of eight voxels can have."""
    patterns = padded.view(np.uint8)
    patterns = patterns[:, :, :-1] + patterns[:, :, 1:] * np.uint8(2)
    patterns = patterns[:, :-1] + patterns[:, 1:] * np.uint8(4)
    patterns = patterns[:-1] + patterns[1:] * np.uint8(16)
    cut = np.flatnonzero((patterns != 0) & (patterns != 255))
    found = patterns.ravel()[cut].astype(np.intp)
    owners, corners, normals = _triangles()
    counts = np.bincount(found, minlength=256)[owners]
    area = counts @ np.linalg.norm(normals / spacing, axis=1)
    # Each triangle spans a pyramid with the origin, which needs only the sum of its cubes' places.
    places = np.transpose([np.bincount(found, along, 256) for along in np.unravel_index(cut, patterns.shape)])
    volume = ((counts[:, None] * corners + places[owners]) * normals).sum() / 3
    return float(area * spacing.prod()), float(volume * spacing.prod())


@cache
def _triangles() -> tuple[NDArray[np.intp], Floats, Floats]:
    """For each triangle of each pattern: the pattern, one corner, and the outward normal times the area."""
    from skimage.measure import marching_cubes

    owners, corners, normals = [], [], []
    for pattern in range(1, 255):
        cube = (pattern >> np.arange(8) & 1).reshape(2, 2, 2)
        # pyradiomics cuts a cube with this corner as it cuts the opposite cube, which settles ambiguous ones.
        inverted = cube[1, 1, 0]
        vertices, faces, _, _ = marching_cubes(1 - cube if inverted else cube, 0.5, method="lorensen")
        first, second, third = vertices[faces].astype(np.float64).swapaxes(0, 1)
        owners += [pattern] * len(faces)
        corners.append(first)
        normals.append(np.cross(second - first, third - first) * (0.5 if inverted else -0.5))
    return np.array(owners), np.concatenate(corners), np.concatenate(normals)


def _vertices(padded: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The mesh's vertices, in half voxels, as three rows. One lies on each face of the lesion's surface."""
    flat, found = padded.ravel(), []
    for axis, stride in enumerate(padded.strides):
        vertices = 2 * np.array(
            np.unravel_index(np.flatnonzero(flat[stride:] != flat[:-stride]), padded.shape)
        )
        vertices[axis] += 1
        found.append(vertices)
    return np.concatenate(found, axis=1)


def _largest_diameter(points: Floats, groups: NDArray[np.intp]) -> float:
    """The greatest distance between two points, given as columns, that are in one group.

    Two points are no farther apart than their distances from the group's centre add up to. So the search
    starts with the outermost, and few pairs are ever compared.
    """
    order = np.argsort(groups.astype(np.uint16), kind="stable")
    points = points.take(order, axis=1)
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    sizes = np.diff(starts, append=len(order))
    centres = (np.minimum.reduceat(points, starts, axis=1) + np.maximum.reduceat(points, starts, axis=1)) / 2
    radii = np.linalg.norm(points - centres.repeat(sizes, axis=1), axis=0)
    reaches, best = np.maximum.reduceat(radii, starts), 0.0
    for group in np.argsort(-reaches):
        if 2 * reaches[group] <= best:
            break
        members = slice(starts[group], starts[group] + sizes[group])
        left, radius = points[:, members], radii[members]
        while len(radius) > 1:
            block = np.argpartition(-radius, min(_BLOCK, len(radius) - 1))[:_BLOCK]
            hopeful = radius + radius.max() > best
            squares = sum((along[block, None] - along[hopeful]) ** 2 for along in left)
            best = max(best, math.sqrt(np.max(squares, initial=0)))
            radius = radius.copy()
            radius[block] = -np.inf
            hopeful = radius + radius.max() > best
            left, radius = left[:, hopeful], radius[hopeful]
    return best
