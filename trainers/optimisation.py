"""Optimisers and learning-rate schedules."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from nnunet_ext.settings import Settings


def build_optimizer(network: nn.Module, settings: Settings) -> Optimizer:
    """A fused optimiser skips a step whose gradient overflowed without asking the host."""
    parameters, rate, decay = network.parameters(), settings.learning_rate, settings.weight_decay
    momentum = settings.momentum
    optimizer = (
        SGD(parameters, rate, momentum, weight_decay=decay, nesterov=momentum > 0, fused=True)
        if settings.optimizer == "sgd"
        else AdamW(parameters, rate, (momentum, 0.999), settings.epsilon, decay, fused=True)
    )
    _fit_state(optimizer)
    return optimizer


def plain_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def plain_state(optimizer: Optimizer) -> dict[str, Any]:
    """A copy of the state, as an unfused optimiser of the plain network would hold it."""
    own = optimizer.state_dict()
    return {
        "state": {
            index: {name: plain_copy(tensor) for name, tensor in state.items()}
            for index, state in own["state"].items()
        },
        "param_groups": [group | {"fused": None} for group in own["param_groups"]],
    }


def load_plain_state(optimizer: Optimizer, stored: dict[str, Any]) -> None:
    groups = [group | {"fused": True} for group in stored["param_groups"]]
    optimizer.load_state_dict(stored | {"param_groups": groups})
    _fit_state(optimizer)


def _fit_state(optimizer: Optimizer) -> None:
    """Fused steps walk through memory, so each parameter's state must be laid out as it is."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if group.get("momentum"):
                # Fused SGD would leave this uninitialised if it skipped its first step, as it often does.
                state.setdefault("momentum_buffer", torch.zeros_like(parameter))
            for name in state.keys() - {"step"}:
                state[name] = torch.empty_like(parameter).copy_(state[name])


@dataclass(frozen=True)
class Schedule:
    """Falls to zero over all the epochs. nnU-Net passes the epoch, so there is no state to resume."""

    optimizer: Optimizer
    settings: Settings

    def step(self, epoch: int) -> None:
        done = epoch / self.settings.epochs
        share = (
            (1 + math.cos(math.pi * done)) / 2 if self.settings.schedule == "cosine" else (1 - done) ** 0.9
        )
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * share
