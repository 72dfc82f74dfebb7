"""A model that is loaded on a device. Its folds take turns in one network, which is compiled at most once."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from nnunet_ext.inference.combination import Opinion
from nnunet_ext.inference.meaning import Channels, activation_of, probabilities_of
from nnunet_ext.inference.models import Model, distinct_tensors
from nnunet_ext.inference.preparation import Prepared, uncropped, unresampled
from nnunet_ext.inference.tiling import Network, Tiler
from nnunet_ext.networks.fast import accelerate, compiled_if_worthwhile


class Member:
    def __init__(
        self, model: Model, channels: Channels, device: torch.device, dtype: torch.dtype, mirrors: int
    ) -> None:
        self.model, self.channels, self.device, self.dtype = model, channels, device, dtype
        patch = model.configuration.patch_size
        self.tiler = Tiler(model.folder, patch, model.mirror_axes, model.settings, device, mirrors)
        self.network = model.build_network().to(device, dtype)
        for layer in self.network.modules():
            # Rounding a norm's scale shifts a whole channel, which would be most of bfloat16's error.
            is_coarse = dtype == torch.bfloat16 and isinstance(layer, nn.InstanceNorm3d | nn.GroupNorm)
            if is_coarse or isinstance(layer, nn.BatchNorm3d):  # whose variances can overflow float16
                layer.float()
        self._weights: list[dict[str, Tensor]] = []
        for fold in model.weight_files:
            model.load_fold(self.network, fold)
            # A single fold simply stays in the network.
            swapped = distinct_tensors(self.network) if len(model.weight_files) > 1 else {}
            self._weights.append({name: tensor.clone() for name, tensor in swapped.items()})
        accelerate(self.network, len(model.dataset.sequences), patch)
        self._forward: Network | None = None

    def opinions(
        self, prepared: Prepared, share: float, *, vote: bool, cases: int, advance: Callable[[float], None]
    ) -> Iterator[Opinion]:
        """One for the mean of the folds' logits, or with `vote` one for each fold.

        `cases` is the size of the whole job, which decides whether compiling pays.
        """
        model, image = self.model, prepared.image.to(self.dtype)
        folds = [partial(self._network_with, weights) for weights in self._weights]
        if self._forward is None:
            passes = sum(map(len, self.tiler.passes(image.shape[1:], len(folds))))
            voxels = cases * passes * math.prod(self.tiler.patch)
            self._forward = compiled_if_worthwhile(self.network, self.device, voxels)
        groups = [[fold] for fold in folds] if vote else [folds]
        for group in groups:
            logits = self.tiler.logits(image, group, lambda done: advance(done / len(groups)))
            logits = unresampled(logits, prepared.properties, model.plans, model.configuration)
            values = probabilities_of(logits, activation_of(model.dataset, model.settings))
            values = uncropped(values, prepared.properties, model.plans)
            yield Opinion(prepared.frame.left(values), self.channels, share / len(groups))

    def _network_with(self, weights: dict[str, Tensor]) -> Network:
        self.network.load_state_dict(weights, strict=False)
        return self._forward or self.network
