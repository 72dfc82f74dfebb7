"""Loading a case, and finding everything that is wrong with it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from nnunet_ext.alignment import (
    extend_grid,
    finest_grid,
    majority_grid,
    normalize_grid,
    pad_cropped_mask,
    resampled,
)
from nnunet_ext.cases.case import Case
from nnunet_ext.dataset_json import IGNORE_LABEL
from nnunet_ext.errors import InputError, Problem
from nnunet_ext.labels import Numbering, read_mask
from nnunet_ext.morphology import bounding_box
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Grid, Volume, is_nifti_gz, read_frames

# Skull stripping clips the edges of some tumours, but never this share of one.
MAX_SHARE_OUTSIDE = 1 / 3
# The key of the mask among a case's volumes. No sequence's name has a space.
_MASK = "the mask"


@dataclass(frozen=True)
class CheckedCase:
    """A sound case, with all its volumes on one grid."""

    images: dict[str, Volume]
    mask: Volume | None
    unchanged_files: dict[str, Path]
    """The sequences whose `.nii.gz` files already are exactly that."""
    stored_grid: Grid
    """That grid under its file's own header, without any repair of rounding errors."""


class _Findings(list[Problem]):
    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend([problem for problem in error.problems if problem not in self])


def load_case(
    case: Case,
    task: Task,
    numbering: Numbering | None = None,
    *,
    optional_sequences: Collection[str] = (),
    resample: bool = False,
    normalize: bool = True,
) -> CheckedCase:
    """Load and validate the sequences of `task`. Raises one InputError with all of the case's problems.

    With `numbering`, the case's mask is loaded too, in the label numbers of `task`. Those of the sequences
    that are in `optional_sequences` may be absent. Without `normalize`, the grid stays as it is stored,
    which suits measurements but not nnU-Net.
    """
    findings, frames = _Findings(), cache(read_frames)
    absent = set(optional_sequences) - case.sequences
    stored: dict[str, Volume] = {}
    for sequence in (name for name in task.sequences if name not in absent):
        with findings.noting():
            file = case.image(sequence)
            image = frames(file.path, len(file.sequences))[file.sequences.index(sequence)]
            stored[sequence] = _with_content(image, sequence)
    with findings.noting():
        if numbering and (mask_file := case.mask()):
            mask = read_mask(mask_file.path, numbering, task)
            if stored:
                mask = pad_cropped_mask(mask, majority_grid(list(stored.values())))
            stored[_MASK] = mask
    return _checked(stored, findings, resample, normalize, task.labels.get(IGNORE_LABEL))


def check_images(images: Mapping[str, Volume], *, resample: bool = False) -> CheckedCase:
    """As `load_case`, for sequences that are in memory."""
    stored = {name: _with_content(image, name) for name, image in images.items()}
    return _checked(stored, _Findings(), resample)


def _checked(
    stored: Mapping[str, Volume],
    findings: _Findings,
    resample: bool,
    normalize: bool = True,
    ignore_label: int | None = None,
) -> CheckedCase:
    images: dict[str, Volume] = {}
    if stored:
        with findings.noting():
            images, stored_grid = _on_one_grid(stored, findings, resample, normalize)
    mask = images.pop(_MASK, None)
    paths = {name: volume.grid.path for name, volume in stored.items()}
    findings.extend(_repeated_images(images, paths))
    if mask:
        findings.extend(_misplaced_mask(mask, ignore_label, images, paths))
    if findings:
        raise InputError(*findings)
    unchanged = [name for name, image in images.items() if stored[name].grid.is_stored_as(image.grid)]
    files = {name: paths[name] for name in unchanged if is_nifti_gz(paths[name])}
    return CheckedCase(images, mask, files, stored_grid)


