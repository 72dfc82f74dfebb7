"""The CUDA branches, on tensors that have a device, a type and a layout but no values.

Torch refuses to mix such tensors of two devices, as it would real ones. It has no backward pass for them.
"""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from training_helpers import FAST, LABELS, REORDERED_REGIONS, TRAINERS

pytest.importorskip("triton")

from nnunet_ext.kernels import bottleneck, depthwise, instance_norm, layer_norm, window_attention

GPU = torch.device("cuda", 0)


@pytest.fixture
def launched(monkeypatch):
    """The names of the Triton kernels that would have run."""
    names = set()

    def launch(kernel, grid, *arguments, **_):
        assert all(each.is_cuda and each.is_contiguous() for each in filter(torch.is_tensor, arguments))
        assert min(grid) > 0
        names.add(kernel.__name__)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for module in (bottleneck, depthwise, instance_norm, layer_norm, window_attention):
        monkeypatch.setattr(module, "launch_kernel", launch)
    return names


def on_gpu(network, image):
    """`torch.autocast` would switch itself off for want of a GPU."""
    state = dict(network.named_parameters()) | dict(network.named_buffers())
    moved = {name: tensor.to(GPU) for name, tensor in state.items()}
    torch.set_autocast_enabled("cuda", True)
    try:
        return torch.func.functional_call(network, moved, image)
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_step_and_a_validation_step_stay_on_the_gpu(make_trainer, launched, name):
    trainer = make_trainer(name, REORDERED_REGIONS if name == FAST else LABELS)
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    trainer.device, trainer.dtype = GPU, torch.float32  # `on_gpu` casts
    trainer.network = partial(on_gpu, trainer.network)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = trainer._forward(batch)[0]
        with torch.no_grad():
            counts = trainer.validation_step(batch)
    assert (loss.device, loss.dtype, loss.requires_grad) == (GPU, torch.float32, True)
    assert {each.device for each in counts.values()} == {GPU}
    assert launched


@pytest.mark.parametrize(("free_gib", "kept"), [(1, 0), (3, 5)])
def test_batches_are_made_on_the_gpu(make_trainer, monkeypatch, free_gib, kept):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 8 * 2**30))
    trainer = make_trainer(FAST, REORDERED_REGIONS, batch_size=20)
    trainer.initialize()
    trainer.device, trainer.dtype = GPU, torch.float16
    loader = trainer.get_dataloaders()[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert loader.store.make_room(4, None) == kept
        batch = next(loader)
    assert {each.device for each in (batch["data"], *batch["target"])} == {GPU}
    assert batch["data"].dtype == torch.float32


@pytest.mark.parametrize(
    ("precision", "has_bfloat16", "dtype"),
    [
        ("auto", True, torch.float16),
        ("bfloat16", True, torch.bfloat16),
        ("bfloat16", False, torch.float32),
        ("float32", True, torch.float32),
    ],
)
def test_the_precision_on_a_gpu(make_trainer, monkeypatch, precision, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    trainer = make_trainer(FAST, precision=precision)
    trainer.device = GPU
    assert trainer._working_dtype() == dtype
