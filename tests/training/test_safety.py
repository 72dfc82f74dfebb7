"""Early stopping, interruptions, divergence, and lack of memory or disk."""

import errno
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from training_helpers import FAST, LABELS, MEDNEXT, TINY, checkpoint, checkpoint_path, same_weights

from nnunet_ext.networks.fast import memory
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.trainers import configure, loop


@pytest.fixture
def make_trainer(make_trainer):
    """These tests take many steps, whose size does not matter."""
    return partial(make_trainer, patch_size=(8, 8, 16))


def script_validation_dice(trainer, scores, interrupt_at=None):
    """Replace the measured validation Dice. Returns the head's weights after each epoch, as they come."""
    weights = {}

    def validation_step(_):
        if trainer.current_epoch == interrupt_at:
            raise KeyboardInterrupt
        weights[trainer.current_epoch] = trainer.network.head.seg_layers.weight.detach().clone()
        dice = np.full(3, scores[trainer.current_epoch])
        return {"loss": np.zeros(()), "tp_hard": dice, "fp_hard": 1 - dice, "fn_hard": 1 - dice}

    trainer.validation_step = validation_step
    return weights


def final_head(trainer):
    return checkpoint(trainer)["network_weights"]["head.seg_layers.weight"]


def before_step(trainer, action):
    """Call `action` with each training step's number and batch. Returns the numbers, as they come."""
    step, numbers = trainer.train_step, []

    def watched(batch):
        numbers.append(trainer.current_epoch * trainer.num_iterations_per_epoch + trainer.steps_into_epoch)
        action(numbers[-1], batch)
        return step(batch)

    trainer.train_step = watched
    return numbers


def test_early_stopping_leaves_the_best_weights(make_trainer):
    trainer = make_trainer(epochs=20, patience=3)
    weights = script_validation_dice(trainer, [0.5, 0.9] + [0.1] * 18)
    trainer.run_training()
    assert list(weights) == [0, 1, 2, 3, 4]
    assert torch.equal(final_head(trainer), weights[1])
    assert not torch.equal(weights[1], weights[4])


@pytest.mark.parametrize("interrupted", [2, 3])
def test_early_stopping_survives_an_interruption(make_trainer, interrupted):
    scores = [0.5, 0.9, 0.4] + [0.1] * 17
    first = make_trainer(epochs=20, patience=3)
    before = script_validation_dice(first, scores, interrupt_at=interrupted)
    with pytest.raises(KeyboardInterrupt):
        first.run_training()

    for remaining in (list(range(interrupted, 5)), []):
        resumed = make_trainer(configuration="tiny", resume=True)
        after = script_validation_dice(resumed, scores)
        resumed.run_training()
        assert list(after) == remaining
        assert torch.equal(final_head(resumed), before[1])


def test_a_rerun_does_not_overwrite_a_finished_run(make_trainer):
    trainer = make_trainer()
    trainer.run_training()
    trained = final_head(trainer)
    with pytest.raises(SystemExit, match="Add --c"):
        make_trainer().run_training()
    assert torch.equal(final_head(trainer), trained)


def test_rerun_without_continue_keeps_the_wandb_directory(make_trainer, monkeypatch):
    trainer = make_trainer()
    trainer.run_training()
    (run_file := Path(trainer.output_folder, "wandb", "latest-run", "run-first.wandb")).parent.mkdir(
        parents=True
    )
    run_file.touch()
    wandb = MagicMock()
    monkeypatch.setattr("nnunetv2.training.logging.nnunet_logger.wandb", wandb)
    monkeypatch.setenv("nnUNet_wandb_enabled", "1")
    with pytest.raises(SystemExit, match="Add --c"):
        make_trainer().run_training()
    assert run_file.exists()
    wandb.init.assert_not_called()

    monkeypatch.setattr("nnunet_ext.trainers.base.validate", lambda *_: None)
    make_trainer().perform_actual_validation()  # as --val does
    assert run_file.exists()
    assert wandb.init.call_args.kwargs["id"] == "first"


def test_second_training_of_one_fold_is_refused(make_trainer):
    first, second = make_trainer(), make_trainer()

    def start_second(step, _):
        if step == 0:
            with pytest.raises(SystemExit, match="in use by another process"):
                second.run_training()

    before_step(first, start_second)
    first.run_training()
    assert checkpoint_path(first).is_file()


def test_a_checkpoint_of_another_network_is_refused_plainly(make_trainer):
    trainer = make_trainer()
    torch.save({"network_weights": {"other": torch.ones(1)}}, checkpoint_path(trainer, "latest"))
    with pytest.raises(SystemExit, match=r"checkpoint_latest\.pth: does not fit this network"):
        make_trainer(resume=True)


