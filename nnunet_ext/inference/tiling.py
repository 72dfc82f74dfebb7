"""Sliding a network over an image in overlapping, mirrored tiles."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from pathlib import Path

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional

from nnunet_ext.devices import is_out_of_memory
from nnunet_ext.errors import InputError
from nnunet_ext.morphology import Box, in_all_channels
from nnunet_ext.settings import Settings

log = logging.getLogger(__name__)

Network = Callable[[Tensor], Tensor]
# The axes to reverse, counted from the end, so that they hold with or without a batch axis.
Mirror = tuple[int, ...]

MIRROR_COUNTS = (0, 1, 2, 8)
DEFAULT_MIRRORS = 2
# The voxels in one batch: enough to fill a GPU, and few enough for a CPU's cache.
BATCH_VOXELS = {"cuda": 4 * 128**3, "cpu": 64**3}


def mirrors_by_fold(axes: Sequence[int], wanted: int, tiles: int, folds: int) -> list[list[list[Mirror]]]:
    """The mirrors of each fold's each tile.

    Tiles overlap almost wholly, so giving each another mirror and its opposite keeps most of what all buy.
    """
    if not wanted or not axes:
        return [[[()]] * tiles] * folds
    halves = [half for size in range(len(axes)) for half in itertools.combinations(axes[1:], size)]
    every = [mirror for half in halves for mirror in (half, tuple(a for a in axes if a not in half))]
    count = min(wanted, len(every))
    while count * tiles * folds < len(every):
        count *= 2
    groups = [every[start : start + count] for start in range(0, len(every), count)]
    # The next fold goes on where this one stopped, unless that would give each tile the same group again.
    step = tiles % len(groups) or 1
    return [[groups[(tile + fold * step) % len(groups)] for tile in range(tiles)] for fold in range(folds)]


def repeatably() -> AbstractContextManager[None]:
    """Left to itself, cuDNN may choose other algorithms in each run, and rounds float32 to 19 bits."""
    flags: AbstractContextManager[None] = torch.backends.cudnn.flags(
        enabled=True, benchmark=False, deterministic=True, allow_tf32=False
    )
    return flags


class Tiler:
    """Runs one model's tiles. Out of GPU memory, it lowers the batch and then accumulates on the host."""

    def __init__(
        self,
        model: Path,
        patch: Sequence[int],
        mirror_axes: Sequence[int],
        settings: Settings,
        device: torch.device,
        mirrors: int = DEFAULT_MIRRORS,
    ) -> None:
        self.is_flat, self.patch = len(patch) == 2, (1, *patch)[-3:]
        self.mirror_axes, self.mirrors = [axis - len(patch) for axis in mirror_axes], mirrors
        self.model = model
        self.settings, self.device, self.home = settings, device, device
        self.batch = max(BATCH_VOXELS.get(device.type, 1) // math.prod(patch), 1)

    def passes(self, shape: Sequence[int], folds: int) -> list[list[tuple[Box, Mirror]]]:
        """What each fold is shown of an image, once that is padded to the patch."""
        flat = int(self.is_flat)
        sides = list(map(max, shape, self.patch))
        steps = compute_steps_for_sliding_window(
            sides[flat:], self.patch[flat:], 1 - self.settings.tile_overlap
        )
        corners = list(itertools.product(*steps))
        # Slices do not overlap, so each needs all the mirrors by itself.
        slices = [(index,) for index in range(sides[0])] if flat else [()]
        return [
            [
                (tuple(slice(at, at + n) for at, n in zip(plane + corner, self.patch, strict=True)), mirror)
                for plane in slices
                for corner, mirrors in zip(corners, of_fold, strict=True)
                for mirror in mirrors
            ]
            for of_fold in mirrors_by_fold(self.mirror_axes, self.mirrors, len(corners), folds)
        ]

    def logits(
        self,
        image: Tensor,
        folds: Sequence[Callable[[], Network]],
        advance: Callable[[float], None] = lambda _: None,
    ) -> Tensor:
        """The float32 mean over `folds`, each of which gives its network when it is its turn.

        `advance` is told each further share of the work that is done.
        """
        while True:
            try:
                with repeatably():
                    return self._accumulated(image, folds, advance)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # The tensors of the failed attempt are freed only once its traceback is gone.
            self._economise()

    def _economise(self) -> None:
        torch.cuda.empty_cache()  # cuDNN, cuBLAS and Triton allocate outside torch's cache
        if self.batch > 1:
            self.batch //= 2
            log.warning("Out of memory on %s, so the batch is lowered to %d.", self.device, self.batch)
        elif self.home.type != "cpu":
            self.home = torch.device("cpu")
            log.warning("Out of memory on %s, so the tiles are added up on the host.", self.device)
        else:
            cause = f"has too little memory for one tile of {'x'.join(map(str, self.patch))}"
            remedy = "Free some" if self.device.type == "cpu" else "Free some, or pass --device cpu"
            raise InputError.at(str(self.device), cause, remedy)

    @torch.inference_mode()
    def _accumulated(
        self, image: Tensor, folds: Sequence[Callable[[], Network]], advance: Callable[[float], None]
    ) -> Tensor:
        shape = image.shape[1:]
        lacking = [max(tile - side, 0) for tile, side in zip(self.patch, shape, strict=True)]
        margins = [margin for n in lacking[::-1] for margin in (n // 2, n - n // 2)]
        padded, blend = functional.pad(image.to(self.home), margins), self._blend()
        total, weight = torch.empty(0), torch.zeros(padded.shape[1:], device=self.home)
        for load, passes in zip(folds, self.passes(shape, len(folds)), strict=True):
            network = load()
            for start in range(0, len(passes), self.batch):
                batch = passes[start : start + self.batch]
                tiles = torch.stack([padded[in_all_channels(box)].flip(mirror) for box, mirror in batch])
                tiles = tiles.to(self.device)
                outputs = network(tiles[:, :, 0])[:, :, None] if self.is_flat else network(tiles)
                if not total.numel():
                    total = weight.new_zeros((outputs.shape[1], *weight.shape))
                for output, (box, mirror) in zip(outputs.to(self.home), batch, strict=True):
                    total[in_all_channels(box)].addcmul_(output.flip(mirror), blend)
                    weight[box] += blend
                advance(len(batch) / len(passes) / len(folds))
        if not total.sum().isfinite():
            remedy = "Use --precision float32. If that does not help, the weights are damaged"
            raise InputError.at(self.model, "gave NaN or infinite outputs", remedy)
        inside = (slice(n // 2, n // 2 + side) for n, side in zip(lacking, shape, strict=True))
        return total.div_(weight)[in_all_channels(inside)]

    def _blend(self) -> Tensor:
        """nnU-Net's Gaussian, with a deviation of an eighth of the tile."""
        if self.settings.tile_blending == "uniform":
            return torch.ones(self.patch, device=self.home)
        offsets = ((torch.arange(side, device=self.home) - side // 2) / (side / 8) for side in self.patch)
        return reduce(lambda box, line: box[..., None] * line, (torch.exp(-(o**2) / 2) for o in offsets))
