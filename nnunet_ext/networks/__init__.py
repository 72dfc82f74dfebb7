"""Plain torch modules, one file for each architecture."""

import warnings

# MONAI triggers it on import. Users cannot act on it, and the upper bound on torch covers the removal.
warnings.filterwarnings("ignore", "`torch.jit.interface` is deprecated", FutureWarning)
