"""All that a case's lesion-wise score depends on, whichever labels its components end up with.

Rules only ever relabel whole components. Dilation distributes over a union, so it is enough to know which
pairs of components would be one piece, and what each component meets in the reference.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cc3d
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation.lesions import MaskLesions
from nnunet_ext.evaluation.matching import Targets
from nnunet_ext.evaluation.pieces import Integers, Numbered
from nnunet_ext.morphology import bounding_box, dilated, grown
from nnunet_ext.postprocessing.arrays import Floats, as_rows, end_to_end
from nnunet_ext.postprocessing.components import Components, find_components
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume

# A noisy real prediction has hundreds. Under the 2024 rules, pairs grow with the square of this.
MAX_COMPONENTS = 20_000


@dataclass(frozen=True)
class Table:
    """One case, or several side by side as one graph."""

    graph: Components
    voxel_mm3: Floats
    """By case, as the scorer takes it."""
    links: dict[int, Integers]
    """By steps of dilation: the pairs of components that are then one piece."""
    ranks: dict[int, Integers]
    """By steps of dilation: each component's place in the order in which pieces are numbered."""
    neighbours: Integers
    """The pairs that lie within one step of each other."""
    targets: dict[str, Targets]
    """By ranked region, with components for pieces."""

    @classmethod
    def of(cls, prediction: Volume, reference: Volume, task: Task) -> Self:
        graph, box, numbers = find_components(prediction)
        if (count := len(graph.labels) - 1) > MAX_COMPONENTS:
            cause = f"has {count:,} components, and the limit for a fit is {MAX_COMPONENTS:,}"
            raise InputError.at(prediction.grid.path, cause, "Check that it is a trained model's mask")
        # Masks are cleaned in their own axis order, and scored in the reference's.
        whole = np.zeros(prediction.data.shape, np.uint16, order="F")
        whole[box] = numbers
        whole = Volume(whole, prediction.grid).on(reference.grid).data
        spacing = tuple(reference.grid.spacing.tolist())
        true = MaskLesions(reference.data, task, spacing, is_prediction=False)

        all_steps = {task.scoring.steps(region) for region in task.all_regions}
        box = grown(bounding_box(prediction.on(reference.grid).data), max(all_steps), whole.shape)
        numbers = np.ascontiguousarray(whole[box])
        if task.scoring.predictions == "as they are":
            links, ranks = {0: _adjacent(numbers, 26)}, {0: np.arange(count + 1)}
        else:
            links, ranks = {}, {}
            for steps in all_steps:
                links[steps], ranks[steps] = _meeting_when_dilated(numbers, steps)
        neighbours = _adjacent(numbers, 18) if task.scoring.fusions else as_rows([])
        parts = Numbered(box, numbers != 0, numbers, count)
        targets = {region: Targets.of(true, region, parts) for region in task.ranked_regions}
        return cls(graph, np.array([true.voxel_mm3]), links, ranks, neighbours, targets)

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        """Scoring many cases as one spares the cost of each call to NumPy, which exceeds that of its work."""
        graphs = [table.graph for table in tables]
        sizes = [len(graph.labels) for graph in graphs]

        def joined_targets(region: str) -> Targets:
            each = Targets._make(zip(*(table.targets[region] for table in tables), strict=True))
            return Targets(
                np.concatenate(each.sizes),
                np.concatenate(each.is_scored),
                end_to_end(each.lesions, list(map(len, each.sizes))),
                end_to_end(each.pieces, sizes),
                np.concatenate(each.shared),
            )

        first = tables[0]
        return cls(
            Components.joined(graphs),
            np.concatenate([table.voxel_mm3 for table in tables]),
            {steps: end_to_end([table.links[steps] for table in tables], sizes) for steps in first.links},
            {steps: end_to_end([table.ranks[steps] for table in tables], sizes) for steps in first.ranks},
            end_to_end([table.neighbours for table in tables], sizes),
            {region: joined_targets(region) for region in first.targets},
        )


def _adjacent(numbers: NDArray[np.uint16], connectivity: Any) -> Integers:
    return as_rows(cc3d.region_graph(numbers, connectivity=connectivity) if numbers.size else [])


def _meeting_when_dilated(numbers: NDArray[np.uint16], steps: int) -> tuple[Integers, Integers]:
    """The pairs whose dilations touch, and each component's rank by the first voxel of its dilation."""
    pairs, first_voxels = [as_rows([])], [(-1, -1, -1)]
    for number, tight in enumerate(ndimage.find_objects(numbers) if numbers.size else [], start=1):
        box = grown(tight, 2 * steps + 1, numbers.shape)
        around = numbers[box]
        reach = dilated(around == number, steps)
        x, y, z = np.add(np.unravel_index(reach.argmax(), reach.shape), [side.start for side in box])
        first_voxels.append((x, y, z))
        # Another's dilation touches this one if it starts within as many steps again, plus a 26-neighbour.
        reach = dilated(reach, steps)
        for axis in range(3):
            lines = reach.swapaxes(0, axis)
            lines[1:] |= lines[:-1]
            lines[:-1] |= lines[1:]
        others = np.unique(around[reach & (around > number)])
        pairs.append(np.array([np.full(len(others), number), others]))
    return np.hstack(pairs), np.lexsort(np.transpose(first_voxels)[::-1]).argsort()
