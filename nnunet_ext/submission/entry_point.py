"""What a challenge's container runs. One missing mask voids the whole run, so every case gets one."""

import argparse
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from nnunet_ext.cases import Case
from nnunet_ext.errors import InputError, exiting_plainly
from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.tasks import Task, known_patient
from nnunet_ext.volumes import Volume, read_grid, volume_from_array, write_volume

if TYPE_CHECKING:
    from nnunet_ext.inference import Predictor

log = logging.getLogger(__name__)

# Most BraTS scans lie on this atlas's grid.
SRI24_SHAPE, SRI24_AFFINE = (240, 240, 155), [[-1, 0, 0, 0], [0, -1, 0, 239], [0, 0, 1, 0], [0, 0, 0, 1]]


def main(pipeline: Path, mirrors: int, arguments: Sequence[str] | None = None) -> None:
    """Serves MLCube's `infer --data_path=... --output_path=...`, and the later call without arguments."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data_path", type=Path, default=Path("/input"))
    parser.add_argument("--output_path", type=Path, default=Path("/output"))
    paths = parser.parse_known_args(arguments)[0]  # the weights and settings are in the image
    logging.basicConfig(format="%(message)s")
    with exiting_plainly(), TemporaryDirectory() as scratch:
        # The caller's user may have no name and no home, and torch and Triton keep caches there.
        os.environ.update(HOME=scratch, USER="brats", TORCHINDUCTOR_CACHE_DIR=scratch)
        _segment(paths.data_path, paths.output_path, Path(scratch, "results"), pipeline, mirrors)


def _segment(source: Path, output: Path, scratch: Path, pipeline: Path, mirrors: int) -> None:
    from nnunet_ext.inference import Predictor, predict

    named = {entry.name for entry in source.iterdir() if known_patient(entry.name)}
    try:
        has_failures = bool(predict(source, scratch, pipeline, mirrors=mirrors).problems)
    except InputError:
        raise  # the pipeline is at fault, and empty masks would hide that
    except Exception:
        log.exception("Prediction broke off.")
        has_failures = True
    done = set()
    for mask in scratch.glob("[!.]*.nii.gz"):
        with write_atomically(output / mask.name) as copy:
            shutil.copyfile(mask, copy)
        done.add(mask.name.removesuffix(".nii.gz"))

    left: dict[str, Case] = {}
    if has_failures or named - done:
        # A doubtful mask scores better than an empty one, so these are tried again with fewer demands.
        lenient = Predictor(pipeline, mirrors=mirrors, precision="float32", resample=True, allow_skull=True)
        cases = {name: Case(name, ()) for name in named} | {c.id: c for c in lenient.find_cases(source)}
        left = {name: cases[name] for name in sorted(cases.keys() - done)}
        if _try_again(lenient, left.values(), output) == len(cases):
            raise SystemExit("error: every case crashed, so this machine cannot run the pipeline.")
    print(f"Masks written to {output}: {len(done) + len(left):,}.")


def _try_again(predictor: "Predictor", cases: Iterable[Case], output: Path) -> int:
    """Returns how many failed through no fault of their input."""
    crashes = 0
    for case in cases:
        try:
            if not case.files:
                raise InputError.at(case.id, "holds no scans", "Check the input")
            mask = predictor.predict_case(case).mask
            log.warning("%s needed a second attempt, in float32 and with fewer checks.", case.id)
        except Exception as error:
            crashes += not isinstance(error, InputError)
            log.error("%s\n!!! FAILED: %s. Its mask is EMPTY. !!!", error, case.id)
            mask = _empty_mask(case, predictor.task)
        write_volume(output / f"{case.id}.nii.gz", mask)
    return crashes


def _empty_mask(case: Case, task: Task) -> Volume:
    for file in case.files:
        with suppress(InputError):
            grid = read_grid(file.path, len(file.sequences))
            return Volume(np.zeros(grid.shape, np.uint8), grid)
    shape = (task.challenge and task.challenge.shape) or SRI24_SHAPE
    return volume_from_array(np.zeros(shape, np.uint8), SRI24_AFFINE, case.id)
