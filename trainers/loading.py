"""Batches in the form of nnU-Net's, made on the training device."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.nn import functional

from nnunet_ext.trainers.augmentation import Augmentation
from nnunet_ext.trainers.case_store import CaseStore, Scan
from nnunet_ext.trainers.geometry import Placement
from nnunet_ext.trainers.sampling import Draw, Sampler

Batch = dict[str, Any]
Scales = Sequence[Sequence[float]] | None
_Reading = tuple[Draw, Placement, Scan]


class Loader:
    """An endless iterator. `threads` read ahead of it, and with none it reads as it goes."""

    def __init__(
        self,
        store: CaseStore,
        sampler: Sampler,
        augmentation: Augmentation,
        labels: LabelManager,
        scales: Scales,
        threads: int,
    ) -> None:
        self.store, self.sampler, self.augmentation = store, sampler, augmentation
        self.labels, self.scales = labels, scales
        self._mask_values = [*labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])]
        self._readings = self._read_ahead(threads) if threads else (self._read(d) for d in sampler.draws())

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        cases, images, masks = [], [], []
        for draw, placement, boxed in islice(self._readings, self.sampler.batch_size):
            on_device = Scan(*(part.to(self.store.device, non_blocking=True) for part in boxed))
            image, mask = self.augmentation.apply(placement.cut(on_device, self._mask_values), draw.random)
            cases.append(draw.case)
            images.append(image)
            masks.append(mask)
        target = targets(torch.stack(masks), self.labels, self.scales)
        return {"data": torch.stack(images), "target": target, "keys": cases}

    def _read(self, draw: Draw) -> _Reading:
        patch, window = self.augmentation.patch, self.augmentation.window
        landmarks = self.store.landmarks(draw.case)
        corner = self.sampler.corner(draw, landmarks, patch, window)
        warp = self.augmentation.draw_warp(draw.random)
        placement = Placement(landmarks.shape, patch, window, corner, warp)
        return draw, placement, self.store.read(draw.case, placement.box)

    def _read_ahead(self, threads: int) -> Generator[_Reading, None, None]:
        # Threads suffice: decompressing and copying release the interpreter lock.
        pool, draws = ThreadPoolExecutor(threads, initializer=self._enter_device), self.sampler.draws()
        try:
            ahead = deque(
                pool.submit(self._read, d) for d in islice(draws, threads + self.sampler.batch_size)
            )
            for draw in draws:
                ahead.append(pool.submit(self._read, draw))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _enter_device(self) -> None:
        """A new thread would pin its memory through the first GPU, whichever this rank has."""
        if self.store.device.type == "cuda":
            torch.cuda.set_device(self.store.device)

    def _finish(self) -> None:
        """Named as in nnU-Net's loaders."""
        self._readings.close()
        self.store.clear()


def targets(masks: Tensor, labels: LabelManager, scales: Scales) -> Tensor | list[Tensor]:
    """What the loss compares with: one target, or with deep supervision one for each of `scales`."""
    masks = masks.clamp_min(0)
    if scales is None:
        return _as_regions(masks, labels)
    shapes = [[round(side * share) for side, share in zip(masks.shape[2:], s, strict=True)] for s in scales]
    floating = masks.float()
    levels = [functional.interpolate(floating, shape, mode="nearest-exact") for shape in shapes]
    return [_as_regions(level.to(masks.dtype), labels) for level in levels]


def _as_regions(masks: Tensor, labels: LabelManager) -> Tensor:
    if not labels.has_regions:
        return masks
    regions = [*labels.foreground_regions, *([labels.ignore_label] if labels.has_ignore_label else [])]
    members = [region if isinstance(region, tuple | list) else [region] for region in regions]
    return torch.stack([torch.cat([masks == label for label in each], 1).any(1) for each in members], 1)
