"""One forward pass of each network, in its fast form beside the stock one.

On a GPU, each runs as its own predictor does: stock eagerly under autocast on one patch at a time, and ours
in batches. On a CPU, stock runs in float32.

    python benchmarks/passes.py [SIDE]

The targets are for the default side, 128.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from table import Row, print_table
from torch import Tensor, nn

from nnunet_ext.inference.tiling import BATCH_VOXELS, repeatably
from nnunet_ext.networks.fast import accelerate, reduced_dtype
from nnunet_ext.networks.mednext import MedNeXt
from nnunet_ext.networks.multi_encoder import MultiEncoderSE
from nnunet_ext.networks.segformer3d import SegFormer3D
from nnunet_ext.networks.swin_unetr import SwinUNETR

CHANNELS = OUTPUTS = 4
TARGETS = {
    torch.float16: {"U-Net": 3, "Multi-encoder": 3, "MedNeXt-M": 6, "SwinUNETR": 4},
    torch.bfloat16: {"U-Net": 4, "MedNeXt-M": 6, "SwinUNETR": 3},
    torch.float32: {"U-Net": 1.5, "MedNeXt-M": 1.5, "SwinUNETR": 1.5},
}


def stock_unet() -> nn.Module:
    """What nnU-Net plans for BraTS."""
    return PlainConvUNet(
        CHANNELS,
        n_stages=6,
        features_per_stage=(32, 64, 128, 256, 320, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=OUTPUTS,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "U-Net": stock_unet,
    "Multi-encoder": lambda: MultiEncoderSE([[0], [2], [1, 3]], OUTPUTS),
    "MedNeXt-M": lambda: MedNeXt(CHANNELS, OUTPUTS),
    "SwinUNETR": lambda: SwinUNETR(CHANNELS, OUTPUTS),
    "SegFormer3D": lambda: SegFormer3D(CHANNELS, OUTPUTS),
}


@torch.inference_mode()
def timed(network: nn.Module, image: Tensor) -> tuple[float, Tensor]:
    """Seconds a patch, and the logits. The first passes set up kernels and memory, and are not timed."""
    warm_ups, passes = (3, 10) if image.is_cuda else (1, 1)
    for _ in range(warm_ups):
        network(image).sum().item()
    start = time.perf_counter()
    for _ in range(passes):
        logits = network(image)
    if image.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / passes / len(image), logits[:1].float()


def repeat_to_batch(image: Tensor) -> Tensor:
    """Return as many copies of one patch as `predict` runs at once."""
    batch_size = max(BATCH_VOXELS[image.device.type] // image[0, 0].numel(), 1)
    return image.repeat(batch_size, 1, 1, 1, 1)


def measure(side: int = 128) -> Iterator[Row]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtypes = dict.fromkeys([reduced_dtype(device)] if on_gpu else [reduced_dtype(device), torch.float32])
    unit, per_second = ("ms", 1000) if on_gpu else ("s", 1)
    torch.backends.cudnn.benchmark = True  # as stock prediction sets it
    torch.manual_seed(0)
    image = torch.randn(1, CHANNELS, side, side, side, device=device)
    for name, build in NETWORKS.items():
        stock = build().to(device).eval()
        with torch.autocast(device.type, enabled=on_gpu):
            stock_seconds, expected = timed(stock, image)
        for dtype in dtypes:
            fast = copy.deepcopy(stock).to(dtype)
            accelerate(fast, CHANNELS, image.shape[2:])
            with repeatably():
                seconds, logits = timed(fast, repeat_to_batch(image.to(dtype)))
            error = torch.dist(logits, expected) / expected.norm()
            what = (
                f"{name}, a {side}³ pass in {str(dtype).removeprefix('torch.')} (logits off by {error:.0e})"
            )
            yield Row(what, seconds * per_second, stock_seconds * per_second, unit, TARGETS[dtype].get(name))


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
