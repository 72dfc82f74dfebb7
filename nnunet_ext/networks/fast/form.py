"""What every fast form of a layer declares."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Draw = Callable[..., Tensor]
"""Gives random values, of the shape that its arguments spell out."""


class Form(nn.Module):
    """A layer's fast form subclasses this and then the plain layer, and adds methods but no state.

    An existing layer takes the form by a change of its `__class__`, so its parameters stay as they are.
    """

    @staticmethod
    def suits(layer: Any) -> bool:
        """Whether the form computes the same as this plain layer, with the options that it was given."""
        return True

    def probe_arguments(self, draw: Draw) -> list[Any]:
        """Small arguments for a call. By default, features for the layer's first convolution."""
        first = next(layer for layer in self.modules() if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d))
        return [draw(1, first.in_channels, 4, 6, 8)]
