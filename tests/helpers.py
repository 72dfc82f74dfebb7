"""Small inputs, written and read with nibabel alone, so that they are independent of the code under test."""

import itertools
import json
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations

LPS = np.array([[-1.0, 0, 0, 0], [0, -1, 0, 239], [0, 0, 1, 0], [0, 0, 0, 1]])
SHAPE = (20, 24, 16)
NAMES_2023 = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")
NAMES_2021 = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
ORIENTATIONS = [
    np.array(list(zip(axes, flips, strict=True)))
    for axes in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]


def gli(number, timepoint=0):
    return f"BraTS-GLI-{number:05d}-{timepoint:03d}"


def save(path, data, affine=LPS, orientation=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(data, affine)
    nibabel.save(image if orientation is None else image.as_reoriented(orientation), path)
    return path


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def load_as_lps(path):
    image = nibabel.load(path)
    turn = orientations.ornt_transform(
        orientations.io_orientation(image.affine), orientations.axcodes2ornt("LPS")
    )
    return np.asarray(image.as_reoriented(turn).dataobj)


def load_json(path):
    return json.loads(Path(path).read_text())


def save_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return path


def tumour(netc=1, snfh=2, et=3, shape=SHAPE):
    """Three nested boxes, off centre along every axis."""
    mask = np.zeros(shape, np.uint8)
    mask[2:12, 3:15, 1:9] = snfh
    mask[3:9, 4:11, 2:7] = et
    mask[4:7, 6:9, 3:5] = netc
    return mask


def scan(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(1, 1000, shape).astype(np.int16)


def save_case(folder, case, names=NAMES_2023, mask=None, ending=".nii.gz", **geometry):
    """Write one case, with a mask if it is given. Returns the paths, images first."""
    seed = list(case.encode())
    volumes = [scan([*seed, index]) for index in range(len(names) - 1)] + ([] if mask is None else [mask])
    return [
        save(Path(folder, case, f"{case}{name}{ending}"), data, **geometry)
        for name, data in zip(names, volumes, strict=False)
    ]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