def _with_content(image: Volume, sequence: str) -> Volume:
    lowest, highest = image.data.min(), image.data.max()
    if not np.isfinite([lowest, highest]).all():
        cause = f"holds {np.count_nonzero(~np.isfinite(image.data)):,} NaN or infinite voxels"
        raise InputError.at(image.grid.path, cause, "Export it again, with 0 outside the brain")
    if lowest == highest:
        raise InputError.at(image.grid.path, f"is blank (all {lowest:g})", f"Supply the real {sequence} scan")
    return image


def _choose_resampling_grid(stored: Mapping[str, Volume]) -> Grid:
    """Prefer the mask's grid, on which no label is interpolated, but never crop the images to it."""
    images = [volume for name, volume in stored.items() if name != _MASK]
    if _MASK not in stored:
        return finest_grid(images)
    mask = stored[_MASK]
    for image in images:
        with suppress(InputError):
            padded = pad_cropped_mask(mask, image.grid)
            image.on(padded.grid)
            return padded.grid
    finest = min(images, key=lambda image: image.grid.voxel_mm3, default=None)
    return extend_grid(mask.grid, finest) if finest else mask.grid


def _on_one_grid(
    stored: Mapping[str, Volume], findings: _Findings, resample: bool, normalize: bool
) -> tuple[dict[str, Volume], Grid]:
    shared = _choose_resampling_grid(stored) if resample else majority_grid(list(stored.values()))
    target = normalize_grid(shared, resample=resample) if normalize else shared
    keeps_voxels = target.shape == shared.shape and np.allclose(target.affine, shared.affine, atol=0.05)

    def placed(name: str, volume: Volume) -> Volume:
        try:
            if keeps_voxels:
                return Volume(volume.on(shared).data, target)
        except InputError as error:
            if not normalize:  # the commands that measure have no --resample
                raise
            if not resample:
                remedy = "If they are aligned in the world, pass --resample. If not, register them with ANTs"
                raise InputError(*(replace(problem, remedy=remedy) for problem in error.problems)) from None
        return _resampled_with_overlap(volume, target, is_mask=name == _MASK)

    result = {}
    for name, volume in stored.items():
        with findings.noting():
            result[name] = placed(name, volume)
    return result, shared if keeps_voxels else target


def _resampled_with_overlap(volume: Volume, target: Grid, *, is_mask: bool) -> Volume:
    result = resampled(volume, target, is_mask=is_mask)
    before, after = (np.count_nonzero(v.data) * v.grid.voxel_mm3 for v in (volume, result))
    if after < min(before, result.data.size * target.voxel_mm3) / 2:
        cause = f"lies mostly outside {target.path}, so they are not aligned in the world"
        raise InputError.at(volume.grid.path, cause, "Register them, for example with ANTs")
    return result


def _repeated_images(images: Mapping[str, Volume], paths: Mapping[str, Path]) -> Iterator[Problem]:
    names = list(images)
    for index, name in enumerate(names):
        for other in names[:index]:
            first, second = images[other].data, images[name].data
            # A sparse sample tells nearly all pairs apart at once.
            if np.array_equal(first[::8, ::8, ::8], second[::8, ::8, ::8]) and np.array_equal(first, second):
                cause = f"is the same image as the {other}, {paths[other]}"
                yield Problem(paths[name], cause, f"Supply the real {name} scan")
                break


def _misplaced_mask(
    mask: Volume, ignore_label: int | None, images: Mapping[str, Volume], paths: Mapping[str, Path]
) -> Iterator[Problem]:
    """A mask whose voxels were flipped or moved under an unchanged header often leaves the brain."""
    box = bounding_box(mask.data)
    tumour = mask.data[box] != 0
    if ignore_label:
        tumour &= mask.data[box] != ignore_label
    if images and tumour.any():
        share = np.all([image.data[box][tumour] == 0 for image in images.values()], axis=0).mean()
        if share > MAX_SHARE_OUTSIDE:
            cause = f"has {share:.0%} of its tumour where every image is 0"
            yield Problem(paths[_MASK], cause, "Check that it is this case's mask, and is not flipped")
