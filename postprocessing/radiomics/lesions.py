"""A mask's largest lesion, seen the same way whatever the orientation of the files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cc3d
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from nnunet_ext.alignment import pad_cropped_mask
from nnunet_ext.errors import InputError, listing
from nnunet_ext.morphology import Box, bounding_box
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume


class NoLesion(Exception):  # noqa: N818 (it is an outcome, and no fault of the input)
    """The mask has no lesion with a shape and a texture, and so no subtype. The message is a short reason."""


@dataclass(frozen=True, eq=False)
class Lesion:
    """Axes run to the superior, posterior and left, as pyradiomics sees a file that is stored as LPS."""

    scans: dict[str, NDArray[Any]]
    """Whole, by sequence."""
    spacing: Floats
    box: Box
    inside: NDArray[np.bool_]
    """Within the box."""

    @property
    def scan_shape(self) -> tuple[int, ...]:
        return next(iter(self.scans.values())).shape

    def values(self, sequence: str) -> NDArray[Any]:
        return self.scans[sequence][self.box][self.inside]


def largest_lesion(images: Mapping[str, Volume], mask: Volume, task: Task) -> Lesion:
    """The 26-connected piece of all labels together that has the most voxels."""
    if missing := [sequence for sequence in task.sequences if sequence not in images]:
        raise InputError.at(mask.grid.path, f"has no {listing(missing)} image with it", "Add every sequence")
    mask = pad_cropped_mask(mask, images[task.sequences[0]].grid)
    grid = mask.grid
    turn = orientations.ornt_transform(
        orientations.io_orientation(grid.affine), orientations.axcodes2ornt("SPL")
    )
    scans = {
        name: orientations.apply_orientation(images[name].on(grid).data, turn) for name in task.sequences
    }
    # An oblique affine gives voxel sizes only to seven digits, which would move resampled values.
    zooms = np.array(grid.header.get_zooms()[:3], np.float64)
    spacing = zooms if np.allclose(zooms, grid.spacing, rtol=1e-5) else grid.spacing

    labels = orientations.apply_orientation(mask.data, turn)
    outer = bounding_box(labels)
    tumour = np.ascontiguousarray(labels[outer] != 0)
    if not tumour.size:
        raise NoLesion("empty")
    pieces = cc3d.connected_components(tumour, connectivity=26)
    largest = pieces == int(np.bincount(pieces[tumour]).argmax())
    inner = bounding_box(largest)
    box = tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True))
    lesion = Lesion(scans, spacing[np.argsort(turn[:, 0])], box, largest[inner].copy())

    require_shape(lesion.inside)
    for sequence in scans:
        values = lesion.values(sequence)
        if values.min() == values.max():
            raise NoLesion("constant intensity")
    return lesion


def require_shape(inside: NDArray[np.bool_]) -> None:
    count = np.count_nonzero(inside)
    if count < 2:
        raise NoLesion("one voxel" if count else "empty")
    if count <= max(inside.shape):
        voxels = np.argwhere(inside)
        if np.linalg.matrix_rank(voxels - voxels[0]) < 2:
            raise NoLesion("line")
