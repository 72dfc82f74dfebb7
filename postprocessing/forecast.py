"""The scores that `evaluate` would give after `postprocess`, worked out from the cases' tables."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.lesions import Lesions
from nnunet_ext.evaluation.matching import Matches
from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.postprocessing.arrays import Floats
from nnunet_ext.postprocessing.components import Components, connected, redefined
from nnunet_ext.postprocessing.rules import Limits
from nnunet_ext.postprocessing.tables import Table
from nnunet_ext.tasks import Task

# This many components at once still fit in a processor's cache.
_BATCH_COMPONENTS = 30_000


class Forecast:
    """Cases are given by their places in `tables`. All rules must agree with `style` on units and holes."""

    def __init__(self, tables: Sequence[Table], task: Task, style: Limits) -> None:
        self.task, self._tables, self._style = task, tables, style
        self._numbers = list(task.labels.values())
        self._component_counts = np.array([len(table.graph.labels) for table in tables])
        self._removed = cache(self._count_removed)
        self._known_voxels, self._known_means = _Memory(task.label_count), _Memory(1)

    def by_region(self, rule: Limits, cases: Integers) -> Floats:
        """The lesion-wise Dice of each case and ranked region."""
        _, becomes = self._outcomes([rule], cases)
        return self._score(cases, np.tile(rule.sizes, (len(cases), 1)), becomes[0])

    def means(self, rules: Sequence[Limits], cases: Integers) -> Floats:
        """The mean over the ranked regions, for each rule and case."""
        removals, becomes = self._outcomes(rules, cases)
        sizes = np.array([rule.sizes for rule in rules])

        def score(rows: Integers, columns: Integers) -> Floats:
            return np.asarray(
                self._score(cases[columns], sizes[rows], becomes[rows, columns]).mean(axis=1, keepdims=True)
            )

        return self._known_means.recall(np.dstack([removals, becomes[..., self._numbers]]), score)[..., 0]

    def _outcomes(
        self, rules: Sequence[Limits], cases: Integers
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        """By rule and case: the case with each tissue's removed components, and what labels become."""
        removals = np.empty((len(rules), len(cases), 1 + len(self._numbers)), np.int32)
        removals[..., 0] = cases
        for column, number in enumerate(self._numbers, start=1):
            removals[..., column] = [self._removed(number, rule.sizes[number])[cases] for rule in rules]
        sizes, shares, targets = (np.array(field) for field in list(zip(*rules, strict=True))[:3])
        voxels = np.zeros((len(cases), self.task.label_count))
        if shares.any():
            voxels = self._known_voxels.recall(
                removals, lambda rows, columns: self._voxels_left(cases[columns], sizes[rows])
            )
        return removals, redefined(voxels, shares[:, None], targets[:, None])

    def _count_removed(self, number: int, size: float) -> Integers:
        graphs, in_voxels = (table.graph for table in self._tables), self._style.in_voxels
        return np.array([np.count_nonzero(g.sizes(in_voxels)[g.labels == number] < size) for g in graphs])

    def _voxels_left(self, cases: Integers, sizes: Floats) -> Floats:
        """By case and label, once small components are gone. Each case has its own row of `sizes`."""
        voxels = np.zeros(sizes.shape)
        for rows in self._batches(cases):
            graph = Components.joined([self._tables[case].graph for case in cases[rows].tolist()])
            case_of = _owners(self._component_counts[cases[rows]])
            np.add.at(voxels, (rows[case_of], self._labels_left(graph, case_of, sizes[rows])), graph.voxels)
        return voxels

    def _score(self, cases: Integers, sizes: Floats, becomes: NDArray[np.uint8]) -> Floats:
        """By case and region. Each case has its own row of `sizes` and of `becomes`."""
        scores = np.empty((len(cases), len(self.task.ranked_regions)))
        for rows in self._batches(cases):
            tables = [self._tables[case] for case in cases[rows].tolist()]
            table, case_of = Table.joined(tables), _owners(self._component_counts[cases[rows]])
            labels = becomes[rows][case_of, self._labels_left(table.graph, case_of, sizes[rows])]
            predicted = _TableLesions(table, labels, case_of, self.task)
            for column, (region, targets) in enumerate(table.targets.items()):
                targets = targets._replace(pieces=predicted.pieces(region)[targets.pieces])
                case_of_lesion = _owners([len(one.targets[region].sizes) for one in tables])
                scores[rows, column] = Matches(targets, predicted, region).mean_dice(case_of_lesion, case_of)
        return scores

    def _labels_left(self, graph: Components, case_of: Integers, sizes: Floats) -> NDArray[np.uint8]:
        removed = graph.sizes(self._style.in_voxels) < sizes[case_of, graph.labels]
        return graph.labels_without(removed, self._style.leave_holes)

    def _batches(self, cases: Integers) -> list[Integers]:
        batches = self._component_counts[cases].cumsum() // _BATCH_COMPONENTS
        return [np.flatnonzero(batches == batch) for batch in np.unique(batches)]


class _Memory:
    """Most rules do to a case just what some other rule has done, and then nothing is worked out again."""

    def __init__(self, width: int) -> None:
        self._places: dict[bytes, int] = {}
        self._values = np.empty((0, width))

    def recall(self, outcomes: NDArray[np.int32], work_out: Callable[[Integers, Integers], Floats]) -> Floats:
        """`outcomes` has a vector for each rule and case. `work_out` gets the places of new ones."""
        rules, cases, length = outcomes.shape
        keys = np.ascontiguousarray(outcomes).view(f"V{length * outcomes.itemsize}").ravel().tolist()
        known = len(self._places)
        places = np.array([self._places.setdefault(key, len(self._places)) for key in keys], np.int64)
        if (count := len(self._places)) > known:
            if count > len(self._values):
                self._values = np.resize(self._values, (2 * count, self._values.shape[1]))
            distinct, first = np.unique(places, return_index=True)
            self._values[known:count] = work_out(*np.divmod(first[distinct >= known], cases))
        return self._values[places.reshape(rules, cases)]


def _owners(counts: Sequence[int] | Integers) -> Integers:
    return np.repeat(np.arange(len(counts)), counts)


class _TableLesions(Lesions):
    """A piece takes the lowest rank among its components for its number, so some numbers go unused."""

    def __init__(self, table: Table, labels: NDArray[np.uint8], case_of: Integers, task: Task) -> None:
        super().__init__(task, table.voxel_mm3[case_of], is_prediction=True)
        self._table, self._labels = table, labels
        self._pieces: dict[str, Integers] = {}

    def pieces(self, region: str) -> Integers:
        """Each component's piece."""
        if region not in self._pieces:
            inside = np.isin(np.arange(self.task.label_count), self.task.numbers(region))[self._labels]
            steps = self.steps(region)
            joined = connected(self._table.links[steps], inside)
            lowest = np.full(len(inside), len(inside))
            np.minimum.at(lowest, joined, self._table.ranks[steps])
            self._pieces[region] = lowest[joined] * inside
        return self._pieces[region]

    def sizes(self, region: str) -> Integers:
        pieces = self.pieces(region)
        return np.bincount(pieces, self._table.graph.voxels * (pieces > 0), len(pieces)).astype(np.int64)

    def touches(self, region: str, other: str, steps: int) -> Integers:
        own, theirs = self.pieces(region), self.pieces(other)
        first, second = self._table.neighbours if steps else self._table.neighbours[:, :0]
        # A component that is in both regions touches itself.
        return np.hstack([[own, theirs], [own[first], theirs[second]], [own[second], theirs[first]]])
