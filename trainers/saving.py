"""Checkpoints in nnU-Net's form, written whole or not at all while training goes on."""

import io
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from nnunet_ext.errors import InputError, exiting_plainly
from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.trainers.optimisation import load_plain_state, plain_copy, plain_state
from nnunet_ext.trainers.steps import Steps


class Saving(Steps):
    """The files are those of the plain network and optimiser, so either form can continue the other's."""

    current_epoch: int
    _epoch_losses: tuple[float, ...] = ()
    _writing: Future[None] | None = None

    def save_checkpoint(self, filename: str) -> None:
        """nnU-Net calls this at the end of an epoch, before it counts that epoch as done."""
        self._start_saving([Path(filename)], self.current_epoch + 1)
        self._finish_saving()

    def _start_saving(self, paths: Sequence[Path], epochs_done: int) -> None:
        """Returns once the state is copied. A fault in writing it is raised by the next save or finish."""
        self._finish_saving()
        if self.local_rank != 0 or self.disable_checkpointing or not paths:
            return
        weights = self.bare_network.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise self._divergence("the weights have become NaN or infinite")
        weights.update({key: plain_copy(tensor) for key, tensor in weights.items()})
        # All but the last key are nnU-Net's.
        checkpoint = {
            "network_weights": weights,
            "optimizer_state": plain_state(self.optimizer),
            "grad_scaler_state": self.grad_scaler.state_dict(),
            "logging": {key: values[:epochs_done] for key, values in self.logger.get_checkpoint().items()},
            "_best_ema": max(self._scores[:epochs_done], default=None),
            "current_epoch": epochs_done,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            "epoch_losses": list(self._epoch_losses),
        }
        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(_write, checkpoint, paths)
        writer.shutdown(wait=False)

    def _finish_saving(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _divergence(self, cause: str) -> InputError:
        remedy = "Any earlier checkpoint is kept. Check the scans, or configure a lower --learning-rate"
        if self.dtype == torch.float16:
            remedy += ", or --precision bfloat16 in case float16 has overflowed"
        return InputError.at(self.output_folder, cause, remedy)

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        if not self.was_initialized:
            self.initialize()
        with exiting_plainly():
            checkpoint = read_checkpoint(Path(filename_or_checkpoint))
            try:
                self.bare_network.load_state_dict(checkpoint["network_weights"])
            except (KeyError, RuntimeError):
                remedy = "Restore the plans that it was trained with, or delete its folder to start again"
                raise InputError.at(filename_or_checkpoint, "does not fit this network", remedy) from None
        load_plain_state(self.optimizer, checkpoint["optimizer_state"])
        if checkpoint["grad_scaler_state"]:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self._best_ema = checkpoint["_best_ema"]
        self.current_epoch = checkpoint["current_epoch"]
        self._epoch_losses = tuple(checkpoint.get("epoch_losses", ()))
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]


def has_checkpoint(directory: str) -> bool:
    return any(Path(directory).glob("checkpoint_*.pth"))


def _write(checkpoint: dict[str, Any], paths: Sequence[Path]) -> None:
    content = io.BytesIO()
    torch.save(checkpoint, content)  # writing by itself, torch would hide a full disk behind an assertion
    for path in paths:
        with write_atomically(path) as scratch:
            scratch.write_bytes(content.getvalue())
