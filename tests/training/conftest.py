"""Three tiny data sets, planned and preprocessed by stock nnU-Net, and trainers found by its own search."""

import multiprocessing
import shutil
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import gli, load, load_json, save, save_json
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from training_helpers import (
    CPU,
    LABELS,
    MULTI_ENCODER,
    ONE_SEQUENCE,
    PATCH,
    REORDERED_REGIONS,
    REORDERING,
    TINY,
)

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task
from nnunet_ext.trainers import configure, environment


def _variant(original, name, channels, **description):
    folder = original.with_name(name)
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*_000?.nii.gz"))
    for new, old in enumerate(channels):
        for path in original.glob(f"imagesTr/*_000{old}.nii.gz"):
            shutil.copy(path, folder / "imagesTr" / path.name.replace(f"_000{old}", f"_000{new}"))
    save_json(folder / "dataset.json", load_json(original / "dataset.json") | description)
    return folder


@pytest.fixture(scope="session")
def workdir(tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    for number in range(5):
        write_phantom(work / "scans", gli(number), get_task("brats2023-gli"), number, (24, 32, 20))
    original = convert(work / "scans", LABELS, workdir=work).folder
    _variant(
        original,
        "Dataset002_Regions",
        REORDERING,
        channel_names={"0": "FLAIR", "1": "T2", "2": "T1", "3": "T1Gd"},
        labels={"background": 0, "whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": 3},
        regions_class_order=[2, 1, 3],
    )
    single = _variant(
        original, "Dataset003_Single", [1], channel_names={"0": "T1c"}, labels={"background": 0, "GTV": 1}
    )
    for path in single.glob("labelsTr/*"):
        save(path, (load(path) > 0).astype(np.uint8), np.diag([-160 / 24, -160 / 24, 160 / 24, 1]))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(work).items():
            patch.setenv(name, value)
        # Each worker that nnU-Net spawns would spend seconds on importing torch.
        patch.setattr(multiprocessing, "get_context", lambda _: SimpleNamespace(Pool=ThreadPool))
        patch.setattr("nnunetv2.utilities.utils.Pool", ThreadPool)
        datasets = [LABELS, REORDERED_REGIONS, ONE_SEQUENCE]
        for dataset in datasets:
            extractor = planning.DatasetFingerprintExtractor(dataset, 1)
            extractor.num_foreground_voxels_for_intensitystats = 10_000  # in place of a hundred million
            extractor.run()
        planning.plan_experiments(datasets)
        planning.preprocess(datasets, configurations=["3d_fullres"], num_processes=[1])
        planning.preprocess([LABELS], configurations=["2d"], num_processes=[1])
        planning.plan_experiments([LABELS], "nnUNetPlannerResEncM")
    return work


@pytest.fixture
def variables(workdir, tmp_path, monkeypatch):
    values = environment(workdir) | {"nnUNet_results": str(tmp_path / "results"), "nnUNet_n_proc_DA": "0"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    return values | {"nnUNet_def_n_proc": "1"}


@pytest.fixture
def make_trainer(variables, monkeypatch):
    """Without `configuration`, a tiny one is made from `settings`."""
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda *_: None)  # a second an epoch

    def make(
        name=MULTI_ENCODER,
        dataset=LABELS,
        *,
        configuration=None,
        resume=False,
        plans="nnUNetPlans",
        pretrained=None,
        **settings,
    ):
        if configuration is None:
            configuration = settings.pop("called", "tiny")
            sizes = {
                "patch_size": settings.pop("patch_size", PATCH),
                "batch_size": settings.pop("batch_size", None),
            }
            configure(dataset, configuration, plans=plans, **sizes, settings=TINY | settings)
        trainer = get_trainer_from_args(str(dataset), configuration, 0, name, plans, resume, CPU)
        maybe_load_checkpoint(trainer, resume, False, pretrained and str(pretrained))
        return trainer

    return make