def test_a_results_folder_that_cannot_be_made_is_told_plainly(make_trainer, variables):
    Path(variables["nnUNet_results"]).touch()
    with pytest.raises(SystemExit, match=r"results.*Not a directory"):
        make_trainer()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_saves_within_an_epoch_and_no_step_is_lost_or_repeated(make_trainer, number):
    handler = signal.getsignal(number)
    first = make_trainer(epochs=3, steps_per_epoch=3)
    before_step(first, lambda step, _: step == 4 and signal.raise_signal(number))
    with pytest.raises(SystemExit) as ending:
        first.run_training()
    assert ending.value.code == 128 + number
    assert signal.getsignal(number) is handler

    resumed = make_trainer(configuration="tiny", resume=True)
    assert same_weights(resumed.network.state_dict(), first.network.state_dict())
    steps = before_step(resumed, lambda *_: None)
    resumed.run_training()
    assert steps == [5, 6, 7, 8]
    assert checkpoint(resumed)["logging"]["lrs"] == pytest.approx([1e-4, 0.75e-4, 0.25e-4])


@pytest.mark.parametrize("base", ["3d_fullres", pytest.param("2d", marks=pytest.mark.slow)])
def test_the_stock_command_saves_when_its_whole_job_is_terminated(variables, base):
    """In 2D, the signal reaches nnU-Net's loading workers too."""
    configure(LABELS, "long", base=base, settings=TINY | {"epochs": 999})
    program = Path(sys.executable).with_name("nnUNetv2_train")
    command = [program, "1", "long", "0", "-tr", FAST, "-device", "cpu"]
    with_workers = os.environ | {"nnUNet_n_proc_DA": "2", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command,
        env=with_workers,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as job:
        assert any("Epoch 1" in line for line in job.stdout)
        os.killpg(job.pid, signal.SIGTERM)
        assert "Stopped by SIGTERM" in job.communicate(timeout=120)[0]
    assert job.returncode == 128 + signal.SIGTERM
    (latest,) = Path(variables["nnUNet_results"]).rglob("checkpoint_latest.pth")
    assert read_checkpoint(latest)["current_epoch"] >= 1


def test_a_long_epoch_is_saved_as_it_goes(make_trainer, monkeypatch):
    trainer, clock, saved = make_trainer(epochs=1, steps_per_epoch=7), [0], []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0], time=time.time))

    def two_minutes_pass(*_):
        clock[0] += 120
        trainer._finish_saving()
        exists = checkpoint_path(trainer, "latest").exists()
        saved.append(len(checkpoint(trainer, "latest")["epoch_losses"]) if exists else 0)

    before_step(trainer, two_minutes_pass)
    trainer.run_training()
    assert saved == [0, 0, 0, 3, 3, 3, 6]


