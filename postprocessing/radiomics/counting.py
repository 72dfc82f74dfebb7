"""The counts behind the texture features: pairs, runs, zones and neighbourhoods of grey levels.

Levels are given as ranks among those that occur, from 1, with 0 outside the lesion. In a flattened box with
an empty margin, a step in any direction is one fixed offset, so whole arrays are compared at once.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_ext.postprocessing.arrays import Floats

Counts = NDArray[np.intp]

# One of each opposite pair among the 26 neighbours.
DIRECTIONS = np.array(list(itertools.product((-1, 0, 1), repeat=3))[14:])


@dataclass(frozen=True, eq=False)
class SizeCounts:
    """How many runs, zones or neighbourhoods there are, by direction, level and size."""

    counts: Counts
    sizes: Counts


@dataclass(frozen=True, eq=False)
class TextureCounts:
    pairs: Counts
    """By direction and by both levels."""
    runs: SizeCounts
    zones: SizeCounts
    dependence: SizeCounts
    contrasts: Floats
    """By level, the sum of its voxels' distances from the mean level of their neighbours."""


class Layout:
    """Where a lesion's voxels and their neighbours are. All its sequences share this."""

    def __init__(self, inside: NDArray[np.bool_]) -> None:
        padded = np.pad(inside, 1)
        self._shape, self._strides, self._inside = padded.shape, padded.strides, padded.ravel()
        self._voxels = np.flatnonzero(self._inside)
        self._offsets = (DIRECTIONS @ padded.strides).tolist()
        self._neighbours = self._sums_around(self._inside.view(np.uint8))

    def count(self, ranks: Sequence[Counts], levels: Sequence[Counts]) -> list[TextureCounts]:
        """For each sequence, from its voxels' ranks and the level behind each rank."""
        boxes = [self._boxed(r, len(present)) for r, present in zip(ranks, levels, strict=True)]
        pairs: list[list[Counts]] = [[] for _ in boxes]
        runs: list[list[Counts]] = [[] for _ in boxes]
        for direction, offset in zip(DIRECTIONS, self._offsets, strict=True):
            walk = self._walk(offset)
            has_pairs = len(walk) <= 2 * len(self._voxels)
            if not (has_pairs or self._is_crossed_twice(direction)):
                continue  # pyradiomics passes over a direction in which the lesion is flat
            for index, box in enumerate(boxes):
                line, count = box.take(walk), len(levels[index])
                if has_pairs:
                    pairs[index].append(_pairs(line, count))
                runs[index].append(_long_runs(line, count, max(self._shape)))
        return [
            TextureCounts(
                np.array(found, np.intp).reshape(-1, len(present), len(present)),
                _with_single_voxels(np.array(long_runs), rank),
                self._zones(box, len(present)),
                self._dependence(box, rank, len(present)),
                self._contrasts(rank, present),
            )
            for found, long_runs, box, rank, present in zip(pairs, runs, boxes, ranks, levels, strict=True)
        ]

    def _boxed(self, values: NDArray[Any], highest: int) -> NDArray[Any]:
        box = np.zeros(len(self._inside), np.min_scalar_type(highest))
        box[self._inside] = values
        return box

    def _walk(self, offset: int) -> Counts:
        """Every voxel, line by line along one direction, with an empty voxel around each stretch."""
        edges = np.flatnonzero(self._inside[offset:] != self._inside[:-offset])
        # Along each line, the voxel before a stretch and the last one in it take turns.
        edges = edges[np.argsort(edges % offset * len(self._inside) + edges)]
        before, last = edges[::2], edges[1::2]
        lengths = (last - before) // offset + 1
        ends = lengths.cumsum()
        walk = np.arange(0, (ends[-1] + 1) * offset, offset)
        walk[:-1] += (before - (ends - lengths) * offset).repeat(lengths)
        walk[-1] = 0
        return walk

    def _is_crossed_twice(self, direction: Counts) -> bool:
        lines = np.cross(np.transpose(np.unravel_index(self._voxels, self._shape)), direction)
        return len(np.unique(lines, axis=0)) < len(lines)

    def _zones(self, box: NDArray[Any], count: int) -> SizeCounts:
        zones = cc3d.connected_components(box.reshape(self._shape), connectivity=26)
        members = zones.ravel()[self._inside].astype(np.intp)
        sizes = np.bincount(members)
        ranks = np.zeros_like(sizes)
        ranks[members] = box[self._inside]
        columns, present = ranked(sizes[1:])
        return SizeCounts(_table(ranks[1:], columns - 1, count, len(present))[None], present)

    def _dependence(self, box: NDArray[Any], ranks: Counts, count: int) -> SizeCounts:
        alike = np.zeros(len(box), np.uint8)
        for offset in self._offsets:
            same = (box[offset:] == box[:-offset]).view(np.uint8)
            alike[offset:] += same
            alike[:-offset] += same
        return SizeCounts(_table(ranks, alike[self._inside], count, 27)[None], np.arange(1, 28))

    def _contrasts(self, ranks: Counts, levels: Counts) -> Floats:
        own = levels[ranks - 1]
        around = self._sums_around(self._boxed(own, 27 * int(levels[-1])))
        distances = np.abs(own * self._neighbours - around) / np.maximum(self._neighbours, 1)
        return np.asarray(np.bincount(ranks, distances)[1:], np.float64)

    def _sums_around(self, box: NDArray[Any]) -> NDArray[Any]:
        """For each voxel of the lesion, the sum over its 26 neighbours."""
        sums = box
        for stride in self._strides:
            sums, parts = sums.copy(), sums
            sums[stride:] += parts[:-stride]
            sums[:-stride] += parts[stride:]
        return np.asarray((sums - box)[self._inside])


def ranked(numbers: Counts) -> tuple[Counts, Counts]:
    """The rank, from 1, of each positive number among those that occur, and those numbers."""
    occurs = np.bincount(numbers) > 0
    return occurs.cumsum()[numbers], np.flatnonzero(occurs)


def _table(ranks: NDArray[Any], columns: NDArray[Any], count: int, width: int) -> Counts:
    """Count by rank and column, leaving out rank 0."""
    cells = (count + 1) * width
    kind = np.min_scalar_type(cells)
    codes = ranks.astype(kind) * kind.type(width) + columns.astype(kind, copy=False)
    return np.bincount(codes, minlength=cells).reshape(-1, width)[1:]


def _pairs(line: NDArray[Any], count: int) -> Counts:
    return _table(line[:-1], line[1:], count, count + 1)[:, 1:]


def _long_runs(line: NDArray[Any], count: int, longest: int) -> Counts:
    """Runs of two voxels or more, by level and by length from 0. Most voxels are in none."""
    same = line[1:] == line[:-1]
    edges = np.flatnonzero(same[1:] != same[:-1])
    before, last = edges[::2], edges[1::2]
    return _table(line.take(last), last - before + 1, count, longest)


def _with_single_voxels(long_runs: Counts, ranks: Counts) -> SizeCounts:
    lengths = np.arange(long_runs.shape[2])
    long_runs[..., 1] = np.bincount(ranks)[1:] - long_runs @ lengths
    occurs = long_runs.any(axis=(0, 1))
    return SizeCounts(long_runs[..., occurs], lengths[occurs])
