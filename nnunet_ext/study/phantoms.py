"""Made-up scans: a brain with a tumour of three nested tissues, in four sequences."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume, write_volume

FIELD_OF_VIEW_MM = 160
# Each tissue's brightness beside healthy brain, as in real scans: only T1CE shows the enhancing rim clearly.
CONTRASTS = {
    "t1n": {"SNFH": 0.85, "ET": 0.8, "NETC": 0.6},
    "t1c": {"SNFH": 0.85, "ET": 1.9, "NETC": 0.5},
    "t2w": {"SNFH": 1.6, "ET": 1.4, "NETC": 2.0},
    "t2f": {"SNFH": 1.8, "ET": 1.5, "NETC": 1.2},
}
# From the outside in, as fractions of the tumour's radii.
SHELLS = {"SNFH": 1.0, "ET": 0.72, "NETC": 0.45}


def write_phantom(
    folder: Path, case: str, task: Task, seed: int, shape: tuple[int, int, int] = (40, 40, 36)
) -> None:
    """Write one labelled case into `folder/case`, on a left-posterior-superior grid like that of BraTS."""
    random = np.random.default_rng(seed)
    brain = _distance(shape, np.zeros(3), random.uniform(0.7, 0.8, 3)) < 1
    tumour = _distance(shape, random.uniform(-0.3, 0.3, 3), random.uniform(0.28, 0.45, 3))
    tissues = {tissue: brain & (tumour < radius) for tissue, radius in SHELLS.items()}

    spacing = FIELD_OF_VIEW_MM / shape[0]
    header: Any = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_qform(np.diag([-spacing, -spacing, spacing, 1]), code="scanner")
    header.set_xyzt_units("mm")
    grid = Grid(folder / case, header)

    for sequence in task.sequences:
        image = np.ones(shape)
        for tissue, inside in tissues.items():
            image[inside] = CONTRASTS[sequence][tissue]
        # Blurred edges, uneven shading and noise keep a plain threshold from finding the tumour.
        shading = 1 + ndimage.gaussian_filter(random.normal(0, 2, shape), 3)
        image = ndimage.gaussian_filter(image, 0.8) * shading + random.normal(0, 0.25, shape)
        image *= brain * random.uniform(300, 900)
        write_volume(folder / case / f"{case}-{sequence}.nii.gz", Volume(image.astype(np.int16), grid))
    mask = np.zeros(shape, np.uint8)
    for tissue, inside in tissues.items():
        mask[inside] = task.labels[tissue]
    write_volume(folder / case / f"{case}-{task.masks[0]}.nii.gz", Volume(mask, grid))


def _distance(shape: tuple[int, ...], centre: NDArray[Any], radii: NDArray[Any]) -> NDArray[Any]:
    """Each voxel's distance from `centre` in units of `radii`, on a grid that runs from -1 to 1."""
    axes = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij", sparse=True)
    squares = sum(((axis - at) / radius) ** 2 for axis, at, radius in zip(axes, centre, radii, strict=True))
    return np.asarray(np.sqrt(squares))
