"""A mask's lesions under a task's rules: pieces, less the deleted ones, fused across tissues."""

import math
from abc import ABC, abstractmethod
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_ext.evaluation.pieces import Integers, Pieces
from nnunet_ext.evaluation.surfaces import Spacing
from nnunet_ext.morphology import bounding_box, dilated, grown
from nnunet_ext.tasks import Task


class Lesions(ABC):
    """The rules alone. A subclass finds the pieces, in voxels or in tables.

    Arrays are indexed by the pieces' numbers, in which 0 stands for none.
    """

    def __init__(self, task: Task, voxel_mm3: ArrayLike, *, is_prediction: bool) -> None:
        self.task, self.rules, self.voxel_mm3 = task, task.scoring, voxel_mm3
        self.is_prediction = is_prediction
        self.is_grouped = not is_prediction or self.rules.predictions != "as they are"

    @abstractmethod
    def sizes(self, region: str) -> Integers:
        """Each piece's voxels."""

    @abstractmethod
    def touches(self, region: str, other: str, steps: int) -> Integers:
        """Two rows: pieces of `region`, and those of `other` that they reach in this many steps, 0 or 1."""

    def steps(self, region: str) -> int:
        return self.rules.steps(region) if self.is_grouped else 0

    def volumes_mm3(self, voxels: ArrayLike) -> NDArray[np.float64]:
        # Rounding keeps noise in a header from tipping a lesion that is exactly at a limit.
        return np.asarray(np.round(np.asarray(voxels) * np.asarray(self.voxel_mm3), 3))

    def kept(self, region: str) -> NDArray[np.bool_]:
        """All pieces, except that the 2024 rules delete a prediction's small ones."""
        sizes = self.sizes(region)
        if not (self.is_prediction and self.is_grouped):
            return sizes > 0
        in_mm3 = self.rules.predictions == "grouped, sized in mm3"
        return (self.volumes_mm3(sizes) if in_mm3 else sizes) > self.rules.size_limit(region)

    def groups(self, region: str) -> Integers:
        """Pieces that are scored as one share the lowest of their numbers. A deleted piece has 0."""
        kept = self.kept(region)
        groups = np.arange(len(kept)) * kept
        if not self.is_grouped or np.count_nonzero(kept) < 2:
            return groups
        for other in self.rules.fusions.get(region, ()):
            own, theirs = self.touches(region, other, min(self.steps(region), 1))
            counted = kept[own] & self.kept(other)[theirs]
            groups = _fused(groups, own[counted], theirs[counted])
        return groups


def _fused(groups: Integers, own: Integers, theirs: Integers) -> Integers:
    """A group follows only the lowest-numbered piece that it touches. Without one it stays alone."""
    order = np.argsort(theirs)
    followers, first_touch = np.unique(groups[own[order]], return_index=True)
    _, leaders, anchors = np.unique(theirs[order][first_touch], return_index=True, return_inverse=True)
    renamed = np.arange(len(groups))
    renamed[followers] = followers[leaders][anchors]
    return renamed[groups]


class MaskLesions(Lesions):
    def __init__(self, mask: NDArray[np.uint8], task: Task, spacing: Spacing, *, is_prediction: bool) -> None:
        super().__init__(task, math.prod(spacing), is_prediction=is_prediction)
        self.spacing = spacing
        # The margin is room to dilate in, as far as the scan has it.
        margin = max(map(self.rules.steps, task.all_regions))
        box = grown(bounding_box(mask), margin, mask.shape)
        self._origin = [side.start for side in box]
        self._labels = np.ascontiguousarray(mask[box])
        self._pieces: dict[str, Pieces] = {}

    def pieces(self, region: str) -> Pieces:
        if region not in self._pieces:
            mask = reduce(np.logical_or, (self._labels == number for number in self.task.numbers(region)))
            self._pieces[region] = Pieces(mask, self._origin, self.steps(region), self.spacing)
        return self._pieces[region]

    def sizes(self, region: str) -> Integers:
        return self.pieces(region).sizes

    def touches(self, region: str, other: str, steps: int) -> Integers:
        pieces = self.pieces(region)
        return pieces.meetings(self.pieces(other), dilated(pieces.mask, steps))[:2]
