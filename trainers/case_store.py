"""Preprocessed cases: on the training device as far as they fit, and else read from disk a box at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.trainers.sampling import Landmarks

GIB = 2**30
# For augmentation's larger moments, validation, and the allocator's waste.
GPU_MARGIN = 2 * GIB
# A CPU reads far faster than it trains, and a job cannot tell how much of the machine's memory is its own.
CPU_ROOM = GIB
MASK_DTYPE = torch.int16


class Scan(NamedTuple):
    """Both have a channel axis. The mask is -1 outside the head."""

    image: Tensor
    mask: Tensor


class CaseStore:
    """Any number of threads may read at once."""

    def __init__(self, dataset: Any, cases: Sequence[str], device: torch.device, dtype: torch.dtype) -> None:
        """`dataset` is nnU-Net's, and `cases` are in the order in which they get room."""
        self.dataset, self.cases, self.device, self.dtype = dataset, cases, device, dtype
        self._landmarks: dict[str, Landmarks] = {}
        self._vacant: dict[str, Scan] = {}
        self._kept: dict[str, Scan] = {}

    def landmarks(self, case: str) -> Landmarks:
        if case not in self._landmarks:
            image, _, _, properties = self.dataset.load_case(case)
            self._landmarks[case] = Landmarks.of(image.shape[1:], properties["class_locations"])
        return self._landmarks[case]

    def read(self, case: str, box: Sequence[slice]) -> Scan:
        """The result is on the device or ready to be sent there. It must not be written to."""
        if place := self._vacant.pop(case, None):
            for kept, part in zip(place, self._from_disk(case, [slice(None)] * 3), strict=True):
                kept.copy_(part, non_blocking=True)
            self._kept[case] = place
        if case in self._kept:
            return Scan(*(part[(slice(None), *box)] for part in self._kept[case]))
        return self._from_disk(case, box)

    def _from_disk(self, case: str, box: Sequence[slice]) -> Scan:
        def staged(stored: Any, dtype: torch.dtype) -> Tensor:
            values = torch.from_numpy(np.require(stored[(slice(None), *box)], requirements="W"))
            return torch.empty(values.shape, dtype=dtype, pin_memory=self.device.type == "cuda").copy_(values)

        image, mask, _, _ = self.dataset.load_case(case)
        return Scan(staged(image, self.dtype), staged(mask, MASK_DTYPE))

    def make_room(self, channels: int, most_gib: float | None) -> int:
        """Set memory aside for the cases that fit, and count them. Each moves in when it is next read."""
        room = CPU_ROOM if most_gib is None else most_gib * GIB
        if self.device.type == "cuda":
            spare = torch.cuda.mem_get_info(self.device)[0] - GPU_MARGIN
            room = spare if most_gib is None else min(spare, room)
        shapes = {}
        for case in self.cases:
            shape = self.landmarks(case).shape.tolist()
            room -= math.prod(shape) * (channels * self.dtype.itemsize + MASK_DTYPE.itemsize)
            if room < 0:
                break
            shapes[case] = shape

        # Allotted one by one, cases would break up the blocks that the network's activations reuse.
        def places(depth: int, dtype: torch.dtype) -> list[Tensor]:
            sizes = [depth * math.prod(shape) for shape in shapes.values()]
            parts = torch.empty(sum(sizes), dtype=dtype, device=self.device).split(sizes)
            return [part.view(depth, *shape) for part, shape in zip(parts, shapes.values(), strict=True)]

        scans = map(Scan, places(channels, self.dtype), places(1, MASK_DTYPE))
        self._vacant = dict(zip(shapes, scans, strict=True))
        return len(shapes)

    def clear(self) -> None:
        self._vacant, self._kept = {}, {}
