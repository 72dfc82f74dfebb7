"""Training and validation steps that only queue work on the device, and never wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.errors import first_line
from nnunet_ext.settings import Settings
from nnunet_ext.trainers.cuda_graphs import CapturedStep, Step, list_tensors
from nnunet_ext.trainers.loading import Batch
from nnunet_ext.trainers.losses import without_ignored

GRADIENT_NORM_LIMIT = 12
COUNTS = ("tp_hard", "fp_hard", "fn_hard")
# These steps compile the kernels and let cuDNN choose its algorithms. The next one is captured.
WARM_UP_STEPS = 2


class Steps(nnUNetTrainer):
    """nnU-Net's steps, but their results stay on the device until the epoch's end."""

    settings: Settings
    dtype: torch.dtype
    """What the network computes in. Its weights and the loss are always float32."""
    uses_cuda_graphs = False
    _step_count = 0
    _captured_steps: tuple[Step, Step] | None = None
    """For training and for validation."""

    @property
    def bare_network(self) -> nn.Module:
        """The network without its DDP and torch.compile wrappers."""
        network = self.network.module if isinstance(self.network, DistributedDataParallel) else self.network
        bare: nn.Module = getattr(network, "_orig_mod", network)
        return bare

    @cached_property
    def _running_statistics(self) -> list[Tensor]:
        return [buffer for name, buffer in self.bare_network.named_buffers() if ".running_" in name]

    def _gradient_scale(self) -> Tensor:
        """The scaler's own `get_scale` waits for the device."""
        scale: Tensor = self.grad_scaler.scale(torch.ones((), device=self.device))
        return scale

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the logits and target at full resolution."""
        is_list = isinstance(batch["target"], list)
        data, *targets = (tensor.to(self.device, non_blocking=True) for tensor in list_tensors(batch))
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.network(data)
        loss = self.loss(output, targets if is_list else targets[0])
        return loss, output[0] if is_list else output, targets[0]

    def _backpropagate(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        loss = self._forward(batch)[0]
        self.grad_scaler.scale(loss).backward()
        return {"loss": loss.detach()}

    def _capture_steps(self, batch: Batch) -> None:
        """Capture both steps into one memory pool, so that validation needs no memory of its own."""
        try:
            pool = torch.cuda.graph_pool_handle()
            self.optimizer.zero_grad()
            with self._enter_evaluation_mode():
                self._validate(batch)
            training = CapturedStep(self._backpropagate, batch, self.device, pool)
            with self._enter_evaluation_mode():
                self._captured_steps = training, CapturedStep(self._validate, batch, self.device, pool)
            self.print_to_log_file("Steps run as CUDA graphs.")
        except Exception as error:
            # An error in the step itself is raised again by the eager step that follows.
            self.print_to_log_file(f"Steps run eagerly, since capturing them failed: {first_line(error)}")

    @contextmanager
    def _enter_evaluation_mode(self) -> Iterator[None]:
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.network.train()

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """The gradient scaler skips a step whose loss is NaN. This also undoes the traces that it leaves."""
        scale, statistics = self._gradient_scale(), [buffer.clone() for buffer in self._running_statistics]
        if self.uses_cuda_graphs and self._step_count == WARM_UP_STEPS:
            self._capture_steps(batch)
        self._step_count += 1
        backpropagate = self._captured_steps[0] if self._captured_steps else self._backpropagate
        loss = backpropagate(batch)["loss"]
        self.grad_scaler.unscale_(self.optimizer)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        nn.utils.clip_grad_norm_(parameters, GRADIENT_NORM_LIMIT)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

        if self.is_ddp:  # so that all ranks judge the step alike
            loss = loss / distributed.get_world_size()
            distributed.all_reduce(loss)
        is_finite = loss.isfinite()
        for buffer, earlier in zip(self._running_statistics, statistics, strict=True):
            buffer.copy_(buffer.where(is_finite, earlier))
        self.grad_scaler.update(self._gradient_scale().where(is_finite, scale))
        return {"loss": loss, "gradient_scale": scale}

    def validation_step(self, batch: Batch) -> dict[str, Tensor]:
        return self._captured_steps[1](batch) if self._captured_steps else self._validate(batch)

    def _validate(self, batch: Batch) -> dict[str, Tensor]:
        loss, logits, target = self._forward(batch)
        labels = self.label_manager
        truth, counted = without_ignored(target, labels.ignore_label, has_regions=labels.has_regions)
        if labels.has_regions:
            predicted, truth = logits > 0, truth.bool()
        else:
            tissues = torch.arange(1, logits.shape[1], device=self.device).view(-1, *[1] * (logits.ndim - 2))
            predicted, truth = logits.max(1, keepdim=True).indices == tissues, truth == tissues
        if counted is not None:
            predicted, truth = predicted & counted, truth & counted
        outcomes, axes = (predicted & truth, predicted & ~truth, ~predicted & truth), range(2, logits.ndim)
        counts = (outcome.sum((0, *axes)) for outcome in outcomes)
        return {"loss": loss.detach(), **dict(zip(COUNTS, counts, strict=True))}

    def on_train_end(self) -> None:
        # The gradients keep the graphs' memory pool alive, and the final validation needs that memory.
        self._captured_steps = None
        self.optimizer.zero_grad()
        super().on_train_end()

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        super().on_train_epoch_end(_on_host(train_outputs))

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Any]]) -> None:
        outputs = _on_host(val_outputs)
        if not any(output[count].any() for output in outputs for count in COUNTS):
            # With no tumour in sight Dice is NaN, and its moving average would stay so. These repeat it.
            score = np.full_like(outputs[0]["tp_hard"], [0, *self._scores][-1], dtype=np.float64)
            outputs[0] |= {"tp_hard": score, "fp_hard": 1 - score, "fn_hard": 1 - score}
        super().on_validation_epoch_end(outputs)

    @property
    def _scores(self) -> list[float]:
        """nnU-Net's smoothed validation Dice by epoch. All ranks agree on it, and checkpoints keep it."""
        return list(self.logger.get_value("ema_fg_dice", step=None))


class Readback:
    """Numbers on their way to the host. Reading them waits only for the work that was queued before them."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def read(self) -> list[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values.tolist()


def _on_host(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: torch.as_tensor(value).cpu().numpy() for key, value in each.items()} for each in outputs]
