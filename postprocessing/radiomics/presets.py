"""How each preset turns a scan's z-scores into intensities and grey levels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Intensities:
    scale: float
    bin_width: float
    shift: float
    """Added before the energies are taken, so that dark voxels do not count as bright ones."""


PRESETS = {
    # A tenth of a standard deviation gives gliomas about the 30 to 130 levels that pyradiomics advises.
    "default": Intensities(scale=100, bin_width=10, shift=300),
    # This leaves one or two levels.
    "paper": Intensities(scale=1, bin_width=25, shift=0),
}
