"""Checks a layer's fast form against the plain one in float32, on a small input."""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.networks.fast.form import Form

# The largest relative error of any output and of any gradient. Rounding typically gives a quarter of it.
TOLERANCES = {torch.float32: (1e-4, 1e-2), torch.float16: (5e-3, 5e-2), torch.bfloat16: (4e-2, 0.15)}
# Rounding moves some values across a ReLU's kink. With this negative slope, that hardly changes a gradient.
NEGATIVE_SLOPE = 0.75
# A prime, so that repeating this many random values gives each row of a weight other values.
RANDOM_VALUE_COUNT = 65537


def compare(fast: Form, plain: nn.Module, like: Tensor, *, training_dtype: torch.dtype | None) -> None:
    """Raise `ArithmeticError` unless the layers agree. Both must be copies, since their weights are replaced.

    They run on the device and in the dtype of `like`. With a `training_dtype`, `fast` runs under autocast
    and the gradients are compared too.
    """
    is_training = training_dtype is not None
    _randomize_parameters(fast)
    _randomize_parameters(plain)
    plain.float()

    def run(layer: nn.Module, *, with_gradients: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs, and the gradients of the inputs and the parameters."""
        generator, inputs = torch.Generator().manual_seed(0), []

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, device="cpu").to(like)
            inputs.append((values.float() if layer is plain else values).requires_grad_(with_gradients))
            return inputs[-1]

        layer.eval().requires_grad_(with_gradients)
        autocasts = layer is fast and training_dtype not in (None, torch.float32)
        with (
            torch.set_grad_enabled(with_gradients),
            torch.autocast(like.device.type, training_dtype, autocasts),
        ):
            result = layer(*fast.probe_arguments(draw))
        outputs = result if isinstance(result, list) else [result]
        if not with_gradients:
            return outputs, []
        directions = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in outputs]
        operands = [*inputs, *layer.parameters()]
        return outputs, list(torch.autograd.grad(outputs, operands, directions, materialize_grads=True))

    tolerances = TOLERANCES[training_dtype or like.dtype]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        expected = run(plain, with_gradients=is_training)
        # Validation takes other paths than training does.
        for with_gradients in {False, is_training}:
            actual = run(fast, with_gradients=with_gradients)
            for kind, *tensors, tolerance in zip(
                ("outputs", "gradients"), actual, expected, tolerances, strict=True
            ):
                if tensors[0] and not (error := _compute_largest_error(*tensors)) <= tolerance:
                    raise ArithmeticError(
                        f"the fast {type(plain).__name__} disagrees with the plain one: its {kind} have a "
                        f"relative error of {error:.1e}, above {tolerance:g}"
                    )


@torch.no_grad()
def _randomize_parameters(layer: nn.Module) -> None:
    """Make the result independent of training. Initial values such as a zero bias would also hide errors."""
    values = torch.randn(RANDOM_VALUE_COUNT, generator=torch.Generator().manual_seed(1), device="cpu")
    for index, (name, parameter) in enumerate(layer.named_parameters(), start=1):
        fan_in = parameter[0].numel() if parameter.ndim > 1 else 25
        scaled = values.roll(1009 * index)[: parameter.numel()] * fan_in**-0.5
        scaled += parameter.ndim == 1 and name.endswith("weight")
        repeated = scaled.to(parameter).repeat(-(-parameter.numel() // len(scaled)))
        parameter.copy_(repeated[: parameter.numel()].view(parameter.shape))
    child: Any
    for child in layer.modules():
        if type(child) in (nn.ReLU, nn.LeakyReLU):
            child.__class__, child.negative_slope = nn.LeakyReLU, NEGATIVE_SLOPE
        elif isinstance(child, nn.BatchNorm3d):
            child.reset_running_stats()


@torch.no_grad()
def _compute_largest_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative L2 error of any tensor."""
    errors = torch.stack(
        [torch.dist(ours.float(), theirs) for ours, theirs in zip(actual, expected, strict=True)]
    )
    norms = torch.stack([tensor.norm() for tensor in expected])
    # The gradient of a bias that a norm cancels is only rounding error.
    return float((errors / norms.clamp_min(0.03 * norms.max())).max())
