import re

import pytest
import torch
from monai.networks.nets.mednext import create_mednext

from nnunet_ext.networks.mednext import MedNeXt, from_original_names
from nnunet_ext.networks.multi_encoder import MultiEncoderSE
from nnunet_ext.networks.segformer3d import SegFormer3D
from nnunet_ext.networks.swin_unetr import SwinUNETR

NARROW = {
    "multi-encoder": lambda: MultiEncoderSE([[0], [2], [1, 3]], 3, width=0.125),
    "MedNeXt": lambda: MedNeXt(4, 3, size="S", kernel=5, width=0.125, checkpointing=True),
    "SwinUNETR": lambda: SwinUNETR(4, 3, width=0.25, checkpointing=True),
    "SegFormer3D": lambda: SegFormer3D(4, 3, width=0.25),
}


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("size", "kernel", "count"),
    [
        ("S", 3, 5_551_076),
        ("S", 5, 5_980_708),
        ("B", 3, 10_526_468),
        ("B", 5, 10_956_100),
        ("M", 3, 17_549_124),
        ("M", 5, 18_260_996),
        ("L", 3, 61_779_428),
        ("L", 5, 62_993_060),
    ],
)
def test_mednext_has_the_originals_parameter_counts(size, kernel, count):
    deep_supervision_heads = 3_856
    with torch.device("meta"):
        assert parameters(MedNeXt(4, 4, size=size, kernel=kernel)) == count + deep_supervision_heads


def test_the_transformers_have_their_published_parameter_counts():
    assert parameters(SwinUNETR(4, 4)) == 62_191_990
    segformer = SegFormer3D(4, 3)
    assert (parameters(segformer), parameters(segformer.stages)) == (4_525_251, 4_127_680)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("size", [(1, 1, 1), (32, 32, 32), (5, 33, 18), (16, 32, 64)])
def test_any_size_comes_back_and_every_parameter_gets_a_gradient(name, size):
    network = NARROW[name]()
    logits = network(torch.randn(1, 4, *size))
    assert logits.shape == (1, 3, *size)
    logits.sum().backward()
    unused = [key for key, parameter in network.named_parameters() if parameter.grad is None]
    assert all(re.match(r"head\.seg_layers\.[1-4]", key) for key in unused)


def test_mednext_s_computes_what_monais_does_from_weights_under_the_original_names():
    theirs = create_mednext("S", in_channels=4, out_channels=3, deep_supervision=True)
    renaming = {
        "enc_stages": lambda n: f"enc_block_{n}",
        "down_blocks": lambda n: f"down_{n}",
        "up_blocks": lambda n: f"up_{3 - n}",
        "dec_stages": lambda n: f"dec_block_{3 - n}",
        "out_blocks": lambda n: f"out_{4 - n}",
    }
    original = {
        re.sub(rf"^({'|'.join(renaming)})\.(\d)", lambda m: renaming[m[1]](int(m[2])), key): value
        for key, value in theirs.state_dict().items()
    }
    ours = MedNeXt(4, 3, size="S", deep_supervision=True).eval()
    ours.load_state_dict(from_original_names(original))
    image = torch.randn(1, 4, 16, 32, 48)
    with torch.no_grad():
        for actual, expected in zip(ours(image), theirs(image), strict=True):
            assert torch.equal(actual, expected)


def test_checkpointing_changes_no_gradient():
    network, image, gradients = NARROW["MedNeXt"](), torch.randn(1, 4, 16, 16, 32), []
    for network.checkpointing in (False, True):
        gradients.append(torch.autograd.grad(network(image).square().mean(), network.stem.weight)[0])
    assert torch.allclose(*gradients)
