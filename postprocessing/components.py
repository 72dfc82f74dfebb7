"""A mask as a small graph of its components. The search and `postprocess` clean the same graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cc3d
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse import csgraph

from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.morphology import Box, bounding_box
from nnunet_ext.postprocessing.arrays import Floats, as_rows, end_to_end
from nnunet_ext.volumes import Volume


@dataclass(frozen=True)
class Components:
    """The 26-connected components of each label. Component 0 is the background."""

    labels: NDArray[np.uint8]
    voxels: Integers
    volumes_mm3: NDArray[np.floating[Any]]
    contacts: Integers
    """Two rows: the pairs of components that share a face."""
    areas_mm2: Floats

    @classmethod
    def joined(cls, graphs: Sequence[Self]) -> Self:
        """Several masks side by side, each with its own background."""
        return cls(
            np.concatenate([graph.labels for graph in graphs]),
            np.concatenate([graph.voxels for graph in graphs]),
            np.concatenate([graph.volumes_mm3 for graph in graphs]),
            end_to_end([graph.contacts for graph in graphs], [len(graph.labels) for graph in graphs]),
            np.concatenate([graph.areas_mm2 for graph in graphs]),
        )

    def sizes(self, in_voxels: bool) -> NDArray[Any]:
        return self.voxels if in_voxels else self.volumes_mm3

    def labels_without(self, removed: NDArray[np.bool_], leave_holes: bool) -> NDArray[np.uint8]:
        """Each component's label once the `removed` ones are gone.

        Removed components that touch form one piece. It takes the label that borders most of it, which for a
        stray speck is the background, and inside a tumour leaves no hole.
        """
        if leave_holes or not removed.any():
            return self.labels * ~removed
        pieces = connected(self.contacts, removed)
        is_gone = removed[self.contacts]
        border = is_gone[0] != is_gone[1]
        pairs = self.contacts[:, border]
        inner, outer = np.where(is_gone[0, border], pairs, pairs[::-1])
        width = int(self.labels.max()) + 1
        shared = np.bincount(
            pieces[inner] * width + self.labels[outer], self.areas_mm2[border], len(pieces) * width
        )
        labels = self.labels.copy()
        # Rounding makes ties exact, so that they fall the same way in every orientation.
        labels[removed] = shared.reshape(-1, width)[pieces[removed]].round(2).argmax(axis=1)
        return labels


def connected(pairs: Integers, chosen: NDArray[np.bool_]) -> Integers:
    """A number for each component, shared by the `chosen` ones that `pairs` join with no other between."""
    first, second = pairs[:, chosen[pairs[0]] & chosen[pairs[1]]]
    links = sparse.csr_array((np.ones(len(first)), (first, second)), (len(chosen), len(chosen)))
    return np.asarray(csgraph.connected_components(links, directed=False)[1], np.int64)


def redefined(voxels: NDArray[Any], shares: ArrayLike, targets: ArrayLike) -> NDArray[np.uint8]:
    """What each label becomes, given its voxels. Labels run along the last axis, and others are broadcast.

    They are taken in ascending order, so a label's share includes what earlier ones have added to it.
    """
    voxels, shares, targets = np.broadcast_arrays(voxels, shares, targets)
    result = np.broadcast_to(np.arange(voxels.shape[-1]), voxels.shape)
    tumour = np.maximum(voxels[..., 1:].sum(axis=-1), 1)
    for label in np.unique(np.nonzero(shares)[-1]):
        held = result == label
        share = (voxels * held).sum(axis=-1) / tumour
        is_rare = (share > 0) & (share < shares[..., label])
        result = np.where(held & is_rare[..., None], targets[..., [label]], result)
    return result.astype(np.uint8)


def find_components(mask: Volume) -> tuple[Components, Box, NDArray[Any]]:
    """Return the graph, the box around the tumour, and each voxel's component within that box."""
    box = bounding_box(mask.data)
    # The margin gives every outer face a background voxel to touch.
    padded = np.pad(np.asfortranarray(mask.data[box]), 1)
    numbers, count = cc3d.connected_components(padded, connectivity=26, return_N=True, out_dtype=np.uint32)
    occupied = padded.T != 0
    members = numbers.T[occupied]
    labels = np.zeros(count + 1, np.uint8)
    labels[members] = padded.T[occupied]
    voxels = np.bincount(members, minlength=count + 1)
    # Rounding keeps noise in a header from tipping a component that is exactly at a threshold.
    volumes = voxels * float(f"{mask.grid.voxel_mm3:.5g}")

    x, y, z = mask.grid.spacing
    # cc3d skips the number 0, so all are shifted by one.
    areas = cc3d.contacts(numbers + 1, connectivity=6, anisotropy=(x, y, z))
    graph = Components(
        labels, voxels, volumes, as_rows(areas) - 1, np.array(list(areas.values()), np.float64)
    )
    return graph, box, numbers[1:-1, 1:-1, 1:-1]
