"""Whole prediction commands beside stock nnU-Net's, for the ensemble paper's three networks.

On a GPU they have their full size and five folds. On a CPU they are narrow, with one fold and coarser scans.
The weights are random, which changes no pass's cost.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from commands import row
from nnunetv2.run.run_training import get_trainer_from_args
from scipy import ndimage
from table import DATA, Row, cost_of, print_table, seconds_of

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.inference import predict
from nnunet_ext.storage import write_json
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task
from nnunet_ext.trainers import configure, environment

TRAINERS = ("nnUNetTrainerFast", "nnUNetTrainerMedNeXt", "nnUNetTrainerSwinUNETR")
FINER = 10 ** (1 / 3)
ON_GPU = torch.cuda.is_available()
# Either way, a head takes eight tiles, as in BraTS.
CASES, FOLDS, WIDTH, PATCH, SHAPE = (
    (2, 5, 1, 128, (186, 226, 186)) if ON_GPU else (2, 1, 0.25, 64, (94, 112, 94))
)


def _untrained_model(name: str) -> Path:
    with contextlib.redirect_stdout(sys.stderr):
        trainer = get_trainer_from_args("1", "timed", 0, name, device=torch.device("cpu"))
        trainer.initialize()
    folder = Path(trainer.output_folder_base)
    write_json(folder / "plans.json", trainer.plans_manager.plans)
    write_json(folder / "dataset.json", trainer.dataset_json)
    checkpoint = {
        "network_weights": trainer.bare_network.state_dict(),
        "trainer_name": name,
        "init_args": {"configuration": "timed"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    for fold in range(FOLDS):
        (folder / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def _seconds_between_masks(folder: Path) -> float:
    """A case's cost without the command's start."""
    times = [path.stat().st_mtime for path in folder.glob("*.nii.gz")]
    return (max(times) - min(times)) / (len(times) - 1)


def _with_finer_voxels(scans: Path, folder: Path) -> Path:
    """The same head in voxels of under 0.5 mm, as some scanners give it, which are ten times as many."""
    folder.mkdir()
    for path in scans.glob("*.nii.gz"):
        image = nibabel.load(path)
        voxels = ndimage.zoom(image.get_fdata(dtype=np.float32), FINER, np.int16, order=1)
        nibabel.save(
            nibabel.Nifti1Image(voxels, image.affine @ np.diag([*[1 / FINER] * 3, 1])), folder / path.name
        )
    return folder


def _on_a_real_scan(work: Path) -> Iterator[Row]:
    """A small trained U-Net with one fold."""
    (model,) = DATA.glob("models/Dataset902*/*")
    usual = convert(DATA / "native" / "brats2023_gli", 2, workdir=work).folder / "imagesTr"
    for what, scans, counts in (
        ("one real scan", usual, (8, 2)),
        ("it in ten times the voxels", _with_finer_voxels(usual, work / "fine"), (0,)),
    ):
        options = ("-i", scans, "-o", work / what, "-m", model, "-f", 0, "-device", "cpu")
        peer = seconds_of("nnUNetv2_predict_from_modelfolder", *options, *["--disable_tta"] * (0 in counts))
        for mirrors in counts:
            command = ["predict", scans, "-o", work / f"command{mirrors}", "-m", model, "--mirrors", mirrors]
            function = partial(predict, scans, work / f"function{mirrors}", model, mirrors=mirrors)
            yield row(f"a small U-Net with {mirrors} mirrors on {what}", command, function)._replace(
                peer=peer
            )
    for source, members in (
        ("native/brats2023_gli", 1),
        ("native/brats2023_gli", 5),
        ("native/brats2018", 1),
        ("native", 1),
    ):
        output = work / f"memory{members}{Path(source).name}"
        _, memory = cost_of(
            "nnunet-ext", "predict", DATA / source, "-o", output, "--mirrors", 0, "-m", *[model] * members
        )
        cases = len(list(output.glob("*.nii.gz")))
        yield Row(f"Peak memory of `predict`. Cases: {cases}, members: {members}", memory, unit="MB")


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ.update(environment(work))
        for number in range(CASES):
            write_phantom(
                work / "cases", f"BraTS-GLI-{number:05d}-000", get_task("brats2023-gli"), number, SHAPE
            )
        scans = convert(work / "cases", 1, workdir=work).folder / "imagesTr"
        seconds_of("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-npfp", 1, "-np", 1)
        yield row("which reads no data", ["env", work], partial(environment, work))
        configuring = ["configure", 1, "timed", "--patch-size", *[PATCH] * 3, "--width", WIDTH]
        settings = {"patch_size": [PATCH] * 3, "settings": {"width": WIDTH}}
        yield row("which reads only the plans", configuring, partial(configure, 1, "timed", **settings))
        models = list(map(_untrained_model, TRAINERS))

        outputs, device = [work / name for name in TRAINERS], "cuda" if ON_GPU else "cpu"
        options = ("-i", scans, "-f", *range(FOLDS), "-device", device, "--save_probabilities")
        predicting = sum(
            seconds_of("nnUNetv2_predict_from_modelfolder", "-m", model, "-o", output, *options)
            for model, output in zip(models, outputs, strict=True)
        )
        merging = seconds_of("nnUNetv2_ensemble", "-i", *outputs, "-o", work / "merged", "-np", CASES)

        # The merge is left out of stock's time for a case, since its start cannot be told apart.
        per_case = sum(map(_seconds_between_masks, outputs))
        members = f"{3 * FOLDS} {'models on a GPU' if ON_GPU else 'narrow models on a CPU'}"
        for mirrors, target in ((8, 5), (2, 15)):
            output, what = work / "ours", f"`predict --mirrors {mirrors}`, {members}"
            whole = seconds_of(
                "nnunet-ext", "predict", scans, "-o", output, "-m", *models, "--mirrors", mirrors
            )
            yield Row(
                f"{what}, a case",
                _seconds_between_masks(output),
                per_case,
                least_ratio=target if ON_GPU else 2,
            )
            yield Row(f"{what}, whole command for {CASES} cases", whole, predicting + merging, least_ratio=2)
            shutil.rmtree(output)
        if DATA.is_dir() and not ON_GPU:
            yield from _on_a_real_scan(work)


if __name__ == "__main__":
    print_table(measure())
