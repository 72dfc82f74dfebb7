"""Time the commands that work on models and their probabilities, on a cohort and on ten times as much.

The members are the three folds of the two small stock models, with their probabilities on real scans.
"""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from commands import TASK, labelled_cases, repeat, row
from table import DATA, Row, print_table, seconds_of

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.inference import ensemble, export_pipeline, fit, predict
from nnunet_ext.submission import submit_container

ENSEMBLE_COUNTS, FIT_COUNTS = (2, 20), (12, 120)
LABELS, REGIONS = sorted(DATA.glob("models/*/*__3d_fullres"))
MEMBERS = ((LABELS, 0), (LABELS, 1), (REGIONS, 0))


def copy_description(model: Path, folder: Path) -> Path:
    for name in ("plans.json", "dataset.json"):
        shutil.copyfile(model / name, folder / name)
    return folder


def time_ensemble(raw: Path, work: Path) -> Iterator[Row]:
    """Stock's merge takes only its own files, and only members with the same labels."""
    case = min(raw.glob("labelsTr/*")).name.removesuffix(".nii.gz")
    scan = repeat(
        [{f"{{}}_000{n}.nii.gz": raw / f"imagesTr/{case}_000{n}.nii.gz" for n in range(4)}], 1, work / "scan"
    )
    saved = [work / f"stock{fold}" for fold in (0, 1)]
    for fold, folder in enumerate(saved):
        options = ("-f", fold, "-device", "cpu", "--disable_tta", "--save_probabilities")
        seconds_of("nnUNetv2_predict_from_modelfolder", "-i", scan, "-o", folder, "-m", LABELS, *options)
    for count in ENSEMBLE_COUNTS:
        here, folders = work / str(count), []
        for number, folder in enumerate([*saved, saved[0]]):
            files = {"{}" + "".join(path.suffixes): path for path in folder.glob("BraTS*")}
            folders.append(copy_description(LABELS, repeat([files], count, here / f"member{number}")))
        yield row(
            f"three stock folders of {count} cases",
            ["ensemble", *folders, "-o", here / "a"],
            partial(ensemble, folders, here / "b"),
            ["nnUNetv2_ensemble", "-i", *folders, "-o", here / "merged", "-np", 2],
        )


def as_trained(model: Path, fold: int, predictions: Path, count: int, folder: Path) -> Path:
    """A model's folder with these predictions for its validation."""
    groups = [
        {"{}.nii.gz": mask, "probabilities/{}.nii.gz": predictions / "probabilities" / mask.name}
        for mask in sorted(predictions.glob("*.nii.gz"))
    ]
    validation = repeat(groups, count, folder / "fold_0" / "validation")
    (validation / "summary.json").touch()
    shutil.copy(predictions / "probabilities" / "dataset.json", validation / "probabilities")
    shutil.copy(model / f"fold_{fold}" / "checkpoint_final.pth", validation.parent)
    return copy_description(model, folder)


def time_fit(raw: Path, work: Path) -> Iterator[Row]:
    predictions = [
        predict(
            raw / "imagesTr", work / str(number), model, folds=[fold], mirrors=0, probabilities=True
        ).folder
        for number, (model, fold) in enumerate(MEMBERS)
    ]
    for count in FIT_COUNTS:
        here = work / f"fit{count}"
        scans = repeat(labelled_cases(raw), count, here / "scans")
        models = [
            as_trained(*member, folder, count, here / f"model{folder.name}")
            for member, folder in zip(MEMBERS, predictions, strict=True)
        ]
        yield row(
            f"three members, {count} cases",
            ["fit", "-m", *models, "-o", here / "a", "--images", scans],
            partial(fit, models, here / "b", images=scans),
        )


def time_packaging(work: Path) -> Iterator[Row]:
    for count in (1, 10):
        models, pipeline = [LABELS] * count, work / f"pipeline{count}"
        yield row(
            f"{2 * count} small networks",
            ["export", "-m", *models, "-o", pipeline],
            partial(export_pipeline, models, work / "exported"),
        )
        yield row(
            f"{2 * count} small networks",
            ["submit", "container", pipeline, "-o", work / f"a{count}"],
            partial(submit_container, pipeline, work / "container"),
        )


def measure() -> Iterator[Row]:
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        raw = convert(DATA / "native", 1, task=TASK, workdir=work).folder
        yield from time_ensemble(raw, work / "ensemble")
        yield from time_fit(raw, work / "fit")
        yield from time_packaging(work / "packaging")


if __name__ == "__main__":
    print_table(measure())