def test_one_nan_is_skipped_and_lasting_ones_stop_with_the_last_good_checkpoint(make_trainer):
    trainer = make_trainer(epochs=9, steps_per_epoch=4)
    steps = before_step(trainer, lambda step, batch: (step == 1 or step >= 7) and batch["data"].fill_(np.nan))
    with pytest.raises(SystemExit, match="NaN or infinite for 4 steps in a row"):
        trainer.run_training()
    assert steps[-1] == 11  # the fourth is learnt of at the epoch's end
    kept = checkpoint(trainer, "latest")
    assert kept["current_epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in kept["network_weights"].values())
    assert not checkpoint_path(trainer).exists()


def test_activations_beyond_float16_stop_it_and_a_wider_type_continues(make_trainer):
    def overflow(step, _):
        if step == 3:
            # The norm that follows undoes any factor, so only the type's range matters.
            first.network.encoder.stages[0][0].convs[0].conv.weight.data *= 1e6

    first = make_trainer(FAST, epochs=2, steps_per_epoch=3)
    first.initialize()
    first.dtype = torch.float16  # as on a GPU
    before_step(first, overflow)
    with pytest.raises(SystemExit, match=r"NaN or infinite for 3 steps.*--precision bfloat16"):
        first.run_training()

    resumed = make_trainer(FAST, epochs=2, steps_per_epoch=3, precision="bfloat16", resume=True)
    assert resumed.current_epoch == 1
    resumed.network.load_state_dict(first.network.state_dict())
    resumed.run_training()
    assert np.isfinite(checkpoint(resumed)["logging"]["train_losses"]).all()


def triton_runs_out():
    raise RuntimeError("Triton Error [CUDA]: out of memory")


@pytest.mark.parametrize(
    ("name", "failing_step", "allocate", "first_remedy"),
    [
        (FAST, 0, lambda: torch.empty(2**60, dtype=torch.uint8), "a new name"),
        (FAST, 0, lambda: np.empty(2**60, np.uint8), "a new name"),
        (FAST, 3, lambda: memory.new_empty(torch.empty(0), [2**58]), "--case-memory 0"),
        (MEDNEXT, 0, triton_runs_out, "--checkpointing"),
    ],
)
def test_a_lack_of_memory_names_the_settings_to_lower(
    make_trainer, name, failing_step, allocate, first_remedy
):
    trainer = make_trainer(name, patch_size=(16, 16, 32), checkpointing=False)
    before_step(trainer, lambda step, _: step == failing_step and allocate())
    message = rf"out of memory with \d patches of 16x16x32.* with {first_remedy}.*--batch-size"
    with pytest.raises(SystemExit, match=message):
        trainer.run_training()


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(make_trainer, monkeypatch):
    def fill_the_disk(path, _):
        path.write_text("half of it")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def in_the_second_epoch(step, _):
        if step == 2:
            trainer._finish_saving()
            monkeypatch.setattr(Path, "write_bytes", fill_the_disk)

    trainer = make_trainer(epochs=3)
    before_step(trainer, in_the_second_epoch)
    with pytest.raises(SystemExit, match=r"checkpoint_\w+\.pth: No space left"):
        trainer.run_training()
    assert checkpoint(trainer, "latest")["current_epoch"] == 1
    assert not list(Path(trainer.output_folder).glob(".partial*"))


def test_a_full_disk_in_nnunets_own_files_is_told_plainly_and_the_run_continues(make_trainer):
    def fill_the_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # a failed write names no file

    trainer = make_trainer()
    trainer.logger.plot_progress_png = fill_the_disk
    with pytest.raises(SystemExit, match="No space left"):
        trainer.run_training()
    resumed = make_trainer(resume=True)
    resumed.run_training()
    assert checkpoint_path(resumed, "final").is_file()


def test_a_passing_nan_leaves_no_trace_in_batch_norms_or_the_gradient_scale(make_trainer):
    trainer = make_trainer("nnUNetTrainerSegFormer3D", epochs=1, steps_per_epoch=6)
    before_step(trainer, lambda step, batch: step in (1, 3) and batch["data"].fill_(np.nan))
    trainer.run_training()
    assert all(tensor.isfinite().all() for tensor in checkpoint(trainer)["network_weights"].values())
    assert trainer.grad_scaler.get_scale() == 2**16


def test_gradients_that_stay_nan_stop_it_too(make_trainer):
    trainer = make_trainer(epochs=20, steps_per_epoch=3)
    trainer.initialize()
    trainer.network.head.seg_layers.weight.register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(SystemExit, match="its gradient was NaN"):
        trainer.run_training()


def test_an_epoch_with_no_tumour_in_sight_keeps_the_score(make_trainer):
    trainer = make_trainer(epochs=3)
    script_validation_dice(trainer, [0.5, 0.5, 0.9])
    scripted, nothing = trainer.validation_step, dict.fromkeys(["tp_hard", "fp_hard", "fn_hard"], np.zeros(3))
    trainer.validation_step = lambda batch: scripted(batch) | (nothing if trainer.current_epoch == 1 else {})
    trainer.run_training()
    assert checkpoint(trainer)["logging"]["ema_fg_dice"] == pytest.approx([0.5, 0.5, 0.54])


def test_a_compiled_network_saves_and_loads_plain_names(make_trainer, monkeypatch):
    monkeypatch.setattr(nnUNetTrainer, "_do_i_compile", lambda _: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch._dynamo.config, "suppress_errors", False)  # training sets it
    with torch.compiler.set_stance("force_eager"):
        # Only a network without fast layers is compiled.
        configure(LABELS, "flat", base="2d", batch_size=2, settings=TINY)
        compiled = make_trainer(FAST, configuration="flat")
        compiled.run_training()
        resumed = make_trainer(FAST, configuration="flat", resume=True)
    assert resumed.network is not resumed.bare_network
    for network in (compiled.bare_network, resumed.bare_network):
        assert same_weights(checkpoint(compiled)["network_weights"], network.state_dict())


@pytest.mark.parametrize("wanted", [True, False])
def test_a_failing_compiler_costs_one_message_if_it_is_wanted(make_trainer, monkeypatch, capsys, wanted):
    def broken(*_, **__):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(nnUNetTrainer, "_do_i_compile", lambda _: wanted)
    monkeypatch.setattr(torch, "compile", broken)
    trainer = make_trainer()
    trainer.run_training()
    assert checkpoint(trainer)["current_epoch"] > 1
    assert capsys.readouterr().out.count("no C compiler") == wanted
