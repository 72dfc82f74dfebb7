"""Gives a network's layers their fast forms, once a probe has shown that they agree with the plain ones."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nnunet_ext.devices import is_out_of_memory
from nnunet_ext.errors import first_line
from nnunet_ext.networks.fast import probe, segformer_blocks, unet_blocks
from nnunet_ext.networks.fast.convolution import AveragePool, Convolution, TransposedConvolution
from nnunet_ext.networks.fast.devices import reduced_dtype
from nnunet_ext.networks.fast.form import Form
from nnunet_ext.networks.fast.layer_norm import LayerNorm
from nnunet_ext.networks.fast.norm import InstanceNorm

logger = logging.getLogger("nnunet_ext")

Forms = dict[type, type[Form]]
KNOWN_MODULES = ("nnunet_ext.networks.", "dynamic_network_architectures.architectures.unet")


def accelerate(
    network: nn.Module, channels: int, patch: Sequence[int], *, autocast_dtype: torch.dtype | None = None
) -> None:
    """Speed up the 3D layers that have a fast form, in place, for inputs of `channels` by `patch`.

    Call it once the network has its device and type, and for prediction after `eval()`. Its parameters and
    their names stay the same. If a fast form fails its probe, the network stays plain and the log says why.
    `autocast_dtype` is the precision in which a float32 network will train, by default `reduced_dtype`.
    """
    forms = _forms_for(network)
    like = next(network.parameters(), None)
    layers = list(_outermost(network, forms))
    if like is None or not layers:
        return
    training = network.training and torch.is_grad_enabled() and like.requires_grad
    working_dtype = (
        (autocast_dtype or reduced_dtype(like.device)) if like.dtype == torch.float32 else like.dtype
    )
    try:
        if like.device.type not in ("cpu", "cuda") or like.dtype == torch.float64:
            raise NotImplementedError(f"there are no fast ones for {like.dtype} on {like.device.type}")
        for layer in {repr(layer): layer for layer in layers}.values():
            copies = _fast_copy(layer, forms), copy.deepcopy(layer)
            probe.compare(*copies, like.detach(), training_dtype=working_dtype if training else None)
        if not is_known_network(network):
            with torch.no_grad():
                _fast_copy(network, forms).eval()(like.new_zeros(1, channels, *patch))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.warning("The network runs with its plain layers: %s", first_line(error))
        return
    _swap(network, forms)
    if not network.training:
        # This saves reordering them in each pass. In training they keep the layout of the optimiser's state.
        for layer in network.modules():
            if isinstance(layer, Convolution | TransposedConvolution):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last_3d)


def is_known_network(network: nn.Module) -> bool:
    """Whether `network` is known to take features in any layout, and never to synchronize with the host."""
    return type(network).__module__.startswith(KNOWN_MODULES)


def has_fast_layers(network: nn.Module) -> bool:
    return any(isinstance(layer, Form) for layer in network.modules())


def _forms_for(network: nn.Module) -> Forms:
    forms: list[type[Form]] = [
        Convolution,
        TransposedConvolution,
        AveragePool,
        InstanceNorm,
        LayerNorm,
        *unet_blocks.FORMS,
        *segformer_blocks.FORMS,
    ]
    # MONAI takes seconds to import.
    if any(type(layer).__module__.startswith("monai.") for layer in network.modules()):
        from nnunet_ext.networks.fast import mednext_blocks, swin_blocks

        forms += [*mednext_blocks.FORMS, *swin_blocks.FORMS]
    return {form.__bases__[-1]: form for form in forms}


def _has_form(layer: nn.Module, forms: Forms) -> bool:
    return type(layer) in forms and forms[type(layer)].suits(layer)


def _outermost(layer: nn.Module, forms: Forms) -> Iterator[nn.Module]:
    if _has_form(layer, forms):
        yield layer
    else:
        for child in layer.children():
            yield from _outermost(child, forms)


def _swap(network: nn.Module, forms: Forms) -> None:
    for layer in [layer for layer in network.modules() if _has_form(layer, forms)]:
        layer.__class__ = forms[type(layer)]


def _fast_copy(layer: nn.Module, forms: Forms) -> Any:
    fast = copy.deepcopy(layer)
    _swap(fast, forms)
    return fast
