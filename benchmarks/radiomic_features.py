"""Time the features of a case on one core, images in memory, beside pyradiomics at its leanest.

pyradiomics measures the shape once, not for each sequence, and gathers no diagnostics. Its time excludes
the start of its subprocess and the transfer of the images. NNUNET_EXT_PYRADIOMICS_PYTHON must be set.
"""

import os
import time
from collections.abc import Iterator
from statistics import mean
from unittest import mock

import nibabel
import numpy as np
from table import DATA, Row, print_table
from threadpoolctl import threadpool_limits

from nnunet_ext.cohorts import find_cases
from nnunet_ext.postprocessing.radiomics import lesion_features
from nnunet_ext.postprocessing.radiomics.presets import PRESETS
from nnunet_ext.postprocessing.radiomics.reference import Pyradiomics
from nnunet_ext.tasks import Task, get_task
from nnunet_ext.volumes import Grid, Volume, read_volume

Scans = tuple[dict[str, Volume], Volume]


def compared(what: str, cases: list[Scans], task: Task, preset: str) -> Iterator[Row]:
    peer, times, errors = Pyradiomics(preset), [], []
    for images, mask in cases:
        with threadpool_limits(1):
            start = time.process_time()
            ours = lesion_features(images, mask, task, preset)
            our_time = time.process_time() - start
        with mock.patch.dict(os.environ, ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1", OMP_NUM_THREADS="1"):
            theirs, their_time = peer.extract_case(images, mask, task)
        times.append((our_time, their_time))
        errors += [abs(ours[name] - value) / max(abs(value), 1e-9) for name, value in theirs.items()]
    yield Row(f"{what}, `{preset}` preset", *map(mean, zip(*times, strict=True)), least_ratio=20)
    yield Row("Its largest relative difference from pyradiomics", 1e6 * max(errors), unit="ppm", most=1)


def with_thick_slices(volume: Volume) -> Volume:
    """The same anatomy on voxels of 0.5 x 0.5 x 2 mm, as in a planning scan."""
    data = np.asfortranarray(volume.data[:, :, ::2].repeat(2, axis=0).repeat(2, axis=1))
    image = nibabel.Nifti1Image(data, volume.grid.affine @ np.diag([0.5, 0.5, 2, 1]))
    return Volume(data, Grid(volume.grid.path, image.header))


def measure() -> Iterator[Row]:
    task = get_task("brats2023-gli")
    cases = [
        ({sequence: case.read_image(sequence) for sequence in task.sequences}, read_volume(mask.path))
        for case in find_cases(DATA / "native")
        if (mask := case.mask())
    ]
    lesion_features(*cases[0], task)  # the first call imports scikit-image
    for preset in PRESETS:
        yield from compared(f"386 radiomic features, mean of {len(cases)} real cases", cases, task, preset)
    thick = [
        ({"t1c": with_thick_slices(images["t1c"])}, with_thick_slices(mask)) for images, mask in cases[:2]
    ]
    yield from compared("107 features after resampling", thick, get_task("brats2024-men-rt"), "default")


if __name__ == "__main__":
    print_table(measure())
