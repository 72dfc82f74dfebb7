"""Instance norm that keeps the channels last, fused with the residual and the leaky ReLU that follow it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.fast.devices import CHUNK, predicting, uses_triton
from nnunet_ext.networks.fast.form import Draw, Form
from nnunet_ext.networks.fast.memory import new_features

# On the CPU, voxels are summed side by side in about this many columns.
COLUMNS = 1024


def is_instance_norm(layer: object) -> bool:
    if type(layer) in (nn.InstanceNorm3d, InstanceNorm):
        return isinstance(layer, nn.InstanceNorm3d) and not layer.track_running_stats
    return type(layer) is nn.GroupNorm and layer.num_groups == layer.num_channels


class InstanceNorm(Form, nn.InstanceNorm3d):
    suits = staticmethod(is_instance_norm)

    def probe_arguments(self, draw: Draw) -> list[Any]:
        return [draw(2, self.num_features, 3, 4, 5)]

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 5:
            return super().forward(input)
        return normalised(input.clone() if predicting() else input, self)


def normalised(
    features: Tensor,
    norm: Any,
    *,
    residual: Tensor | None = None,
    slope: float = 1.0,
    cancelled: Tensor | None = None,
) -> Tensor:
    """`leaky_relu(norm(features + cancelled) + residual, slope)`. In prediction it overwrites `features`.

    `cancelled` is the bias of the convolution before. The norm takes it away again, so it is never added, but
    it still gets its gradient of zero, as optimisers and DDP expect.
    """
    features = features.contiguous(memory_format=torch.channels_last_3d)
    if residual is not None:
        residual = residual.to(features.dtype).contiguous(memory_format=torch.channels_last_3d)
    weight, bias = norm.weight, norm.bias
    if predicting():
        _normalise(features, weight, bias, residual, norm.eps, slope, out=features)
        return features
    if cancelled is not None:
        bias = 0 * cancelled if bias is None else bias + 0 * cancelled
    function = _by_reductions if torch.compiler.is_compiling() else _WithGradients.apply
    result: Tensor = function(features, weight, bias, residual, norm.eps, slope)
    return result


def rows(features: Tensor) -> Tensor:
    """Channels-last features seen as (batch, voxel, channel)."""
    return features.movedim(1, -1).view(len(features), -1, features.shape[1])


def view_rows_as(values: Tensor, features: Tensor) -> Tensor:
    """Invert `rows`, for values with the shape of `features`."""
    return values.view(features.movedim(1, -1).shape).movedim(-1, 1)


def _by_reductions(
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    slope: float,
) -> Tensor:
    """The form that torch.compile fuses best."""
    values = rows(features).float()
    # Measured from one of the values, the sums stay small however large the mean is.
    values = values - values[:, values.shape[1] // 2, None].detach()
    mean = values.mean(1, keepdim=True)
    variance = (values.square().mean(1, keepdim=True) - mean.square()).clamp(min=0)
    values = (values - mean) * torch.rsqrt(variance + eps)
    if weight is not None:
        values = values * weight
    if bias is not None:
        values = values + bias
    if residual is not None:
        values = values + rows(residual)
    if slope != 1:
        values = functional.leaky_relu(values, slope)
    return view_rows_as(values.to(features.dtype), features)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        eps: float,
        slope: float,
    ) -> Tensor:
        result = new_features(features)
        mean, variance = _normalise(features, weight, bias, residual, eps, slope, out=result)
        # The kernels recompute the result's sign, unless it depends on a residual.
        needs_result = slope != 1 and (residual is not None or not uses_triton(features))
        ctx.save_for_backward(features, mean, variance, weight, bias, result if needs_result else None)
        ctx.eps, ctx.slope = eps, slope
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        features, mean, variance, weight, bias, result = ctx.saved_tensors
        if uses_triton(features):
            from nnunet_ext.kernels import instance_norm as kernels

            gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
            norm = kernels.Normalization(mean, variance, weight, bias, ctx.eps)
            of_features, of_weight, of_bias, of_residual = kernels.compute_gradients(
                rows(gradient), rows(features), norm, ctx.slope, None if result is None else rows(result)
            )
            gradients = (
                view_rows_as(of_features, features),
                of_weight,
                of_bias,
                view_rows_as(of_residual, features),
            )
        else:
            if result is not None:
                through = torch.ops.aten.leaky_relu_backward.grad_input
                gradient = through(gradient, result, ctx.slope, True, grad_input=new_features(features))
            gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
            gradients = *_compute_cpu_gradients(gradient, features, mean, variance, weight, ctx.eps), gradient
        pairs = zip((*gradients, None, None), ctx.needs_input_grad, strict=True)
        return tuple(each if is_needed else None for each, is_needed in pairs)


def _compute_cpu_gradients(
    gradient: Tensor, features: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Any, Any]:
    """Return the norm's gradients for the features, the weight and the bias."""
    weight = torch.ones_like(mean[0]) if weight is None else weight.float()
    # An instance norm is a batch norm of each sample, and torch's batch norm keeps the layout.
    samples = zip(rows(gradient), rows(features), mean, torch.rsqrt(variance + eps), strict=True)
    by_sample = [
        torch.ops.aten.native_batch_norm_backward(
            outer, values, weight, None, None, centre, scale, True, eps, [True] * 3
        )
        for outer, values, centre, scale in samples
    ]
    of_rows, of_weight, of_bias = zip(*by_sample, strict=True)
    of_features = new_features(features)
    torch.stack(of_rows, out=rows(of_features))
    return of_features, sum(of_weight), sum(of_bias)


