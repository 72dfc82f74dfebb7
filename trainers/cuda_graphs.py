"""Training and validation steps as CUDA graphs. Launching each kernel from Python leaves the GPU idle."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnunet_ext.trainers.loading import Batch

Step = Callable[[Batch], dict[str, Tensor]]


class CapturedStep:
    """A step that replays its kernels on each batch with the shapes of `batch`.

    `step` must not synchronize with the host. It must have run before, so that its kernels are compiled and
    cuDNN has chosen its algorithms. Capturing does not run it. Steps that never run at the same time can
    share a memory `pool`.
    """

    def __init__(
        self, step: Step, batch: Batch, device: torch.device, pool: "torch.cuda._POOL_HANDLE"
    ) -> None:
        self._inputs = [tensor.to(device, copy=True) for tensor in list_tensors(batch)]
        data, *targets = self._inputs
        static_batch = {"data": data, "target": targets if isinstance(batch["target"], list) else targets[0]}
        self._graph = torch.cuda.CUDAGraph()
        # The loaders' threads go on pinning and copying memory.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._outputs = step(static_batch)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        for static, tensor in zip(self._inputs, list_tensors(batch), strict=True):
            static.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}


def list_tensors(batch: Batch) -> list[Tensor]:
    """Return the images, and then the target of each output."""
    target = batch["target"]
    return [batch["data"], *(target if isinstance(target, list) else [target])]
