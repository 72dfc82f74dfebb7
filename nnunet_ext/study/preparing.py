"""The steps before training. Each starts afresh, so that a killed one leaves nothing to mend."""

from pathlib import Path
from typing import Any

from nnunet_ext import dataset_conversion
from nnunet_ext.batch import worker_count
from nnunet_ext.errors import InputError, Problem
from nnunet_ext.folds import SPLITS, nnunet_splits
from nnunet_ext.io.atomic import remove_path, replace_directory, reserve_temporary_path
from nnunet_ext.postprocessing.subtypes import Preset
from nnunet_ext.storage import StoredRecord, read_json, write_json
from nnunet_ext.study import layout
from nnunet_ext.study.outputs import move
from nnunet_ext.tasks import Task
from nnunet_ext.workspace import Workspace

# Each of nnU-Net's processes takes as long to start as this much of scans takes to preprocess.
BYTES_A_PROCESS = 25_000_000
# nnU-Net draws 100 million for each channel, which takes gigabytes, for statistics that only CT is scaled by.
INTENSITY_SAMPLES = 2_000_000


class Overlap(StoredRecord):
    """What became of an external cohort."""

    left_out: dict[str, str] = {}
    """Why each case was, if any others remain."""


def convert_and_split(
    folder: Path,
    sources: list[str],
    task: dict[str, Any] | None,
    regions: bool,
    test_fraction: float,
    preset: Preset,
) -> list[Problem]:
    with reserve_temporary_path(folder / "workspace") as workdir:
        converted = dataset_conversion.convert(
            sources, layout.DATASET_ID, task=Task(**task) if task else None, regions=regions, workdir=workdir
        )
        for warning in converted.warnings:
            print("warning:", warning)
        divided = dataset_conversion.split(
            layout.DATASET_ID, test_fraction=test_fraction, preset=preset, workdir=workdir
        )
        print(f"As {converted.task.name}: folds of {[len(fold) for fold in divided.folds]} cases,", end=" ")
        print(f"and {len(divided.test_cases)} for testing.")
        # The same scans can be split otherwise by another release, or another scikit-learn.
        for used in folder.glob(f"nnUNet_results/*/*/{SPLITS}"):
            if read_json(used) != nnunet_splits(divided.folds):
                cause = "was trained on another split than these scans now get, so its scores would leak"
                raise InputError.at(used.parent, cause, "Restore the study's nnUNet_raw, or move this away")
        replace_directory(folder / layout.raw(converted.folder.name), converted.folder)
    return converted.problems + divided.problems


def convert_external(
    folder: Path, cohort: str, sources: list[str], task: dict[str, Any], dataset: str, exclusions: list[str]
) -> list[Problem]:
    remove_path(folder / layout.external(cohort))
    seen = [str(folder / layout.raw(dataset)), *exclusions]
    with reserve_temporary_path(folder / "workspace") as workdir:
        try:
            converted = dataset_conversion.convert(
                sources, layout.DATASET_ID, task=Task(**task), exclude_overlap=seen, workdir=workdir
            )
        except InputError as error:
            if not error.problems[0].cause.startswith("leaves no independent case"):
                raise
            write_json(folder / layout.overlap(cohort), Overlap())
            return []
        if any(converted.folder.glob("labelsT?/*")):
            move(converted.folder, folder / layout.external_scans(cohort))
    write_json(folder / layout.overlap(cohort), Overlap(left_out=converted.left_out))
    return converted.problems


def plan_and_preprocess(folder: Path, dataset: str) -> None:
    """What `nnUNetv2_plan_and_preprocess -c 3d_fullres` does."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as stock
    from submitit.helpers import environment_variables

    workspace = Workspace.locate(folder)
    remove_path(workspace.preprocessed / dataset)
    size = sum(path.stat().st_size for path in (workspace.raw / dataset).glob("imagesTr/*"))
    processes = min(worker_count(), 1 + size // BYTES_A_PROCESS)
    extractor = stock.DatasetFingerprintExtractor(layout.DATASET_ID, processes, verbose=False)
    extractor.num_foreground_voxels_for_intensitystats = INTENSITY_SAMPLES
    extractor.run()
    # Planning takes this for its number of threads, and fails on a 0 that was meant for training.
    with environment_variables(nnUNet_n_proc_DA=1):
        stock.plan_experiment_dataset(layout.DATASET_ID)
    stock.preprocess_dataset(layout.DATASET_ID, configurations=["3d_fullres"], num_processes=[processes])
