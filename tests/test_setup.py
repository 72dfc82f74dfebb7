"""`env`, `configure`, the OpenMP default, and the supported versions of nnU-Net and torch."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from helpers import load_json, save_json

from nnunet_ext.trainers import environment


def test_env_survives_the_shell_and_keeps_the_users_trainers(run, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_extTrainer", "/my/trainers")
    workdir = tmp_path / "it's $(echo a) `dir`"
    script = run("env", workdir).out + 'printf "%s\\n" "$nnUNet_raw" "$nnUNet_extTrainer"'
    raw, trainers = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert raw == str(workdir / "nnUNet_raw")
    theirs, ours = trainers.split(os.pathsep)
    assert theirs == "/my/trainers"
    assert Path(ours, "nnunet_ext_trainers.py").is_file()

    monkeypatch.setenv("nnUNet_extTrainer", trainers)
    assert environment(workdir)["nnUNet_extTrainer"] == trainers


@pytest.fixture
def override_version(monkeypatch):
    def override(package, version):
        get_version = metadata.version
        monkeypatch.setattr(
            metadata, "version", lambda name: version if name == package else get_version(name)
        )

    return override


@pytest.mark.parametrize(
    ("package", "version"),
    [("nnunetv2", "2.7.0"), ("nnunetv2", "2.9.0"), ("torch", "2.10.0"), ("torch", "2.16.0.dev1+cu130")],
)
@pytest.mark.parametrize(
    "command",
    [
        "env work",
        "demo",
        "study scans --recipe cpu",
        "predict scans -o masks -m model",
        "export -m model -o pipeline",
        "fit -m model -o pipeline",
    ],
)
def test_command_unsupported_version_prints_one_line_and_writes_nothing(
    run, tmp_path, monkeypatch, override_version, command, package, version
):
    monkeypatch.chdir(tmp_path)
    override_version(package, version)
    result = run(*command.split())
    (line,) = result.err.splitlines()
    assert (result.code, result.out, list(tmp_path.iterdir())) == (1, "", [])
    assert f"{package}: version {version} is not supported" in line
    assert "-m pip install 'nnunetv2<2.9,>=2.8.0' 'torch<2.16,>=2.11'" in line


@pytest.mark.parametrize("version", ["2.11.0+cu128", "2.11.0a0+eb65b36", "2.15.1"])
def test_env_supported_torch_build_succeeds(run, tmp_path, override_version, version):
    override_version("torch", version)
    assert run("env", tmp_path).code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses libgomp only on Linux")
@pytest.mark.parametrize(
    ("script", "variables", "expected"),
    [
        ('"$0" -c "import nnunet_ext, torch"', {}, "1000"),
        ('eval "$("$0" -m nnunet_ext env work)"; "$0" -c "import torch"', {}, "1000"),
        ('"$0" -c "import nnunet_ext, torch"', {"GOMP_SPINCOUNT": "7"}, "7"),
        ('"$0" -c "import nnunet_ext, torch"', {"OMP_WAIT_POLICY": "PASSIVE"}, "0"),
    ],
    ids=["import", "env", "user's spin count", "user's wait policy"],
)
def test_libgomp_spin_count_is_limited_unless_user_sets_it(tmp_path, script, variables, expected):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    process = subprocess.run(
        ["sh", "-ec", script, sys.executable],
        env=inherited | variables | {"OMP_DISPLAY_ENV": "VERBOSE"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", process.stderr)) == {expected}


def test_help_loads_no_numerical_library():
    code = "import sys, nnunet_ext.cli; print({'numpy', 'torch', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture
def plans(tmp_path):
    content = {"configurations": {"3d_fullres": {"patch_size": [128, 128, 128], "batch_size": 2}}}
    return save_json(tmp_path / "nnUNet_preprocessed" / "Dataset007_Test" / "nnUNetPlans.json", content)


@pytest.fixture
def configure(run, plans, tmp_path):
    return lambda *arguments: run("configure", *arguments, "--workdir", tmp_path)


def test_configurations_inherit_settings(configure, plans):
    assert configure(7, "narrow", "--width", 0.25, "--epochs", 5, "--patch-size", 32, 48, 64).code == 0
    assert configure("Dataset007_Test", "longer", "--base", "narrow", "--epochs", 9).code == 0
    configurations = load_json(plans)["configurations"]
    assert configurations["narrow"]["patch_size"] == [32, 48, 64]
    assert configurations["longer"] == {
        "inherits_from": "narrow",
        "nnunet_ext": {"format_version": 1, "epochs": 9, "width": 0.25},
    }


def test_a_trained_configuration_cannot_change(configure, plans, tmp_path):
    configure(7, "short", "--epochs", 3)
    fold = tmp_path / "nnUNet_results" / "Dataset007_Test" / "Trainer__nnUNetPlans__short" / "fold_0"
    fold.mkdir(parents=True)
    (fold / "checkpoint_final.pth").touch()
    before = plans.read_bytes()
    assert configure(7, "short", "--epochs", 3).code == 0
    result = configure(7, "short", "--epochs", 5)
    assert result.code == 1
    assert "was trained with other settings" in result.err
    assert plans.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((7, "3d_fullres"), 2, "Choose another name"),
        ((7, "a__b"), 2, "folder's name"),
        ((7, "a", "--epochs", 0), 2, "epochs: Input should be greater than 0"),
        ((7, "a", "--learning-rate", "nan"), 2, "learning_rate"),
        ((7, "a", "--patch-size", 0, 8, 8), 2, "--patch-size"),
        ((7, "a", "--base", "3d"), 2, "Choose from 3d_fullres"),
        ((7, "a", "-p", "other"), 1, "nnUNetv2_plan_and_preprocess"),
        ((8, "a"), 1, "has no data set 8"),
    ],
)
def test_bad_configurations_change_nothing(configure, plans, arguments, code, message):
    before = plans.read_bytes()
    result = configure(*arguments)
    assert result.code == code
    assert message in result.err
    assert plans.read_bytes() == before


def test_commands_ask_for_a_workdir(run):
    result = run("configure", 1, "name")
    assert result.code == 2
    assert "--workdir" in result.err
