"""Faster forms of the networks, with the same weights under the same names.

They keep features channels-last from the first layer to the last. Here "features" have torch's usual axes,
(batch, channel, *grid), and "tokens" are the same memory seen as (batch, *grid, channel).
"""

from nnunet_ext.networks.fast.compiling import compiled_if_worthwhile
from nnunet_ext.networks.fast.devices import reduced_dtype
from nnunet_ext.networks.fast.swapping import accelerate

__all__ = ["accelerate", "compiled_if_worthwhile", "reduced_dtype"]