def _normalise(
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    slope: float,
    *,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fill `out`, and return the mean and the variance of each sample's channels in float32."""
    values, results = rows(features), rows(out)
    added = None if residual is None else rows(residual)
    if uses_triton(features):
        from nnunet_ext.kernels import instance_norm as kernels

        mean, variance = kernels.compute_moments(values)
        kernels.normalize(
            values, kernels.Normalization(mean, variance, weight, bias, eps), added, slope, out=results
        )
        return mean, variance

    mean, variance = map(torch.stack, zip(*map(_moments, values), strict=True))
    weight, bias = (None if part is None else part.float() for part in (weight, bias))
    step, unused = max(CHUNK // values.shape[2], 1), (mean.new_empty(0), mean.new_empty(0))
    for sample, moments in enumerate(zip(mean, variance, strict=True)):
        for start in range(0, values.shape[1], step):
            chunk = sample, slice(start, start + step)
            result = results[chunk]
            operands = values[chunk], weight, bias, *moments
            torch.native_batch_norm(*operands, False, 0, eps, out=(result, *unused))
            if added is not None:
                result += added[chunk]
            if slope != 1:
                functional.leaky_relu_(result, slope)
    return mean, variance


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of the columns of one sample, on the CPU.

    Torch sums a column in float32 from top to bottom, which drifts over millions of voxels. So it is given
    many short columns, and their moments are pooled.
    """
    voxels, channels = values.shape
    abreast = max(COLUMNS // channels, 1)
    folded = voxels - voxels % abreast
    parts = [*values[:folded].view(-1, abreast * channels).split(CHUNK // COLUMNS), values[folded:]]
    means, variances, shares = [], [], []
    for part in filter(len, parts):
        # Running statistics in float32 make it answer in float32.
        running = part.new_zeros(2, part.shape[1], dtype=torch.float32)
        mean, variance = torch.batch_norm_update_stats(part, running[0], running[1], 0)
        means.append(mean)
        variances.append(variance)
        shares += [len(part) / voxels] * (part.shape[1] // channels)
    share = torch.tensor(shares, dtype=torch.float64)
    mean, variance = (torch.cat(column).view(-1, channels).double() for column in (means, variances))
    pooled = share @ mean
    return pooled.float(), (share @ (variance + (mean - pooled).square())).float()
