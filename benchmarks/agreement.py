"""The masks of `predict` beside those of `nnUNetv2_predict`, from small trained models on real scans.

Each figure is the Dice between the two masks, in the case and region where it is lowest. Stock's masks take
25 minutes and are not timed, so they are kept under `build/` for the next run.
"""

import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage
from table import DATA, Row, print_table, seconds_of

from nnunet_ext.cohorts import find_cases

SEQUENCES, REGIONS = ("t1n", "t1c", "t2w", "t2f"), ((1, 2, 3), (1, 3), (3,))
THICK_VOXEL_MM = np.array([0.9, 1.1, 4.0])
STOCK_MASKS = Path(__file__).parents[1] / "build" / f"masks-of-nnunet-{metadata.version('nnunetv2')}"


def dice_between(first: Path, second: Path) -> list[float]:
    scores = []
    for path in first.glob("*.nii.gz"):
        masks = [np.asarray(nibabel.load(folder / path.name).dataobj) for folder in (first, second)]
        for region in REGIONS:
            one, other = (np.isin(mask, region) for mask in masks)
            scores.append(2 * np.sum(one & other) / (one.sum() + other.sum()) if (one | other).any() else 1)
    return scores


def write_inputs(work: Path) -> None:
    """All cases, the first alone, and the first with thick slices, under the names that nnU-Net takes."""
    cases = find_cases(DATA / "native")
    for folder in ("all", "one", "thick"):
        (work / folder).mkdir(parents=True, exist_ok=True)
    for case in cases:
        for channel, sequence in enumerate(SEQUENCES):
            path = shutil.copyfile(
                case.image(sequence).path, work / "all" / f"{case.id}_{channel:04d}.nii.gz"
            )
            if case is cases[0]:
                shutil.copy(path, work / "one")
                image = nibabel.load(path)
                voxels = ndimage.zoom(image.get_fdata(dtype=np.float32), 1 / THICK_VOXEL_MM, order=1)
                thick = nibabel.Nifti1Image(voxels, image.affine @ np.diag([*THICK_VOXEL_MM, 1]))
                nibabel.save(thick, work / "thick" / path.name)


def predicted(scans: Path, model: Path, mirrors: int, precision: str, output: Path) -> Path:
    options = ("--mirrors", mirrors, "--precision", precision)
    seconds_of("nnunet-ext", "predict", scans, "-o", output, "-m", model, *options)
    return output


def measure() -> Iterator[Row]:
    labels, regions = sorted(DATA.glob("models/*/*__3d_fullres"))
    comparisons = {
        "label model with two folds, all cases": ("all", labels, 0),
        "region model, all cases": ("all", regions, 0),
        "region model, one case with 8 mirrors": ("one", regions, 8),
        "region model, one case with 4 mm slices": ("thick", regions, 0),
    }
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_inputs(work)
        for what, (scans, model, mirrors) in comparisons.items():
            stock, folds = STOCK_MASKS / what, [path.name[-1] for path in model.glob("fold_*")]
            options = ("-device", "cpu", "-npp", 1, "-nps", 1, "-f", *folds)
            options += () if mirrors else ("--disable_tta",)
            paths = ("-i", work / scans, "-o", stock, "-m", model, "--continue_prediction")
            seconds_of("nnUNetv2_predict_from_modelfolder", *paths, *options)
            for precision, least in (("float32", 0.999), ("auto", 0.99)):
                ours = predicted(work / scans, model, mirrors, precision, work / f"{precision} {what}")
                yield Row(
                    f"Dice with stock, `{precision}`, {what}",
                    min(dice_between(ours, stock)),
                    unit="",
                    least=least,
                )
        masks = (predicted(work / "all", labels, mirrors, "auto", work / str(mirrors)) for mirrors in (2, 8))
        yield Row(
            "Mean Dice between 2 and 8 mirrors, label model",
            np.mean(dice_between(*masks)),
            unit="",
            least=0.97,
        )


if __name__ == "__main__":
    print_table(measure())
