"""Seeded synthetic lesions, and pyradiomics' features for them.

To rewrite the stored features, set NNUNET_EXT_PYRADIOMICS_PYTHON and run this file.
"""

import csv
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ext.postprocessing.radiomics.reference import Pyradiomics
from nnunet_ext.tasks import Task, get_task

STORED_FEATURES = Path(__file__).with_name("stored") / "pyradiomics-3.0.1.csv"
SETTINGS = {
    "default": {"normalizeScale": 100, "binWidth": 10, "voxelArrayShift": 300},
    "paper": {},
}
ONE_SEQUENCE = Task(name="own", sequences=("t1c",), labels={"ET": 1})
MEN_RT = get_task("brats2024-men-rt")
TASKS = {"native": ONE_SEQUENCE, "resampled": MEN_RT}
SPACINGS = [(1, 1, 1), (0.5, 0.5, 3), (0.46875, 0.46875, 1.2), (0.9, 1.3, 2)]
SMALLEST_LESIONS = {
    "three-voxels": [(4, 4, 4), (4, 5, 4), (5, 4, 4)],
    "one-slice": [(x, y, 6) for x in range(3, 9) for y in range(2, 7)],
    "zigzag": [(4, 4, 4), (5, 5, 4), (6, 4, 4), (7, 5, 5)],  # two voxels share a line, but are not adjacent
    "corner": [(0, 0, 0), (1, 1, 1), (0, 1, 2), (1, 0, 3)],
}


@dataclass(frozen=True, eq=False)
class SyntheticLesion:
    scan: np.ndarray
    mask: np.ndarray
    spacing: tuple[float, float, float]
    task: Task
    preset: str = "default"

    def run_pyradiomics(self):
        scans = {"t1c": self.scan}
        return run_pyradiomics(scans, self.mask, self.spacing, self.preset, self.task.radiomics_spacing)


def random_case(seed, shape=(26, 22, 18)):
    """Lesions from smooth to ragged, some against the scan's edge, in a scan of mixed sign and roughness."""
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.normal(size=shape), random.uniform(0.4, 2.5))
    mask = (field > np.quantile(field, random.uniform(0.6, 0.96))).astype(np.uint8)
    scan = ndimage.gaussian_filter(random.normal(size=shape), random.uniform(0, 1.5))
    scan = 300 * scan / scan.std() + 200 * mask + 500
    return scan.astype([np.int16, np.float32][seed % 2]), mask


def generate_lesions():
    """Yield each synthetic lesion with its ID in `STORED_FEATURES`."""
    for spacing, (grid, task), preset in itertools.product(SPACINGS, TASKS.items(), SETTINGS):
        for seed, shape in enumerate([(26, 22, 18), (9, 8, 7), (70, 30, 4)], start=int(10 * sum(spacing))):
            lesion_id = f"random-{'x'.join(map(str, spacing))}-seed{seed}-{grid}-{preset}"
            yield lesion_id, SyntheticLesion(*random_case(seed, shape), spacing, task, preset)
    for (name, voxels), (grid, task) in itertools.product(SMALLEST_LESIONS.items(), TASKS.items()):
        scan = random_case(1)[0]
        mask = np.zeros(scan.shape, np.uint8)
        mask[tuple(np.transpose(voxels))] = 1
        yield f"smallest-{name}-{grid}", SyntheticLesion(scan, mask, (1.2, 1.1, 2), task)


def run_pyradiomics(scans, mask, spacing, preset, resampled_spacing=None):
    """Return its features for arrays in LPS order, with the largest component selected by SciPy."""
    components, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    region = (components == np.bincount(components[components > 0]).argmax()).astype(np.uint8)
    resampling = {"resampledPixelSpacing": resampled_spacing and [resampled_spacing] * 3}
    extraction = Pyradiomics().extract_arrays(
        {sequence: scan.T for sequence, scan in scans.items()},
        region.T,
        np.float32(spacing[::-1]).tolist(),
        {"normalize": True} | resampling | SETTINGS[preset],
    )
    return extraction.features


def read_stored_features():
    with STORED_FEATURES.open(newline="") as file:
        rows = {row.pop("lesion"): row for row in csv.DictReader(file)}
    return {lesion_id: {name: float(text) for name, text in row.items()} for lesion_id, row in rows.items()}


def write_stored_features():
    rows = [
        {"lesion": lesion_id} | {name: f"{value:.12g}" for name, value in lesion.run_pyradiomics().items()}
        for lesion_id, lesion in generate_lesions()
    ]
    with STORED_FEATURES.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    write_stored_features()
