"""Which predicted lesions belong to which true ones, and the lesion-wise Dice that follows.

It works on tables of pieces, so `evaluate` calls it for one mask, and the search for rules for hundreds.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.lesions import Lesions, MaskLesions
from nnunet_ext.evaluation.pieces import Integers, Numbered


class Targets(NamedTuple):
    """A region's reference lesions, numbered from 0, and their meetings with a prediction's pieces."""

    sizes: Integers
    is_scored: NDArray[np.bool_]
    lesions: Integers
    pieces: Integers
    shared: Integers
    """These three have an entry for each meeting. A piece that only comes near shares no voxel."""

    @classmethod
    def of(cls, true: MaskLesions, region: str, found: Numbered) -> Self:
        real = true.pieces(region)
        # The 0 that stands for no piece comes first, and is no lesion.
        lesion_of = np.unique(true.groups(region), return_inverse=True)[1] - 1
        sizes = np.bincount(lesion_of[1:], real.sizes[1:]).astype(np.int64)
        nearby = real.meetings(found) * [[1], [1], [0]]
        own, pieces, shared = np.hstack([nearby, real.meetings(found, real.mask)])
        is_scored = true.volumes_mm3(sizes) > true.rules.size_limit(region)
        return cls(sizes, is_scored, lesion_of[own], pieces, shared)


class Matches:
    def __init__(self, targets: Targets, predicted: Lesions, region: str) -> None:
        self.targets, self.rules = targets, predicted.rules
        self.groups = predicted.groups(region)
        count, lesion_count = len(self.groups), len(targets.sizes)
        self.group_sizes = np.bincount(self.groups, predicted.sizes(region) * (self.groups > 0), count)

        met = self.groups[targets.pieces]
        lesions, shared, met = targets.lesions[met > 0], targets.shared[met > 0], met[met > 0]
        self.pairs = np.divmod(np.unique(lesions * count + met), count)
        """Lesions, and the groups that match them."""
        self.matched_sizes = np.bincount(self.pairs[0], self.group_sizes[self.pairs[1]], lesion_count)
        self.dice = 2 * np.bincount(lesions, shared, lesion_count) / (targets.sizes + self.matched_sizes)

        # A match excuses a predicted group even if the lesion was too small to be scored.
        is_false = self.group_sizes > 0
        is_false[met] = False
        self.false_groups = np.flatnonzero(is_false)

    def mean_dice(self, case_of_lesion: Integers, case_of_piece: Integers) -> NDArray[np.float64]:
        """Each case's lesion-wise Dice, which is 1 if it has nothing to score."""
        cases, is_scored = case_of_piece[-1] + 1, self.targets.is_scored
        sums = np.bincount(case_of_lesion[is_scored], self.dice[is_scored], cases)
        counts = np.bincount(case_of_lesion[is_scored], minlength=cases)
        if self.rules.charges_false_positives:
            counts += np.bincount(case_of_piece[self.false_groups], minlength=cases)
        return np.where(counts > 0, sums / np.maximum(counts, 1), 1.0)
