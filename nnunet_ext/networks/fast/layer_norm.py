"""Layer norm of narrow tokens on a GPU, where torch would spend a whole block of threads on each token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.fast.devices import uses_triton
from nnunet_ext.networks.fast.form import Draw, Form

# Wider tokens keep such a block busy.
WIDEST = 512


def layer_norm(
    tokens: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if uses_triton(tokens) and tokens.shape[-1] <= WIDEST and not torch.compiler.is_compiling():
        from nnunet_ext.kernels.layer_norm import apply_layer_norm

        return apply_layer_norm(tokens.contiguous(), weight, bias, eps)
    return functional.layer_norm(tokens, tokens.shape[-1:], weight, bias, eps)


class LayerNorm(Form, nn.LayerNorm):
    @staticmethod
    def suits(layer: Any) -> bool:
        return len(layer.normalized_shape) == 1

    def probe_arguments(self, draw: Draw) -> list[Any]:
        return [draw(3, *self.normalized_shape)]

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps)
