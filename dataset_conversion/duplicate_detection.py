"""Recognising one scan under two names, from its content alone.

A fingerprint says where the middle of the brain is brighter or darker than its surroundings. Its frame comes
from the head's own centre and spread, so it survives other intensity scales, voxel sizes and cropping.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ext.dataset_conversion.head_sampling import Head, normalize_rows, sample_smoothed
from nnunet_ext.tasks import Task

CELLS = 12
# In standard deviations of the head's voxels. The brain's outline, which all scans share, lies beyond it.
REACH = 1.3
SAME_SCAN = 0.7
_BLOCK = 256

Fingerprint = NDArray[np.int8]


def fingerprinted_sequence(task: Task) -> str:
    """T1CE where there is one, since every built-in task has it."""
    return "t1c" if "t1c" in task.sequences else task.sequences[0]


def fingerprint(image: NDArray[Any], head: Head | None = None) -> Fingerprint:
    """Compute the fingerprint of `image`. Pass `head` if `image.T` has already been measured."""
    image = image.T  # the order in which NIfTI's voxels lie in memory
    head = head or Head.from_voxels(image)
    steps = 2 * REACH * head.spread / CELLS
    # One more cell at either end gives the Laplacian its neighbours.
    offsets = np.arange(CELLS + 2) - (CELLS + 1) / 2
    centres = [centre + step * offsets for centre, step in zip(head.centre, steps, strict=True)]
    cells = sample_smoothed(image, head.background, centres, steps / 2)
    contrast = ndimage.laplace(cells)[1:-1, 1:-1, 1:-1]
    # Signs weigh every cell alike, so a few strong edges cannot make two scans match.
    return np.asarray(np.sign(contrast) * (np.abs(contrast) > 1e-4 * head.intensity), np.int8)


def similarities(some: NDArray[np.int8], others: NDArray[np.int8]) -> NDArray[np.float32]:
    """The best correlation of each pair over all 48 orientations, since headers can be wrong."""
    rows, best = _unit_rows(others).T, np.zeros((len(some), len(others)), np.float32)
    for axes, flips in itertools.product(
        itertools.permutations((1, 2, 3)), itertools.product((1, -1), repeat=3)
    ):
        turned = some.transpose(0, *axes)[:, :: flips[0], :: flips[1], :: flips[2]]
        np.maximum(best, _unit_rows(turned) @ rows, out=best)
    return best


def same_scans(
    some: Mapping[str, Fingerprint], others: Mapping[str, Fingerprint]
) -> Iterator[tuple[str, str]]:
    """Each case of `some` that is in `others` too, with its name there. Only its first match is given."""
    if not others:
        return
    names, other_names, stack = list(some), list(others), np.stack(list(others.values()))
    for start in range(0, len(names), _BLOCK):
        block = names[start : start + _BLOCK]
        matches = similarities(np.stack([some[name] for name in block]), stack) > SAME_SCAN
        for name, row in zip(block, matches, strict=True):
            if row.any():
                yield name, other_names[row.argmax()]


def _unit_rows(fingerprints: NDArray[np.int8]) -> NDArray[np.float32]:
    return normalize_rows(fingerprints.reshape(len(fingerprints), -1))
