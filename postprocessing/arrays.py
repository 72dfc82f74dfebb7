"""Small array helpers that the graphs, tables and features share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.pieces import Integers

Floats = NDArray[np.float64]


def end_to_end(arrays: Any, counts: Sequence[int]) -> Integers:
    """Join arrays of numbers, each from 0 up to its count, so that each goes on where the last one ended."""
    offsets = np.cumsum(counts) - counts
    return np.asarray(np.concatenate(arrays, axis=-1) + np.repeat(offsets, [a.shape[-1] for a in arrays]))


def as_rows(pairs: Any) -> Integers:
    return np.array(list(pairs), np.int64).reshape(-1, 2).T
