"""Pictures of a case's reference and prediction over its scan, in three planes."""

import io
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import cycle
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageColor, ImageDraw

from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.morphology import bounding_box
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume

# Okabe and Ito's colours, which stay apart under all common forms of colour blindness.
PALETTE = ("#d55e00", "#56b4e9", "#f0e442", "#009e73", "#cc79a7", "#0072b2", "#e69f00")
# On axes that run right, anterior and superior: the one that a plane cuts, and what lies to its left,
# right, top and bottom. The patient's right is on the left, as radiologists read scans.
PLANES = {"Axial": (2, "RLAP"), "Coronal": (1, "RLSI"), "Sagittal": (0, "APSI")}
HEIGHT = 320


@dataclass(frozen=True)
class View:
    plane: str
    sides: str
    aspect: float
    """Width over height, in mm."""
    reference: str
    prediction: str
    """Both are PNG files as data URLs."""


def tissue_colours(task: Task) -> dict[str, str]:
    return dict(zip(task.labels, cycle(PALETTE)))


def shown_sequence(sequences: Sequence[str]) -> str:
    """FLAIR shows the whole tumour best."""
    return "t2f" if "t2f" in sequences else sequences[0]


def three_views(image: Volume, reference: Volume, prediction: Volume, task: Task) -> list[View]:
    """Cut through the slices in which the masks disagree most."""
    cuts = _cuts(image, [reference, prediction], task)
    return [View(plane, PLANES[plane][1], aspect, *map(_data_url, pair)) for plane, aspect, pair in cuts]


def write_overlay(path: Path, image: Volume, mask: Volume, task: Task) -> None:
    """One picture: the three slices with the most tumour, and each tissue's name in its colour."""
    cuts = [p.resize((round(HEIGHT * aspect), HEIGHT)) for _, aspect, (p,) in _cuts(image, [mask], task)]
    picture, left = Image.new("RGB", (sum(cut.width for cut in cuts), HEIGHT)), 0
    draw = ImageDraw.Draw(picture)
    for cut, (_, sides) in zip(cuts, PLANES.values(), strict=True):
        picture.paste(cut, (left, 0))
        draw.text((left + 4, HEIGHT // 2), sides[0])
        left += cut.width
    for line, (tissue, colour) in enumerate(tissue_colours(task).items()):
        draw.text((4, 4 + 12 * line), tissue, colour)
    with write_atomically(path) as scratch:
        picture.save(scratch, "PNG")


def _cuts(
    image: Volume, masks: Sequence[Volume], task: Task
) -> Iterator[tuple[str, float, list[Image.Image]]]:
    """Each plane's name, its width over its height in mm, and its picture with each mask."""
    grid = masks[0].grid
    turn = orientations.io_orientation(grid.affine)
    volumes = [orientations.apply_orientation(volume.on(grid).data, turn) for volume in (image, *masks)]
    spacing = grid.spacing[np.argsort(turn[:, 0])]
    head = bounding_box(reduce(np.logical_or, volumes))
    if not volumes[0][head].size:
        return
    scan, *labels = (volume[head] for volume in volumes)
    differing = labels[0] != labels[-1]
    telling = differing if differing.any() else labels[0] != 0
    darkest, brightest = np.nanpercentile(scan[::2, ::2, ::2], [0.5, 99.9])

    colours = np.zeros((256, 3))
    for tissue, colour in tissue_colours(task).items():
        colours[task.labels[tissue]] = ImageColor.getrgb(colour)
    for plane, (axis, _) in PLANES.items():
        across, up = (other for other in range(3) if other != axis)
        index = telling.sum(axis=(across, up)).argmax() if telling.any() else scan.shape[axis] // 2
        grey, *planes = (volume.take(index, axis).T[::-1, ::-1] for volume in (scan, *labels))
        grey = np.nan_to_num(np.clip((grey - darkest) / (brightest - darkest or 1), 0, 1))[..., None] * 255
        pixels = (np.where(cut[..., None] != 0, 0.35 * grey + 0.65 * colours[cut], grey) for cut in planes)
        aspect = scan.shape[across] * spacing[across] / (scan.shape[up] * spacing[up])
        yield plane, float(aspect), [Image.fromarray(picture.astype(np.uint8)) for picture in pixels]


def _data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
