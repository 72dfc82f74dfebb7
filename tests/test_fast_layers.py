"""The fast forms against torch's own layers.

Triton reads TRITON_INTERPRET when it is imported. So the tests of single kernels run here on the CPU's paths
(or on a GPU, if there is one), and once more in a process of their own through Triton's interpreter.
"""

import copy
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from monai.networks.blocks.mednext_block import MedNeXtBlock, MedNeXtDownBlock, MedNeXtUpBlock
from monai.networks.nets.swin_unetr import (
    SwinTransformer,
    SwinTransformerBlock,
    compute_mask,
    get_window_size,
)
from torch import nn

from nnunet_ext.inference.tiling import repeatably
from nnunet_ext.networks.fast import (
    accelerate,
    compiled_if_worthwhile,
    convolution,
    memory,
    norm,
    probe,
    reduced_dtype,
    swapping,
    unet_blocks,
)
from nnunet_ext.networks.fast.attention import attend
from nnunet_ext.networks.fast.form import Form
from nnunet_ext.networks.mednext import MedNeXt
from nnunet_ext.networks.multi_encoder import MultiEncoderSE
from nnunet_ext.networks.segformer3d import SegFormer3D
from nnunet_ext.networks.swin_unetr import SwinUNETR

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
USES_TRITON = INTERPRETED or DEVICE.type == "cuda"
REDUCED = torch.float16 if INTERPRETED else reduced_dtype(DEVICE)
HAS_CUDA_BFLOAT16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
HALF_DTYPES = [REDUCED, torch.bfloat16] if HAS_CUDA_BFLOAT16 else [REDUCED]
EXACT = 1e-4


