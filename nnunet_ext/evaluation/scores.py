"""One case's scores: by whole regions, and lesion by lesion."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation.lesions import MaskLesions
from nnunet_ext.evaluation.matching import Matches, Targets
from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.evaluation.surfaces import hd95
from nnunet_ext.labels import Numbering, renumbered
from nnunet_ext.tasks import Task, TaskLike, get_task
from nnunet_ext.volumes import Volume

# The numbers of the pieces that are scored as one.
Group = tuple[int, ...]


class RegionScores(NamedTuple):
    """Distances are in mm."""

    dice: float
    precision: float
    recall: float
    hd95: float
    lesion_dice: float
    lesion_hd95: float
    tp: int
    fp: int
    fn: int


class Lesion(NamedTuple):
    """A reference lesion with its match, or a predicted one that matches none."""

    region: str
    status: Literal["tp", "fn", "fp", "too small"]
    reference_mm3: float
    predicted_mm3: float
    dice: float | None
    hd95: float | None
    """This and `dice` are None for a lesion that is in neither of the lesion-wise means."""
    x: int
    y: int
    z: int
    """The voxel at the middle of its box."""


@dataclass(frozen=True)
class CaseScores:
    regions: dict[str, RegionScores]
    lesions: list[Lesion]


def score_case(
    prediction: ArrayLike, reference: ArrayLike, task: TaskLike, spacing: Sequence[float] = (1, 1, 1)
) -> CaseScores:
    """Score two 3D masks in `task`'s label numbers. `spacing` is a voxel's size along each axis, in mm.

    The leaderboards read arrays in nibabel's axis order, which decides rare ties under the 2024 rules.
    """
    task, masks = get_task(task), {"prediction": np.asarray(prediction), "reference": np.asarray(reference)}
    shapes = [mask.shape for mask in masks.values()]
    if shapes[0] != shapes[1] or len(shapes[0]) != 3:
        raise InputError.at(
            "masks", f"have the shapes {shapes[0]} and {shapes[1]}", "Give two of one 3D shape"
        )
    if len(spacing) != 3 or not all(0 < side < math.inf for side in spacing):
        raise InputError.at("spacing", f"is {tuple(spacing)}", "Give three positive sizes in mm")
    found, real = (renumbered(mask, Numbering.of(task), task, name) for name, mask in masks.items())
    return score_checked_masks(found, real, task, spacing)


def score_checked_masks(
    prediction: NDArray[np.uint8], reference: NDArray[np.uint8], task: Task, spacing: Sequence[float]
) -> CaseScores:
    """As `score_case`, for masks that `read_mask` gave."""
    sides = tuple(map(float, spacing))
    predicted = MaskLesions(prediction, task, sides, is_prediction=True)
    true = MaskLesions(reference, task, sides, is_prediction=False)
    penalty = task.scoring.penalty_on(reference.shape)
    scores = CaseScores({}, [])
    for region in task.all_regions:
        pair = _RegionPair(predicted, true, region, penalty)
        lesions = list(pair.lesions())
        scores.regions[region] = RegionScores._make([*pair.whole_region(), *pair.lesion_wise(lesions)])
        scores.lesions.extend(lesions)
    return scores


def worst_scores(reference: NDArray[np.uint8], task: Task, spacing: Sequence[float]) -> CaseScores:
    """For a case without a usable prediction, which earns nothing even for regions that it lacks."""
    missed = score_checked_masks(np.zeros_like(reference), reference, task, spacing)
    penalty = task.scoring.penalty_on(reference.shape)
    worst = {
        region: RegionScores(0, 0, 0, penalty, 0, penalty, 0, 0, s.fn) for region, s in missed.regions.items()
    }
    return CaseScores(worst, missed.lesions)


def lesion_dice(prediction: Volume, reference: Volume, task: Task) -> dict[str, float]:
    """Each ranked region's lesion-wise Dice, as `evaluate` gives it. Both masks are in `task`'s numbers."""
    spacing = tuple(reference.grid.spacing.tolist())
    predicted = MaskLesions(prediction.on(reference.grid).data, task, spacing, is_prediction=True)
    true = MaskLesions(reference.data, task, spacing, is_prediction=False)
    penalty = task.scoring.penalty_on(reference.grid.shape)
    return {name: _RegionPair(predicted, true, name, penalty).lesion_dice() for name in task.ranked_regions}


class _RegionPair:
    def __init__(self, predicted: MaskLesions, true: MaskLesions, region: str, penalty: float) -> None:
        self.true, self.region, self.penalty = true, region, penalty
        self.found, self.real = predicted.pieces(region), true.pieces(region)
        self.targets = Targets.of(true, region, self.found)
        self.matches = Matches(self.targets, predicted, region)
        self._distances: dict[tuple[Group, Group], float] = {}

    def whole_region(self) -> tuple[float, float, float, float]:
        sizes = (int(voxels.sum()) for voxels in (self.targets.shared, self.found.sizes, self.real.sizes))
        real, found = (tuple(range(1, pieces.count + 1)) for pieces in (self.real, self.found))
        return *_overlap(*sizes), self.distance(real, found) if real or found else 0.0

    def lesion_dice(self) -> float:
        only_case = np.zeros_like(self.targets.sizes), np.zeros_like(self.found.sizes)
        return float(self.matches.mean_dice(*only_case)[0])

    def lesion_wise(self, lesions: list[Lesion]) -> tuple[float, float, int, int, int]:
        distances = [lesion.hd95 for lesion in lesions if lesion.hd95 is not None]
        statuses = Counter(lesion.status for lesion in lesions)
        return self.lesion_dice(), fmean(distances or [0]), statuses["tp"], statuses["fp"], statuses["fn"]

    def lesions(self) -> Iterator[Lesion]:
        matches, candidates = self.matches, _members(self.matches.groups)
        matched: dict[int, Group] = defaultdict(tuple)
        for number, group in np.transpose(matches.pairs).tolist():
            matched[number] += candidates[group]
        volumes = self.true.volumes_mm3([self.targets.sizes, matches.matched_sizes]).T.tolist()

        for number, lesion in enumerate(_members(self.true.groups(self.region)).values()):
            match, middle = tuple(sorted(matched[number])), self.real.middle(lesion)
            real_mm3, found_mm3 = volumes[number]
            if self.targets.is_scored[number]:
                scores = float(matches.dice[number]), self.distance(lesion, match)
                yield Lesion(self.region, "tp" if match else "fn", real_mm3, found_mm3, *scores, *middle)
            else:
                yield Lesion(self.region, "too small", real_mm3, found_mm3, None, None, *middle)

        no_dice, penalty = (0.0, self.penalty) if self.true.rules.charges_false_positives else (None, None)
        sizes = self.true.volumes_mm3(matches.group_sizes).tolist()
        for group in matches.false_groups.tolist():
            middle = self.found.middle(candidates[group])
            yield Lesion(self.region, "fp", 0.0, sizes[group], no_dice, penalty, *middle)

    def distance(self, real: Group, found: Group) -> float:
        if not (real and found):
            return self.penalty
        # With one lesion and no false alarm, the whole region's distance is that lesion's.
        if (real, found) not in self._distances:
            self._distances[real, found] = hd95(self.found.surface_of(found), self.real.surface_of(real))
        return self._distances[real, found]


def _overlap(shared: int, predicted: int, true: int) -> tuple[float, float, float]:
    """Dice, precision and recall. As in BraTS, they are 1 if both lack the region, and 0 if just one does."""
    if not predicted or not true:
        return (float(predicted == true),) * 3
    return 2 * shared / (predicted + true), shared / predicted, shared / true


def _members(groups: Integers) -> dict[int, Group]:
    members = defaultdict(list)
    for piece in np.flatnonzero(groups).tolist():
        members[int(groups[piece])].append(piece)
    return {group: tuple(pieces) for group, pieces in members.items()}
