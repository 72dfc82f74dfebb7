"""Every trainer that stock nnU-Net commands can find."""

from nnunet_ext.compatibility import require_supported_versions
from nnunet_ext.errors import exiting_plainly

# This comes first, since another version of nnU-Net may lack what the trainers import.
with exiting_plainly():
    require_supported_versions()

from nnunet_ext.trainers.registry import *  # noqa: F403
