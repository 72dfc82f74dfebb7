"""Boxes and dilations of 3D masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


def bounding_box(data: NDArray[Any]) -> Box:
    """The smallest box around the non-zero voxels, which is empty if there are none."""
    # NumPy is several times faster with the axes in their order in memory, and with `max` than with `any`.
    if abs(data.strides[0]) < abs(data.strides[2]):
        return bounding_box(data.T)[::-1]
    values = data.view(np.uint8) if data.dtype in (np.bool_, np.uint8) else (data != 0).view(np.uint8)
    planes = values.max(axis=(1, 2), initial=0)
    if not planes.any():
        return (slice(0, 0),) * 3
    first = occupied_span(planes)
    shadow = values[first].max(axis=0)
    return first, occupied_span(shadow.max(axis=1)), occupied_span(shadow.max(axis=0))


def occupied_span(occupied: Any) -> slice:
    indices = np.flatnonzero(occupied)
    return slice(int(indices[0]), int(indices[-1]) + 1)


def in_all_channels(box: Iterable[slice]) -> Box:
    return (slice(None), *box)


def enclosing(boxes: Iterable[Box]) -> Box:
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in axes)


def grown(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    """`box` with a margin, as far as `shape` has room."""
    return tuple(
        slice(max(s.start - margin, 0), min(s.stop + margin, n)) for s, n in zip(box, shape, strict=True)
    )


def dilated(mask: NDArray[np.bool_], steps: int) -> NDArray[np.bool_]:
    """Each step adds a voxel's 18 neighbours, which are three squares: one across each axis."""

    def along(axis: int, source: NDArray[np.bool_]) -> NDArray[np.bool_]:
        grown = source.copy()
        view, original = grown.swapaxes(0, axis), source.swapaxes(0, axis)
        view[1:] |= original[:-1]
        view[:-1] |= original[1:]
        return grown

    for _ in range(steps):
        lines = along(2, mask)
        mask = along(0, along(1, mask) | lines) | along(1, lines)
    return mask
