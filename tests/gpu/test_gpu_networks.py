"""The networks at full width, whose channel counts select other kernel configurations than small ones do."""

import copy

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from gpu_helpers import DEVICE, ON_GPU
from torch import nn

from nnunet_ext.inference.tiling import repeatably
from nnunet_ext.networks.fast import accelerate, reduced_dtype
from nnunet_ext.networks.fast.swapping import has_fast_layers
from nnunet_ext.networks.mednext import MedNeXt
from nnunet_ext.networks.multi_encoder import MultiEncoderSE
from nnunet_ext.networks.segformer3d import SegFormer3D
from nnunet_ext.networks.swin_unetr import SwinUNETR

pytestmark = pytest.mark.gpu

BLOCK_OPTIONS = {"conv_bias": True, "norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
NETWORKS = {
    "U-Net": lambda: PlainConvUNet(
        4,
        5,
        (32, 64, 128, 256, 320),
        nn.Conv3d,
        3,
        (1, 2, 2, 2, 2),
        2,
        4,
        2,
        nonlin=nn.LeakyReLU,
        **BLOCK_OPTIONS,
    ),
    "multi-encoder": lambda: MultiEncoderSE([[0], [2], [1, 3]], 4),
    "MedNeXt": lambda: MedNeXt(4, 4, size="B", checkpointing=True),
    "SwinUNETR": lambda: SwinUNETR(4, 4, checkpointing=True),
    "SegFormer3D": lambda: SegFormer3D(4, 4),
}
PATCH = (32, 64, 64) if ON_GPU else (32, 32, 32)


def compute_step(network, image, dtype):
    """Return the logits, and all the gradients as one vector."""
    torch.manual_seed(1)
    network.zero_grad()
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        logits = network(image).float()
    (logits * image).sum().div(100).backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
    return logits.detach(), torch.cat(gradients)


def compute_error(actual, expected):
    return float(torch.dist(actual.float(), expected) / expected.norm())


@pytest.mark.parametrize(
    ("name", "capability"), [*((name, None) for name in NETWORKS), ("MedNeXt", (7, 5)), ("SwinUNETR", (7, 5))]
)
def test_fast_network_is_as_accurate_as_autocast(name, capability, monkeypatch, caplog):
    if capability:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    torch.manual_seed(0)
    dtype = reduced_dtype(DEVICE) if ON_GPU else torch.float32
    plain, image = NETWORKS[name]().to(DEVICE), torch.randn(2, 4, *PATCH, device=DEVICE)
    trained, predicting = copy.deepcopy(plain), copy.deepcopy(plain).to(dtype).eval()
    for network in (trained, predicting):
        accelerate(network, 4, PATCH)
        assert has_fast_layers(network), caplog.text

    with repeatably():
        with torch.inference_mode():
            assert compute_error(predicting(image.to(dtype)), plain.eval()(image)) < 0.01
        expected = compute_step(plain.train(), image, torch.float32)
        results = compute_step(trained, image, dtype), compute_step(plain, image, dtype)
    for actual, autocast, exact in zip(*results, expected, strict=True):
        assert compute_error(actual, exact) < 2 * compute_error(autocast, exact) + (1e-3 if ON_GPU else 0.02)
