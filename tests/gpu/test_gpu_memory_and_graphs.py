"""CUDA graphs against eager steps, and recovery from the allocator's own out-of-memory error."""

import copy
import gc
from contextlib import contextmanager

import pytest
import torch
from gpu_helpers import DEVICE, ON_GPU, REGIONS, SETTINGS, compute_dice
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ext.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.trainers import configure

pytestmark = pytest.mark.gpu
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="only a GPU's memory can be limited")


def create_trainer(name="nnUNetTrainerFast", patch_side=32, **settings):
    configure(1, "small", patch_size=[patch_side] * 3, batch_size=2, settings=SETTINGS | settings)
    torch.manual_seed(0)
    return get_trainer_from_args("1", "small", 0, name, device=DEVICE)


@contextmanager
def limit_memory(extra_bytes):
    """Limit only this process, since the other tests share the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + extra_bytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("name", ["nnUNetTrainerFast", "nnUNetTrainerSegFormer3D"])
def test_captured_steps_equal_eager_steps(workdir, name):
    batches, runs = [], []
    for uses_cuda_graphs in (False, ON_GPU):
        trainer = create_trainer(name, learning_rate=1e-3)
        trainer.on_train_start()
        trainer.uses_cuda_graphs = uses_cuda_graphs
        trainer.grad_scaler = torch.GradScaler(DEVICE.type, 256)  # so that no step overflows
        batches = batches or [next(trainer.dataloader_train) for _ in range(8)]
        initial = copy.deepcopy(trainer.network.state_dict())
        losses = [trainer.train_step(batch)["loss"] for batch in batches]
        with torch.no_grad():
            trainer.on_validation_epoch_start()
            losses += [trainer.validation_step(batch)["loss"] for batch in batches]
        assert bool(trainer._captured_steps) == uses_cuda_graphs
        updates = [
            (tensor - initial[key]).flatten().float() for key, tensor in trainer.network.state_dict().items()
        ]
        runs.append((torch.stack(losses), torch.cat(updates)))
        trainer.on_train_end()
    (expected_losses, expected_updates), (losses, updates) = runs
    torch.testing.assert_close(losses, expected_losses, rtol=0, atol=0.01)
    assert torch.dist(updates, expected_updates) < 0.1 * expected_updates.norm()


@needs_gpu
def test_prediction_recovers_from_out_of_memory(workdir, caplog):
    trainer = create_trainer(epochs=1)
    trainer.run_training()
    model, case = trainer.output_folder_base, min((workdir / "test").iterdir())
    del trainer
    predictor = Predictor(model, mirrors=8)
    predictor.load()
    torch.cuda.reset_peak_memory_stats()
    expected = predictor.predict_files(case).mask.data
    needed_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert expected.any()

    with limit_memory(needed_bytes // 3):
        actual = predictor.predict_files(case).mask.data
    assert "Out of memory on cuda, so the batch is lowered" in caplog.text
    assert compute_dice(actual, expected, REGIONS["WT"]) >= 0.99

    with limit_memory(0):
        ballast = allocate_cached_blocks()
        with pytest.raises(InputError, match="too little memory"):
            predictor.predict_files(case)
    del ballast


def allocate_cached_blocks():
    """Fill the gaps in the allocator's segments, which the limit does not cover."""
    blocks = []
    for size in (2**21, 2**17):
        try:
            while True:
                blocks.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        except torch.OutOfMemoryError:
            pass
    return blocks


@needs_gpu
def test_training_out_of_memory_names_the_remedy(workdir):
    trainer = create_trainer(patch_side=128)
    trainer.initialize()
    with limit_memory(2**28), pytest.raises(SystemExit, match=r"out of memory with 2 patches .*--batch-size"):
        trainer.run_training()