def unet(kind=PlainConvUNet, norm=nn.InstanceNorm3d, conv=nn.Conv3d, strides=(1, (1, 2, 2), 2)):
    layers = {"norm_op": norm, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    activation = {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
    return kind(4, 3, (6, 8, 12), conv, 3, strides, 2, 3, 1, deep_supervision=True, **layers, **activation)


NETWORKS = {
    "U-Net": (unet, (6, 12, 20)),
    "batch-norm U-Net": (lambda: unet(norm=nn.BatchNorm3d), (6, 12, 8)),
    "residual U-Net": (lambda: unet(ResidualEncoderUNet), (6, 12, 8)),
    "multi-encoder": (lambda: MultiEncoderSE([[0], [1, 2, 3]], 3, width=0.06), (15, 16, 24)),
    "MedNeXt": (lambda: MedNeXt(4, 3, size="S", width=0.125, checkpointing=True), (30, 32, 32)),
    "SwinUNETR": (lambda: SwinUNETR(4, 3, width=0.25, checkpointing=True), (32, 32, 64)),
    "SegFormer3D": (lambda: SegFormer3D(4, 3, width=0.25), (20, 32, 40)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with repeatably():
        yield


@pytest.fixture
def unprobed(monkeypatch):
    """For tests that make the same comparison themselves, and more strictly."""
    monkeypatch.setattr(probe, "compare", lambda *arguments, **options: None)


def jittered(layer):
    """No norm is left at its neutral start."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim < 3)
    return layer.to(DEVICE)


def fast_copy(plain, shape, dtype=torch.float32):
    fast = copy.deepcopy(plain).to(dtype)
    accelerate(fast, shape[1], shape[2:])
    assert any(isinstance(layer, Form) for layer in fast.modules())
    return fast


def flat(tensors):
    return torch.cat([t.flatten().float() for t in ([tensors] if torch.is_tensor(tensors) else tensors)])


def error(actual, expected):
    return (torch.dist(flat(actual), flat(expected)) / flat(expected).norm()).item()


def with_gradients(layer, image, dtype=None):
    """The outputs, the input's gradient, and the gradients of the parameters by name."""
    torch.manual_seed(1)
    image = image.clone().requires_grad_()
    layer.zero_grad()
    with torch.autocast(DEVICE.type, dtype, enabled=dtype not in (None, torch.float32)):
        outputs = flat(layer(image))
    outputs.backward(torch.arange(len(outputs), device=DEVICE).sin())
    return outputs, image.grad, {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}


def assert_trains_alike(fast, plain, image, tolerance=EXACT):
    (*ours, our_parameters), (*theirs, their_parameters) = (with_gradients(n, image) for n in (fast, plain))
    assert our_parameters.keys() == their_parameters.keys()
    assert error(ours[0], theirs[0]) < EXACT
    assert error(ours[1], theirs[1]) < tolerance
    if their_parameters:
        assert error(our_parameters.values(), their_parameters.values()) < tolerance


def assert_trains_alike_in_half_precision(plain, image):
    """Compare each gradient separately, so that a small one cannot hide behind the others."""
    *expected, expected_parameters = with_gradients(plain, image)
    fast = copy.deepcopy(plain)
    swapping._swap(fast, swapping._forms_for(fast))
    for dtype in HALF_DTYPES:
        *actual, parameters = with_gradients(fast, image, dtype)
        assert parameters.keys() == expected_parameters.keys()
        pairs = zip([*actual, *parameters.values()], [*expected, *expected_parameters.values()], strict=True)
        for ours, theirs in pairs:
            # A bias that a norm cancels has a gradient of zero.
            assert torch.dist(ours, theirs) < max(EXACT, 8 * torch.finfo(dtype).eps) * theirs.norm() + 1e-3


class WithShiftMask(nn.Module):
    """Calls a Swin block with the mask that MONAI's own layer would pass it."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, tokens):
        window, shift = get_window_size(tokens.shape[1:4], self.block.window_size, self.block.shift_size)
        padded = [side + -side % size for side, size in zip(tokens.shape[1:4], window, strict=True)]
        return self.block(tokens, compute_mask(padded, window, shift, tokens.device))


def assert_predicts_alike(plain, image, dtypes=(torch.float32, REDUCED)):
    with torch.inference_mode():
        expected = plain.eval()(image)
    for dtype in dtypes:
        fast, given = fast_copy(plain, image.shape, dtype), image.to(dtype, copy=True)
        with torch.inference_mode():
            assert error(fast(given), expected) < max(EXACT, 6 * torch.finfo(dtype).eps)
        assert torch.equal(given, image.to(dtype))


def features(*shape):
    return torch.randn(shape, device=DEVICE).contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.usefixtures("unprobed")
class TestKernels:
    @pytest.mark.parametrize(
        ("kind", "kernel", "stride", "shape"),
        [
            (nn.Conv3d, 3, 1, (2, 3, 3, 4, 5)),
            (nn.Conv3d, 3, 1, (1, 70, 1, 5, 9)),
            (nn.Conv3d, 5, 1, (1, 4, 3, 2, 6)),
            (nn.Conv3d, 3, 2, (2, 3, 2, 5, 4)),
            (nn.Conv3d, 5, 2, (1, 2, 3, 4, 7)),
            (nn.ConvTranspose3d, 3, 2, (1, 66, 1, 2, 3)),
            (nn.ConvTranspose3d, 5, 2, (1, 3, 2, 3, 2)),
        ],
    )
    def test_depthwise_convolution(self, kind, kernel, stride, shape):
        plain = jittered(kind(shape[1], shape[1], kernel, stride, kernel // 2, groups=shape[1]))
        assert_trains_alike(fast_copy(plain, shape), plain, features(*shape))

    def test_depthwise_convolution_through_several_planes_at_once(self, monkeypatch):
        if USES_TRITON:
            monkeypatch.setattr("nnunet_ext.kernels.depthwise.MIN_PROGRAM_COUNT", 2)
        assert_predicts_alike(
            jittered(nn.Conv3d(2, 2, 5, 1, 2, groups=2)), features(1, 2, 5, 3, 3), [REDUCED]
        )

    @pytest.mark.parametrize(("shape", "affine"), [((2, 5, 7, 9, 11), True), ((1, 70, 2, 5, 7), False)])
    def test_instance_norm(self, shape, affine):
        plain = jittered(nn.Sequential(nn.InstanceNorm3d(shape[1], affine=affine), nn.PReLU()))
        image = features(*shape) + torch.arange(shape[-3], device=DEVICE)[:, None, None]
        assert_trains_alike(fast_copy(plain, shape), plain, image)
        assert_predicts_alike(plain, image)

    def test_instance_norm_of_values_far_from_zero(self, monkeypatch):
        if USES_TRITON:
            monkeypatch.setattr("nnunet_ext.kernels.instance_norm.MAX_PART_COUNT", 4)
        plain, image = jittered(nn.InstanceNorm3d(3, affine=True)), features(1, 3, 21, 23, 25) + 3000
        ours = with_gradients(fast_copy(plain, image.shape), image)
        theirs = with_gradients(plain.double(), image.double())
        assert max(error(ours[0], theirs[0]), error(ours[1], theirs[1])) < 1e-3

    def test_instance_norm_of_float16_whose_squares_are_beyond_its_range(self):
        plain, image = jittered(nn.InstanceNorm3d(3, affine=True)), 1e4 * features(1, 3, 5, 7, 9)
        assert_predicts_alike(plain, image, [torch.float16])

    def test_a_residual_block(self):
        plain = jittered(unet(ResidualEncoderUNet).encoder.stages[1].blocks[0])
        image = features(2, 6, 3, 4, 6)
        assert_trains_alike(fast_copy(plain, image.shape), plain, image)
        assert_predicts_alike(plain, image, [REDUCED])

    def test_layer_norm(self, monkeypatch):
        if USES_TRITON:
            monkeypatch.setattr("nnunet_ext.kernels.layer_norm.MAX_PART_COUNT", 2)
        plain, tokens = jittered(nn.LayerNorm(48)), torch.randn(5, 19, 48, device=DEVICE) + 2
        assert_trains_alike(fast_copy(plain, tokens.shape), plain, tokens)
        assert_predicts_alike(plain, tokens)

    @pytest.mark.parametrize(
        ("inputs", "outputs", "kernel"),
        [(1, 2, 3), (4, 9, (1, 3, 3)), (2, 4, 1), (16, 3, 1), (4, 4, (3, 1, 5))],
    )
    def test_convolution_of_few_channels(self, inputs, outputs, kernel):
        padding = torch.tensor(kernel).expand(3) // 2
        plain = jittered(nn.Conv3d(inputs, outputs, kernel, padding=padding.tolist()))
        image = features(2, inputs, 3, 4, 16)
        assert_trains_alike(fast_copy(plain, image.shape), plain, image)

    def test_upsampling_beside_skip_connections(self):
        plain, image = jittered(unet()), features(2, 4, 4, 8, 8)
        assert_trains_alike(fast_copy(plain, image.shape), plain, image, tolerance=200 * EXACT)

    @pytest.mark.parametrize(
        ("channels", "heads", "window", "shift", "grid"),
        [(8, 2, (3, 5, 5), (1, 2, 2), (4, 5, 6)), (16, 1, (2, 2, 3), (0, 0, 0), (2, 3, 3))],
    )
    def test_window_attention(self, channels, heads, window, shift, grid):
        block = SwinTransformerBlock(channels, heads, window, shift)
        plain = jittered(WithShiftMask(block))
        nn.init.normal_(block.attn.relative_position_bias_table)
        assert_trains_alike_in_half_precision(plain, torch.randn(2, *grid, channels, device=DEVICE))

    @pytest.mark.parametrize(
        ("kind", "outputs", "shape"),
        [
            (MedNeXtBlock, 20, (2, 20, 1, 11, 13)),
            (MedNeXtDownBlock, 8, (1, 4, 3, 4, 6)),
            (MedNeXtUpBlock, 3, (1, 6, 2, 3, 2)),
        ],
    )
    def test_mednext_block(self, kind, outputs, shape):
        plain = jittered(kind(shape[1], outputs, 3, 3, use_residual_connection=True))
        assert_predicts_alike(plain, features(*shape), [REDUCED])
        assert_trains_alike_in_half_precision(plain, features(*shape))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the kernels run on the GPU")
def test_the_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestKernels"]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_triton_gets_a_cache_when_there_is_no_home(tmp_path):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    program = (
        "import nnunet_ext.kernels.launch as launch, triton.runtime.cache as cache;"
        "launch.ensure_writable_cache();"
        "cache.get_cache_manager('00').put('compiled', 'kernel')"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=environment | {"HOME": str(tmp_path / "no")}, check=True
    )
    assert not (tmp_path / "no").exists()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("capability", [86, 90])
def test_the_triton_kernels_compile(monkeypatch, tmp_path, unprobed, dtype, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from nnunet_ext.kernels import bottleneck, depthwise, instance_norm, layer_norm, window_attention
    from nnunet_ext.networks.fast import devices

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(devices, "_INTERPRETED", True)
    shared_bytes = {}

    def only_compile(kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
        shared_bytes[kernel.fn] = max(compiled.metadata.shared, shared_bytes.get(kernel.fn, 0))

    for module in (bottleneck, depthwise, instance_norm, layer_norm, window_attention):
        monkeypatch.setattr(module, "launch_kernel", only_compile)
    attention = WithShiftMask(SwinTransformerBlock(32, 2, (2, 2, 2), (1, 1, 1)))
    network = nn.Sequential(MedNeXtUpBlock(256, 128, 4, 5, True), MedNeXtBlock(128, 128, 4, 3), attention)
    accelerate(network.to(dtype).eval(), 256, (2, 2, 16))
    network(torch.zeros(1, 256, 2, 2, 16, dtype=dtype)).sum().backward()
    assert len(shared_bytes) == 17
    assert max(shared_bytes.values()) <= 99 * 1024, "the limit of sm_86"


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_predicts_and_trains_as_the_plain_one(name, monkeypatch, caplog):
    monkeypatch.setattr(memory, "LARGE", 2**14)
    for module in ("norm", "joining", "mednext_blocks"):
        monkeypatch.setattr(f"nnunet_ext.networks.fast.{module}.CHUNK", 2**13)
    build, patch = NETWORKS[name]
    plain, image = jittered(build()), torch.randn(1 if name == "SwinUNETR" else 2, 4, *patch, device=DEVICE)
    fast = fast_copy(plain, image.shape)
    # A few values lie within rounding of a ReLU's kink.
    assert_trains_alike(
        fast.train("batch" in name), plain.train("batch" in name), image, tolerance=200 * EXACT
    )
    assert_predicts_alike(plain, image)
    assert not caplog.records


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("grid", [(8, 9, 15), (3, 14, 7)])
def test_attention_over_padded_and_shifted_windows(grid):
    plain = jittered(SwinTransformer(1, 4, (7, 7, 7), (1, 1, 1), (2, 0, 0, 0), (2, 2, 2, 2)))
    nn.init.normal_(plain.layers1[0].blocks[1].attn.relative_position_bias_table)
    image = torch.randn(2, 1, *grid, device=DEVICE)
    assert_predicts_alike(plain, image, [torch.float32])
    # The windows that inference mode cached must serve training too.
    fast = fast_copy(plain, image.shape)
    assert_trains_alike(fast, plain, image, tolerance=10 * EXACT)
    tables = (each.layers1[0].blocks[1].attn.relative_position_bias_table.grad for each in (fast, plain))
    assert error(*tables) < 10 * EXACT


def test_training_keeps_no_attention_scores_on_a_cpu():
    query, bias, kept = torch.randn(9, 2, 20, 4), torch.randn(1, 2, 20, 20, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        attend(query, query, query, bias, 0.5)
    assert max(kept) == query.numel()


def test_autocast_gradients_are_as_close_as_the_plain_networks():
    plain, image = jittered(unet()), torch.randn(2, 4, 8, 16, 16, device=DEVICE)
    exact = with_gradients(plain, image)[2]
    ours, theirs = (with_gradients(n, image, REDUCED)[2] for n in (fast_copy(plain, image.shape), plain))
    assert ours.keys() == exact.keys()
    assert error(ours.values(), exact.values()) < 2 * error(theirs.values(), exact.values()) + EXACT


@pytest.mark.parametrize(("stride", "grid"), [(1, (2, 6, 8)), (2, (8, 1, 8)), (2, (8, 8, 1))])
def test_autocast_gradients_on_a_grid_thinner_than_the_kernel(stride, grid):
    plain, image = jittered(nn.Conv3d(16, 16, 3, stride, 1)), features(2, 16, *grid)
    ours = with_gradients(fast_copy(plain, image.shape), image, REDUCED)[2]
    assert error(ours["weight"], with_gradients(plain, image)[2]["weight"]) < 0.02


def test_parameters_statistics_and_random_numbers_are_left_alone():
    network = jittered(unet(norm=nn.BatchNorm3d))
    parameters, before = list(network.parameters()), copy.deepcopy(network.state_dict())
    random_state = torch.get_rng_state()
    for _ in range(2):
        accelerate(network, 4, (8, 8, 8))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(a is b and a.grad is None for a, b in zip(network.parameters(), parameters, strict=True))
    assert all(parameter.is_contiguous() for parameter in parameters)
    assert all(layer.training for layer in network.modules())
    assert list(network.state_dict()) == list(before)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_weights_loaded_later_count_and_results_repeat():
    image, other = torch.randn(1, 4, 4, 8, 8, device=DEVICE), jittered(unet()).eval()
    fast = fast_copy(jittered(unet()).eval(), image.shape)
    fast.decoder.deep_supervision = other.decoder.deep_supervision = False
    with torch.inference_mode():
        fast(image)
        fast.load_state_dict(other.state_dict())
        assert error(fast(image), other(image)) < EXACT
        assert torch.equal(fast(image), fast(image))


def assert_stays_plain(network, caplog, reason):
    with caplog.at_level(logging.WARNING, "nnunet_ext"):
        accelerate(network, 4, (8, 8, 8))
    assert not any(isinstance(layer, Form) for layer in network.modules())
    (message,) = caplog.messages
    assert reason in message


def test_a_fast_form_that_disagrees_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(unet_blocks, "convolved", lambda *given: convolution.convolved(*given).flip(2))
    assert_stays_plain(unet(), caplog, "ConvDropoutNormReLU disagrees")


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.001), (torch.float16, 1.01), (torch.bfloat16, 1.06)]
)
def test_probe_rejects_a_small_output_error(monkeypatch, caplog, dtype, factor):
    monkeypatch.setattr(
        unet_blocks, "normalised", lambda *given, **named: norm.normalised(*given, **named) * factor
    )
    assert_stays_plain(unet().to(DEVICE, dtype).eval(), caplog, "its outputs have a relative error")


def test_probe_rejects_one_wrong_parameter_gradient(monkeypatch, caplog):
    backward = norm._WithGradients.backward

    def scale_weight_gradient(context, gradient):
        features_gradient, weight_gradient, *others = backward(context, gradient)
        return features_gradient, 1.25 * weight_gradient, *others

    monkeypatch.setattr(norm._WithGradients, "backward", scale_weight_gradient)
    assert_stays_plain(unet().to(DEVICE), caplog, "its gradients have a relative error")


def test_an_unknown_network_that_needs_the_usual_layout_stays_plain(caplog):
    class Flattening(nn.Sequential):
        def forward(self, image):
            return super().forward(image).view(len(image), -1)

    assert_stays_plain(Flattening(nn.Conv3d(4, 3, 3)), caplog, "view size")


def test_a_2d_network_is_left_as_it_is(caplog):
    network = unet(norm=nn.InstanceNorm2d, conv=nn.Conv2d, strides=(1, 2, 2))
    accelerate(network, 4, (8, 8))
    assert not any(isinstance(layer, Form) for layer in network.modules())
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("name", ["residual U-Net", "multi-encoder", "MedNeXt", "SwinUNETR", "SegFormer3D"])
def test_training_compiles_into_one_graph(name):
    build, patch = NETWORKS[name]
    plain, image = jittered(build()).eval(), torch.randn(1, 4, *patch, device=DEVICE)
    fast = fast_copy(plain, image.shape)
    fast.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(fast, plain, image, tolerance=200 * EXACT)


def test_only_long_jobs_compile_and_a_failure_costs_one_message(monkeypatch, caplog):
    def broken(image):
        raise RuntimeError("no compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: broken)
    network, gpu = NETWORKS["multi-encoder"][0]().eval(), torch.device("cuda")
    assert compiled_if_worthwhile(network, gpu, 100 * 128**3) is network
    forward, image = compiled_if_worthwhile(network, gpu, 10**6 * 128**3), torch.randn(1, 4, 8, 8, 16)
    for _ in range(2):
        assert torch.equal(forward(image), network(image))
    assert caplog.messages == ["Compiling failed, so the network runs uncompiled: no compiler"]


@pytest.mark.skipif(not memory.gets_huge_pages(torch.empty(1), [2**22]), reason="needs Linux")
def test_memory_is_used_again_only_once_its_last_view_is_gone():
    like, shape = torch.empty(0), (3, 2**20 + 7)
    view = memory.new_empty(like, shape).fill_(1)[1:].detach()
    address = view.untyped_storage().data_ptr()
    other = memory.new_zeros(like, shape)
    assert (other.data_ptr() != address, view.all()) == (True, True)
    del view
    again = memory.new_zeros(like, shape)
    assert (again.data_ptr(), again.any()) == (address, False)
