"""Combining the members of an ensemble, by weighted probabilities or by vote."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.inference.meaning import Channels

# In a vote, probabilities count for just enough to break a tie.
TIE_BREAK = 1e-3


def normalised(weights: Sequence[float] | None, members: int) -> list[float]:
    """Shares that add up to 1. Without weights they are equal."""
    weights = [1.0] * members if weights is None else list(weights)
    if (
        len(weights) != members
        or not all(weight >= 0 for weight in weights)
        or not 0 < sum(weights) < math.inf
    ):
        remedy = f"Give {members} numbers, one for each member, none negative and not all 0"
        raise UsageError.at("--weights", f"are {listing(f'{weight:g}' for weight in weights)}", remedy)
    return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Opinion:
    """What one member, or one fold of it, makes of a case."""

    probabilities: Tensor
    channels: Channels
    share: float
    labels: Tensor | None = None
    """What it votes for, if that is not simply the most probable."""


def common_channels(members: Sequence[tuple[Path, Channels]]) -> Channels:
    """Regions if any member has them, since tissues add up to regions but not the reverse."""
    first, common = next((member for member in members if member[1].are_regions), members[0])
    for folder, channels in members:
        if channels.labels != common.labels or not all(common.sources_in(channels)):
            cause = f"predicts other tissues or regions than {first}"
            raise InputError.at(folder, cause, "Combine only models that label the same tissues")
    return common if common.are_regions else Channels.of_tissues(sorted(common.labels))


def combined(opinions: Iterable[Opinion], common: Channels, *, vote: bool = False) -> Tensor:
    """The weighted mean in the `common` channels. It holds one opinion at a time.

    With `vote` it is the share of the votes, so a label that most members choose always wins.
    """
    total: Tensor | None = None
    for opinion in opinions:
        values, share = opinion.probabilities, opinion.share
        if total is None:
            # This keeps the axes' order in memory, which makes all that follows several times faster.
            total = torch.zeros_like(values[:1].expand(len(common.covered), *values.shape[1:]))
        values = values.to(total.device)
        if vote:
            labels = opinion.channels.decode(values) if opinion.labels is None else opinion.labels
            total.add_(common.encode(labels), alpha=share * (1 - TIE_BREAK))
        for channel, sources in zip(total, common.sources_in(opinion.channels), strict=True):
            for source in sources:
                channel.add_(values[source], alpha=share * (TIE_BREAK if vote else 1))
        del opinion, values  # or they would stay in memory while the next member runs
    assert total is not None
    return total
