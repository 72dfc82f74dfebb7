"""A training loop that can be stopped at any step, and loses next to nothing."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed

from nnunet_ext.devices import is_out_of_memory
from nnunet_ext.errors import InputError, exiting_plainly
from nnunet_ext.io.atomic import remove_temporary_paths
from nnunet_ext.io.locking import hold_lock
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.trainers.saving import Saving, has_checkpoint
from nnunet_ext.trainers.steps import Readback

SECONDS_BETWEEN_CHECKPOINTS = 300
# nnU-Net's plot takes a second, which is much of a fast epoch.
SECONDS_BETWEEN_PLOTS = 120
# The host learns how a step went this many steps later, so that the device always has work queued.
STEPS_AHEAD = 2
# Mixed precision overflows now and then and recovers, but not for this many steps in a row.
LASTING_NAN_STEPS = 20
# The scaler halves its factor for each NaN gradient, and gets this low only if they keep coming.
LOWEST_GRADIENT_SCALE = 2.0**-10
# Slurm's --signal is USR1 by convention, and submitit asks for USR2.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


class SafeLoop(Saving):
    """nnU-Net's epoch, with early stopping, checkpoints within an epoch, and plain endings."""

    _unread_steps: tuple[Readback, ...] = ()
    _unread_signals: tuple[Readback, ...] = ()
    _stop_signal = 0
    _nan_steps = 0
    _saved_at = _plotted_at = -math.inf

    @property
    def steps_into_epoch(self) -> int:
        return len(self._epoch_losses) + len(self._unread_steps)

    @property
    def is_fresh(self) -> bool:
        return self.current_epoch == self.steps_into_epoch == 0

    def run_training(self) -> None:
        with exiting_plainly(), self._explaining_memory(), self._lock_output_directory():
            if self.is_fresh and has_checkpoint(self.output_folder):
                remedy = "Add --c to continue it, or delete the folder to start again"
                raise InputError.at(self.output_folder, "already holds a training run", remedy)
            if self.disable_checkpointing and not self.is_fresh:
                cause = "would end a continued run by deleting its checkpoint"
                raise InputError.at("--disable_checkpointing", cause, "Leave it out")
            self.on_train_start()
            self._saved_at = self._plotted_at = time.monotonic()
            with self._stopping_on_signals():
                while not self._has_ended:
                    self.run_epoch()
                self._restore_best_weights()
                self.on_train_end()

    @contextmanager
    def _lock_output_directory(self) -> Iterator[None]:
        """Exclude a second training of this fold. Only rank 0 writes checkpoints."""
        directory = Path(self.output_folder)
        with ExitStack() as stack:
            if self.local_rank == 0:
                stack.enter_context(hold_lock(directory / ".training.lock", directory))
                remove_temporary_paths(directory)
            yield

    def run_epoch(self) -> None:
        self.on_epoch_start()
        self.on_train_epoch_start()
        while self.steps_into_epoch < self.num_iterations_per_epoch:
            result = self.train_step(next(self.dataloader_train))
            self._unread_steps += (Readback(torch.stack([result["loss"], result["gradient_scale"]])),)
            self._read_steps(leaving=STEPS_AHEAD)
            self._between_steps()
        self._read_steps()
        self.on_train_epoch_end([{"loss": loss} for loss in self._epoch_losses])
        with torch.no_grad():
            self.on_validation_epoch_start()
            outputs = []
            for _ in range(self.num_val_iterations_per_epoch):
                outputs.append(self.validation_step(next(self.dataloader_val)))
                self._between_steps()
        self.on_validation_epoch_end(outputs)
        self.on_epoch_end()

    def _read_steps(self, leaving: int = 0) -> None:
        while len(self._unread_steps) > leaving:
            loss, gradient_scale = self._unread_steps[0].read()
            self._unread_steps, self._epoch_losses = self._unread_steps[1:], (*self._epoch_losses, loss)
            is_sound = math.isfinite(loss) and gradient_scale >= LOWEST_GRADIENT_SCALE
            self._nan_steps = 0 if is_sound else self._nan_steps + 1
            if self._nan_steps >= min(LASTING_NAN_STEPS, max(self.num_iterations_per_epoch, 3)):
                raise self._divergence(
                    f"the loss or its gradient was NaN or infinite for {self._nan_steps} steps in a row"
                )

    def _between_steps(self) -> None:
        if stop_signal := self._agreed_signal() if self.is_ddp else self._stop_signal:
            self._stop_signal = stop_signal
            raise InterruptedError
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS:
            self._save_progress()

    def _agreed_signal(self) -> int:
        """All ranks must stop at the same step, so they learn of any one's signal equally late."""
        shared = torch.full((1,), self._stop_signal, device=self.device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        self._unread_signals = (*self._unread_signals[-STEPS_AHEAD:], Readback(shared))
        return int(self._unread_signals[0].read()[0]) if len(self._unread_signals) > STEPS_AHEAD else 0

    def on_epoch_end(self) -> None:
        """Logs the same lines as nnU-Net's, which would hold the device up while it saves and plots."""
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        last = {key: values[-1] for key, values in self.logger.get_checkpoint().items()}
        self.print_to_log_file(f"train_loss {last['train_losses']:.4f}")
        self.print_to_log_file(f"val_loss {last['val_losses']:.4f}")
        self.print_to_log_file("Pseudo dice", np.round(last["dice_per_class_or_region"], 4).tolist())
        seconds = last["epoch_end_timestamps"] - last["epoch_start_timestamps"]
        self.print_to_log_file(f"Epoch time: {seconds:.2f} s")
        done = self.current_epoch + 1
        left = timedelta(seconds=round(seconds * (self.num_epochs - done)))
        self.print_to_log_file(f"Progress: {done} of {self.num_epochs} epochs, about {left} left")
        is_best = self._best_ema is None or last["ema_fg_dice"] > self._best_ema
        if is_best:
            self._best_ema = last["ema_fg_dice"]
            self.print_to_log_file(f"New best EMA pseudo Dice: {self._best_ema:.4f}")
        self.current_epoch, self._epoch_losses = self.current_epoch + 1, ()
        self._save_progress(is_best=is_best)
        is_due = time.monotonic() - self._plotted_at > SECONDS_BETWEEN_PLOTS
        if self.local_rank == 0 and (is_due or self._has_ended):
            self.logger.plot_progress_png(self.output_folder)
            self._plotted_at = time.monotonic()

    def _save_progress(self, *, is_best: bool = False) -> None:
        self._read_steps()
        names = ["checkpoint_best.pth"] if is_best else []
        # Amid NaNs, the latest on disk is the last that is known to be good.
        if not (self._nan_steps or self.is_fresh):
            names.append("checkpoint_latest.pth")
            self._saved_at = time.monotonic()
        self._start_saving([Path(self.output_folder, name) for name in names], self.current_epoch)

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._stop_signal = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield
        except (InterruptedError, RuntimeError, EOFError, ConnectionError):
            # A scheduler signals nnU-Net's loading workers too, and their end can reach us first.
            if not self._stop_signal:
                raise
            self._save_progress()
        finally:
            try:
                self._finish_saving()
            finally:
                for number, handler in earlier.items():
                    signal.signal(number, handler)
                for loader in (self.dataloader_train, self.dataloader_val):
                    getattr(loader, "_finish", lambda: None)()
        if self._stop_signal:
            advice = "" if self.disable_checkpointing else " To continue, add --c, or repeat the study."
            self.print_to_log_file(f"Stopped by {signal.Signals(self._stop_signal).name}.{advice}")
            raise SystemExit(128 + self._stop_signal)

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            patch = "x".join(map(str, self.configuration_manager.patch_size))
            cause = f"out of memory with {self.configuration_manager.batch_size} patches of {patch} a batch"
            remedy = f"Run `nnunet-ext configure` with {', or '.join(self._memory_savers())}"
            raise InputError.at(str(self.device), cause, remedy) from None

    def _memory_savers(self) -> list[str]:
        """The options that would help, the most harmless first."""
        return ["a new name and a lower --batch-size, --patch-size or --width"]

    @property
    def _has_ended(self) -> bool:
        scores = self._scores
        since_best = len(scores) - 1 - int(np.argmax(scores)) if scores else 0
        patience = self.settings.patience or math.inf
        return bool(self.current_epoch >= self.num_epochs or since_best >= patience)

    def _restore_best_weights(self) -> None:
        patience = self.settings.patience
        if self.current_epoch < self.num_epochs:
            self.print_to_log_file(f"Stopping early: validation Dice has not improved for {patience} epochs.")
        self._finish_saving()
        if self.is_ddp:
            distributed.barrier()  # rank 0 may still be writing the file
        best = Path(self.output_folder, "checkpoint_best.pth")
        if patience and not self.disable_checkpointing and best.is_file():
            checkpoint = read_checkpoint(best)
            self.bare_network.load_state_dict(checkpoint["network_weights"])
            self.print_to_log_file(
                f"The final weights are the best, of epoch {checkpoint['current_epoch'] - 1}."
            )
