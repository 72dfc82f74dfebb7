"""A small synthetic data set that all xdist workers share."""

import os
import shutil

import pytest
import torch
from filelock import FileLock
from gpu_helpers import ON_GPU, run_command
from helpers import gli

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.devices import diagnose_cuda
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task
from nnunet_ext.trainers import environment

TRAINING_CASE_COUNT, TEST_CASE_COUNT, SHAPE = 10, 2, (64, 64, 56)
GPU_BYTES_PER_WORKER = 4 * 2**30


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    if not ON_GPU:
        return None
    if cause := diagnose_cuda():
        raise pytest.UsageError(f"These tests need a GPU, but {cause}.")
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    return max(min(len(os.sched_getaffinity(0)), gpu_bytes // GPU_BYTES_PER_WORKER), 1)


@pytest.fixture(scope="session")
def shared_workdir(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    workdir = (base if worker_id == "master" else base.parent) / "gpu"
    with FileLock(workdir.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not (workdir / "complete").exists():
            for index in range(TRAINING_CASE_COUNT + TEST_CASE_COUNT):
                directory = workdir / ("training" if index < TRAINING_CASE_COUNT else "test")
                write_phantom(directory, gli(index), get_task("brats2023-gli"), index, SHAPE)
            convert(workdir / "training", 1, workdir=workdir)
            convert(workdir / "test", 2, workdir=workdir)
            for name, value in environment(workdir).items():
                patch.setenv(name, value)
            run_command("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-npfp", 2, "-np", 2)
            (workdir / "complete").touch()
    return workdir


@pytest.fixture
def workdir(shared_workdir, tmp_path, monkeypatch):
    """A copy for one test, since `configure` rewrites the plans."""
    copy = shutil.copytree(shared_workdir, tmp_path / "work")
    for name, value in environment(copy).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("nnUNet_compile", "false")
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    return copy
