"""Two ranks on the CPU. They meet through a file, and talk over the loopback interface."""

import os
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from training_helpers import CPU, FAST, LABELS, MEDNEXT, MULTI_ENCODER, SWIN, TINY

from nnunet_ext.trainers import configure

pytestmark = pytest.mark.usefixtures("variables")


def on_two_ranks(work, folder):
    """What `work(rank)` returns on each."""
    torch.multiprocessing.spawn(_as_rank, (work, folder), nprocs=2)
    return [torch.load(folder / rank) for rank in "01"]


def _as_rank(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    # nnU-Net ties DDP to CUDA, so this process unties it.
    sys.modules[nnUNetTrainer.__module__].DDP = lambda network, **_: DistributedDataParallel(network)
    torch.save(work(rank), folder / str(rank))


def _trainer(name, configuration):
    trainer = get_trainer_from_args(str(LABELS), configuration, 0, name, device=CPU)
    trainer.device, trainer.grad_scaler = CPU, torch.GradScaler("cpu")
    return trainer


def _gradients_of_the_second_step(kinds, rank):
    gradients = {}
    for kind in kinds:
        trainer = _trainer(*kind)
        trainer.on_train_start()
        for _ in range(2):  # DDP tells of a parameter without a gradient only in the next step
            trainer.train_step(next(trainer.dataloader_train))
        gradients[kind] = {name: parameter.grad for name, parameter in trainer.network.named_parameters()}
    return gradients


@pytest.mark.parametrize(
    "names", [[MEDNEXT], pytest.param([SWIN, MULTI_ENCODER, FAST], marks=pytest.mark.slow)], ids="+".join
)
def test_every_parameter_gets_the_same_gradient_on_both_ranks(tmp_path, names):
    """MedNeXt and the U-Net are deeply supervised, and the others are not."""
    checkpointing = {"recomputing": True, "keeping": False}
    for called, on in checkpointing.items():
        configure(
            LABELS, called, patch_size=(16, 16, 32), batch_size=2, settings=TINY | {"checkpointing": on}
        )
    kinds = [(name, called) for name in names for called in checkpointing]
    first, second = on_two_ranks(partial(_gradients_of_the_second_step, kinds), tmp_path)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for gradients in first.values():
        assert all(gradient is not None for gradient in gradients.values())
        assert all(gradient.any() for name, gradient in gradients.items() if ".seg_layers." in name)


def _train_through_trouble(name, rank):
    def troubled(step, batch):
        if (rank, trainer.steps_into_epoch) == (1, 1):
            batch["data"].fill_(np.nan)
        if (rank, trainer.current_epoch, trainer.steps_into_epoch) == (1, 1, 2):
            signal.raise_signal(signal.SIGTERM)
        return step(batch)

    trainer = _trainer(name, "two")
    trainer.train_step = partial(troubled, trainer.train_step)
    with pytest.raises(SystemExit) as ending:
        trainer.run_training()
    outcome = [ending.value.code, trainer.steps_into_epoch, trainer.grad_scaler.get_scale()]
    return outcome, trainer.bare_network.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("name", [FAST, MEDNEXT])
def test_two_ranks_stay_alike_through_one_ranks_nan_and_signal(tmp_path, name):
    configure(LABELS, "two", patch_size=(16, 16, 32), batch_size=3, settings=TINY | {"steps_per_epoch": 6})
    (first, weights), (second, others) = on_two_ranks(partial(_train_through_trouble, name), tmp_path)
    assert first == second == [128 + signal.SIGTERM, 5, 2**16]
    torch.testing.assert_close(weights, others, atol=0, rtol=0)
