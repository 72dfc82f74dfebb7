"""Ensemble weights from out-of-fold scores."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import special

from nnunet_ext.inference.combination import normalised
from nnunet_ext.postprocessing.subtypes import Preset

Shares = tuple[float, ...]

# How sure the search must be that other weights beat equal ones, and the paper's rule that a member is worse.
SURE_OF_GAIN, SURE_OF_LOSS = 0.95, 0.99
# A member is not dropped for trailing the best by less than this, however reliably it does.
CLEAR_LOSS = 0.05


def equal(members: int) -> Shares:
    return tuple(normalised(None, members))


def alone(member: int, members: int) -> Shares:
    return _with_weight(member, members, 1, 0)


def candidates(members: int, preset: Preset) -> list[Shares]:
    """Equal weights and each member alone, and for the search also each left out or doubled."""
    weights = [(1, 0), *([(0, 1), (2, 1)] if preset == "default" and members > 1 else [])]
    varied = [_with_weight(member, members, *pair) for pair in weights for member in range(members)]
    return list(dict.fromkeys([equal(members), *varied]))


def fitted(scores: Mapping[Shares, NDArray[np.float64]], preset: Preset) -> Shares:
    """`scores` has one for each patient, under each of the `candidates`."""
    members = len(next(iter(scores)))
    if preset == "default":
        even = scores[equal(members)]
        needed = 1 - (1 - SURE_OF_GAIN) / len(scores)  # one of many tries may win by luck
        better = [shares for shares in scores if _confidence(scores[shares] - even) >= needed]
        return max(better, key=lambda shares: scores[shares].mean(), default=equal(members))
    own = [scores[alone(member, members)] for member in range(members)]
    losses = [max(own, key=np.mean) - member for member in own]
    weights = [
        0.0 if loss.mean() > CLEAR_LOSS and _confidence(loss) >= SURE_OF_LOSS else float(member.mean())
        for member, loss in zip(own, losses, strict=True)
    ]
    return tuple(normalised(weights if any(weights) else None, members))


def _with_weight(member: int, members: int, own: float, others: float) -> Shares:
    return tuple(normalised([own if index == member else others for index in range(members)], members))


def _confidence(gains: NDArray[np.float64]) -> float:
    """That the mean gain is above zero, by a paired t-test."""
    if len(gains) < 2:
        return 0.0
    error = max(gains.std(ddof=1) / np.sqrt(len(gains)), 1e-9)
    return float(special.stdtr(len(gains) - 1, gains.mean() / error))
