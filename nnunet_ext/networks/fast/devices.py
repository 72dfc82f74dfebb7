"""Which precision and which kernels suit a device."""

import os

import torch
from torch import Tensor

# Triton's own switch, which runs its kernels on the CPU for testing.
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_HAS_BFLOAT16 = _HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()
# A CPU works through this many values at a time, so that they stay in its cache from one step to the next.
CHUNK = 2**20


def reduced_dtype(device: torch.device) -> torch.dtype:
    """float16 on CUDA, bfloat16 on CPUs that have it in hardware, and otherwise float32."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if device.type == "cpu" and _HAS_BFLOAT16 else torch.float32


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a convolution of `tensor` would run."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def predicting() -> bool:
    """Whether nothing records the operations, so that they may work in place and call any kernel."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or _INTERPRETED


def uses_tensor_cores(tensor: Tensor) -> bool:
    """Whether Triton's matrix products suit `tensor`. Before sm_80, only cuBLAS's use tensor cores."""
    is_supported = (
        torch.cuda.get_device_capability(tensor.device) >= (8, 0) if tensor.is_cuda else _INTERPRETED
    )
    return is_supported and tensor.element_size() == 2


def uses_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and _HAS_ONEDNN and tensor.dtype in (torch.float32, reduced_dtype(tensor.device))
