"""The container's build folder and its entry point. The image itself is not built."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from unittest.mock import patch

import nibabel
import numpy as np
import pytest
import yaml
from helpers import LPS, gli, load, save
from tiny_models import SHAPE, write_case

from nnunet_ext.inference import Predictor
from nnunet_ext.submission import entry_point, submit_container


@pytest.fixture
def folder(run, model, tmp_path):
    options = ("-o", tmp_path / "build", "--author", 'A "B": C', "--image", "team/model:V1", "--mirrors", 0)
    assert run("submit", "container", model, *options).code == 0
    return tmp_path / "build"


def test_the_folder_holds_all_that_the_dockerfile_copies_at_pinned_versions(folder, model):
    submit_container(model, folder)  # it replaces its own folder
    copied = re.findall(r"^COPY (?:--\S+ )?(\S+)", (folder / "Dockerfile").read_text(), re.MULTILINE)
    assert len(copied) == 4
    assert all((folder / name).exists() for name in copied)
    pins = dict(line.split("==") for line in (folder / "requirements.txt").read_text().splitlines())
    assert (pins["nnunetv2"], "batchgenerators" in pins, "pytest" in pins) == (
        metadata.version("nnunetv2"),
        True,
        False,
    )


def test_what_mlcube_keeps_in_the_workspace_is_not_replaced(folder, model, run):
    mask = save(folder / "workspace" / "predictions" / "mask.nii.gz", np.ones(SHAPE))
    result = run("submit", "container", model, "-o", folder)
    assert (result.code, "would be lost" in result.err, mask.exists()) == (2, True, True)


def test_the_tarball_describes_the_challenges_task(folder):
    with tarfile.open(folder / "mlcube.tar.gz") as tarball:
        assert tarball.getnames() == ["mlcube.yaml", "parameters.yaml"]
        described = yaml.safe_load(tarball.extractfile("mlcube.yaml"))
    assert (described["authors"], described["docker"]["image"]) == ([{"name": 'A "B": C'}], "team/model:V1")
    assert described["tasks"]["infer"]["parameters"]["outputs"]["output_path"]["type"] == "directory"


def test_the_wheel_and_the_entry_point_leave_one_mask_for_each_case(folder, model, tmp_path):
    scans, out = tmp_path / "input", tmp_path / "output"
    files = [write_case(scans / gli(number), number) for number in range(2)]
    files[1][0].write_bytes(b"damaged")
    (scans / gli(2)).mkdir()
    shutil.unpack_archive(next(folder.glob("*.whl")), tmp_path / "installed", "zip")
    arguments = [
        "infer",
        f"--data_path={scans}",
        f"--output_path={out}",
        "--weights=/none",
        "--parameters_file=/none",
    ]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "installed"), "HOME": "/dev/null"}
    done = subprocess.run(
        [sys.executable, folder / "run.py", *arguments], env=variables, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert (tmp_path / "installed" / "nnunet_ext" / "trainers" / "registry.py").is_file()
    assert sorted(path.name for path in out.iterdir()) == [f"{gli(number)}.nii.gz" for number in range(3)]
    expected = Predictor(model, mirrors=0).predict_files(scans / gli(0)).mask.data
    assert np.mean(load(out / f"{gli(0)}.nii.gz") == expected) > 0.999
    failed = nibabel.load(out / f"{gli(1)}.nii.gz")
    assert (failed.shape, failed.get_fdata().any(), done.stderr.count("!!! FAILED")) == (SHAPE, False, 2)


def test_sound_input_is_searched_only_once(folder, tmp_path, monkeypatch):
    write_case(tmp_path / "input", 0)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    paths = [f"--data_path={tmp_path / 'input'}", f"--output_path={tmp_path / 'output'}"]
    with patch.object(Predictor, "find_cases", autospec=True, side_effect=Predictor.find_cases) as search:
        entry_point.main(folder / "pipeline", 0, paths)
    assert (search.call_count, load(tmp_path / "output" / f"{gli(0)}.nii.gz").any()) == (1, True)


def test_an_unforeseen_error_costs_only_its_case(folder, tmp_path, monkeypatch):
    for number in range(3):
        shifted = write_case(tmp_path / "input", number)[1]
    save(shifted, load(shifted), LPS + np.eye(4, k=3) / 2)
    read = Predictor.read
    monkeypatch.setattr(
        Predictor, "read", lambda self, case: 1 / 0 if case.id == gli(1) else read(self, case)
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())
    paths = [f"--data_path={tmp_path / 'input'}", f"--output_path={tmp_path / 'output'}"]
    entry_point.main(folder / "pipeline", 0, paths)
    assert [load(path).any() for path in sorted((tmp_path / "output").iterdir())] == [True, False, True]
    monkeypatch.setattr(Predictor, "read", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="every case crashed"):
        entry_point.main(folder / "pipeline", 0, paths)
