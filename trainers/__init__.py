"""Trainers for `nnUNetv2_train -tr`, and what sets them up.

The trainer classes load torch, so they are imported from their own modules.
"""

from nnunet_ext.trainers.configuration import Configuration, configure
from nnunet_ext.trainers.variables import environment

__all__ = ["Configuration", "configure", "environment"]
