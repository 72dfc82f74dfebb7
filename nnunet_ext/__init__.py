"""Brain-tumour MRI segmentation as a plugin for an unmodified nnU-Net v2."""

import os

from nnunet_ext.openmp import get_openmp_variables

# libgomp reads its variables only once, when torch loads it, so a later call would have no effect.
os.environ.update(get_openmp_variables())
