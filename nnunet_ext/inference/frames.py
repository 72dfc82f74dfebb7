"""Moving between a file's axis order and the one in which nnU-Net's readers hand over a scan."""

from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.volumes import Grid


def reorients(reader: str) -> bool:
    return reader.endswith("WithReorient")


def axis_codes(grid: Grid) -> str:
    return "".join(orientations.aff2axcodes(grid.affine))


class Frame:
    """A grid's axes turned to `codes`, or else left as they are, and then reversed as nnU-Net does."""

    def __init__(self, grid: Grid, codes: str | None) -> None:
        own = orientations.io_orientation(grid.affine)
        turn = orientations.ornt_transform(own, orientations.axcodes2ornt(codes) if codes else own)
        self._flipped = tuple(axis + 1 for axis in range(3) if turn[axis, 1] < 0)
        self._order = np.argsort(turn[:, 0])[::-1].tolist()
        self.spacing: list[float] = grid.spacing[self._order].tolist()

    @classmethod
    def of_reader(cls, grid: Grid, reader: str) -> "Frame":
        return cls(grid, "RAS" if reorients(reader) else None)

    def entered(self, channels: NDArray[Any]) -> NDArray[Any]:
        return np.flip(channels, self._flipped).transpose(0, *(axis + 1 for axis in self._order))

    def left(self, channels: Tensor) -> Tensor:
        turned = channels.permute(0, *(self._order.index(axis) + 1 for axis in range(3)))
        return turned.flip(self._flipped) if self._flipped else turned
