"""Which GPUs torch can use, and how running out of memory is recognised."""

import logging
import os
import re
import warnings

import torch

from nnunet_ext.errors import UsageError, listing

log = logging.getLogger(__name__)

# Only torch's CUDA allocator raises a type of its own. These are the messages of the CUDA driver and Triton,
# torch on a CPU, Linux, cuBLAS and cuDNN. cuDNN finds no engine if it cannot allocate any workspace.
_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|Cannot allocate memory|_ALLOC(ATION)?_FAILED"
    "|CUBLAS_STATUS_NOT_INITIALIZED|unable to find an engine"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY.search(str(error)))


def diagnose_cuda() -> str | None:
    """Return why torch cannot run on a CUDA GPU, or None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA"
    with warnings.catch_warnings(action="ignore"):  # they repeat the result, over several lines
        if not torch.cuda.is_available():
            # This count comes from the management library, which works with any driver.
            if torch.cuda.device_count():
                return f"the NVIDIA driver cannot run CUDA {torch.version.cuda}, which {build} needs"
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            return "no NVIDIA GPU was found" + (
                "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
            )
        major, minor = torch.cuda.get_device_capability()
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < oldest:
        return f"the GPU is sm_{major}{minor}, and {build} needs sm_{oldest} or later"
    return None


def choose_device(name: str) -> torch.device:
    """Return the device for a `--device` value, and log why if `auto` gives the CPU.

    Raises:
        UsageError: `name` is not `auto` or a usable device.
    """
    requested = str(name).strip().lower()
    if requested == "cpu":
        return torch.device("cpu")
    cause = diagnose_cuda()
    if requested == "auto":
        if cause:
            log.warning("Running on the CPU, because %s.", cause)
        return torch.device("cpu" if cause else "cuda")
    gpus = [] if cause else ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available = ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]
    if requested not in available:
        reason = f", because {cause}" if cause and requested.startswith("cuda") else ""
        raise UsageError.at(
            "--device", f"{name} is not available{reason}", f"Choose auto, {listing(available)}"
        )
    return torch.device(requested)
