"""Recipes, and the steps that they make of a cohort."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import gli, save, save_case, snapshot, tumour

from nnunet_ext.errors import UsageError
from nnunet_ext.io import hashing
from nnunet_ext.study import Slurm, driver, study
from nnunet_ext.study.recipe import SHIPPED, read_recipe
from nnunet_ext.study.steps import Step


@pytest.fixture
def scans(tmp_path):
    for number in range(13):
        save_case(tmp_path / "scans", gli(number), mask=tumour())
    return tmp_path / "scans"


@pytest.fixture
def recipe(tmp_path):
    def write(*lines, name="recipe.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return write


@pytest.fixture
def steps_of(tmp_path, monkeypatch):
    """The steps that a study would run, by name."""
    monkeypatch.setattr(driver, "run_steps", lambda _, steps, **options: {step.name: step for step in steps})
    return lambda source, recipe, **options: study(source, recipe, tmp_path / "study", **options)


def changed(before, after):
    return {name for name, step in after.items() if name not in before or before[name].key != step.key}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_a_copy_of_a_shipped_recipe_is_that_recipe(path, tmp_path):
    assert read_recipe(shutil.copy(path, tmp_path / "mine.toml")) == read_recipe(path.stem)


def test_a_few_lines_shrink_a_recipe(recipe):
    lines = ["based_on = 'subtype-ensemble'", "folds = 2", "training.epochs = 3", "training.width = 0.25"]
    shrunk = read_recipe(recipe(*lines, "networks.mednext.width = 0.5", "networks.swinunetr = false"))
    assert (shrunk.folds, shrunk.methods) == (2, ["nnunet", "mednext", "fitted"])
    expected = {"trainer": "nnUNetTrainerMedNeXt", "recipe": "paper", "epochs": 3, "width": 0.5}
    assert shrunk.settings_of("mednext") == expected


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("fold = 2", "fold: Extra"),
        ("folds = 6", "folds:"),
        ("test_fraction = 1.0", "test_fraction:"),
        ("training.epocs = 3", "training.epocs:"),
        ("training.activation = 'sigmoid'", "training.activation:"),
        ("networks.multi-encoder.encoder_channels = [[0], [1]]", "multi-encoder.encoder_channels:"),
        ("training.patch_size = [64, 64]", "training.patch_size"),
        ("networks.segformer3d.width = 0", "networks.segformer3d.width:"),
        ("networks.extra.trainer = 'nnUNetTrainerFats'", "nnUNetTrainerFast"),
        ("networks.extra.epochs = 3", "networks.extra.trainer:"),
        ("networks.fitted.trainer = 'nnUNetTrainerFast'", "networks.fitted"),
        ("networks.'../up'.trainer = 'nnUNetTrainerFast'", "networks.../up"),
        ("networks.segformer3d = false", "baseline must be one of multi-encoder"),
        ("networks = 3", "networks:"),
        ("metrics = ['iou']", "metrics.0:"),
        ("folds = ", "not valid TOML"),
    ],
)
def test_an_error_in_a_recipe_names_the_file_and_the_key(run, recipe, line, named):
    path = recipe("based_on = 'multi-encoder'", line)
    result = run("study", "scans", "--recipe", path, "--dry-run")
    assert (result.code, str(path) in result.err, named in result.err) == (2, True, True), result.err


@pytest.mark.parametrize(("base", "words"), [("recipe.toml", "leads back"), ("qiuck", "one of cpu, demo")])
def test_a_base_must_exist_and_be_another(recipe, base, words):
    with pytest.raises(UsageError, match=words):
        read_recipe(recipe(f"based_on = '{base}'"))


def test_a_dry_run_lists_the_papers_trainings_and_writes_nothing(run, scans, tmp_path):
    for name, trainings in {"multi-encoder": 10, "subtype-ensemble": 15, "quick": 1}.items():
        result = run("study", scans, "--recipe", name, "-o", tmp_path / "study", "--dry-run")
        assert result.code == 0, result.err
        assert sum(line.startswith("train.") for line in result.out.splitlines()) == trainings
        assert "B of disk space" in result.out
    assert not (tmp_path / "study").exists()


def test_scans_are_read_only_when_their_content_matters(steps_of, scans, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(hashing, "hash_file", lambda path: read.append(path) or path.name)
    study(scans, "quick", tmp_path / "study", dry_run=True)
    assert not read
    before = steps_of(scans, "quick")
    assert (steps_of(scans, "quick"), len(read)) == (before, 65)
    (tmp_path / "study/.study/digests.json").write_text('{"files": {')
    assert (steps_of(scans, "quick"), len(read)) == (before, 130)


def test_the_status_does_not_wait_for_numpy():
    code = "import sys; from nnunet_ext.study import study_status; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_setting_changes_just_the_steps_that_depend_on_it(steps_of, scans, recipe):
    base = ["based_on = 'multi-encoder'", "measure_cost = false"]
    before = steps_of(scans, recipe(*base, "folds = 1"))

    def changed_by(line):
        return changed(before, steps_of(scans, recipe(*base, line, "" if "folds" in line else "folds = 1")))

    def for_both(*kinds):
        return {kind.format(name) for kind in kinds for name in ("multi-encoder", "segformer3d")} | {"report"}

    assert changed_by("metrics = ['hd95']") == {"report"}
    assert changed_by("mirrors = 8") == for_both("predict.test.{}", "evaluate.test.{}")
    later = for_both("export.{}", "predict.test.{}", "evaluate.test.{}")
    assert changed_by("vote = false") == later
    assert changed_by("folds = 2") == later | for_both("train.{}.fold-1")
    one = {name for name in before if "segformer3d" in name}
    assert changed_by("networks.segformer3d.epochs = 9") == one | {"report"}
    assert changed_by("test_fraction = 0.3") == set(before)


def test_scans_count_by_their_content(steps_of, scans, tmp_path):
    save_case(tmp_path / "new", gli(90))
    save_case(tmp_path / "abroad", gli(80), mask=tumour())
    others = {"unlabelled": tmp_path / "new", "external": tmp_path / "abroad"}
    before = steps_of(scans, "quick", **others)
    moved = scans.rename(tmp_path / "moved")
    mask = next(moved.rglob("*seg*"))
    os.utime(mask, (1, 1))
    save_case(moved, gli(70))  # without a mask, so no part of training
    assert changed(before, steps_of(moved, "quick", **others)) == set()

    save_case(tmp_path / "new", gli(91))
    assert changed(before, steps_of(moved, "quick", **others)) == {"predict.unlabelled.fitted", "submit"}
    save(mask, tumour(netc=2))
    assert changed(before, steps_of(moved, "quick", **others)) == set(before)


def test_keys_stay_as_they_are_since_another_would_repeat_every_users_training(steps_of, scans):
    for path in scans.rglob("*.nii.gz"):
        path.write_text(path.name)  # compressed bytes would depend on the library's version
    steps = steps_of(scans, "multi-encoder", task="brats2023-gli")
    assert steps["train.multi-encoder.fold-0"].key.startswith("3d930ba302b3ba72")


def test_a_recipe_starts_from_an_earlier_studys_weights(steps_of, scans, recipe, tmp_path):
    path = recipe("based_on = 'quick'", "start_from = '../earlier'", name="recipes/next.toml")
    with pytest.raises(UsageError, match="no finished fold of nnunet"):
        steps_of(scans, path)
    model = tmp_path / "earlier/nnUNet_results/Dataset001_x/nnUNetTrainerFast__nnUNetPlans__nnunet"
    weights = model / "fold_0" / "checkpoint_final.pth"
    weights.parent.mkdir(parents=True)
    weights.write_bytes(b"first")
    before = steps_of(scans, path)
    assert before["train.nnunet.fold-0"].arguments["init_from"] == str(weights)
    weights.write_bytes(b"trained again")
    redone = changed(before, steps_of(scans, path))
    assert set(before) - redone == {"convert-and-split", "plan-and-preprocess"}


def test_mistakes_are_refused_before_anything_is_written(run, scans, tmp_path):
    save_case(tmp_path / "new", gli(90))
    save_case(tmp_path / "few", gli(1), mask=tumour())
    save_case(tmp_path / "children", "BraTS-PED-00001-000", mask=tumour(et=4))
    shutil.copytree(scans, tmp_path / "work/nnUNet_raw/scans")
    (tmp_path / "taken/pipelines/fitted").mkdir(parents=True)
    before = snapshot(tmp_path)
    for words, arguments in {
        "needs 13": [tmp_path / "few"],
        "has no label": [scans, "--external", tmp_path / "children"],
        "as --unlabelled": [scans, "--external", tmp_path / "new"],
        "is inside": [scans, "-o", scans / "study"],
        "where the study writes": [tmp_path / "work/nnUNet_raw/scans", "-o", tmp_path / "work"],
        "would be lost": [scans, "-o", tmp_path / "taken"],
        "Add --slurm": [scans, "--sbatch", "time=5"],
        "KEY=VALUE": [scans, "--slurm", "--sbatch", "time"],
        "auto, cuda or cpu": [scans, "--device", "gpu"],
        "holds no study": ["--status"],
    }.items():
        result = run("study", "-o", tmp_path / "study", "--recipe", "quick", *arguments)
        assert (bool(result.code), words in result.err) == (True, True), result.err
    assert snapshot(tmp_path) == before


def test_only_the_gpu_steps_ask_slurm_for_a_gpu():
    slurm = Slurm({"account": "lab", "mem": ""}, {"partition": "gpu"})
    cpu, gpu = (slurm.options_for(Step(name="a", action="b:c", gpu=gpu), "cuda") for gpu in (False, True))
    assert gpu == cpu | {"partition": "gpu", "gres": "gpu:1"}
    assert (cpu["account"], "mem" in cpu) == ("lab", False)
    for options in ({"comment": "two\nlines"}, {"a b": "c"}, {"array": "0-3"}):
        with pytest.raises(UsageError):
            Slurm(options)


@pytest.mark.parametrize("name", ["tables/mine.csv", "results.md"])
def test_a_users_own_files_in_the_studys_place_are_refused(scans, tmp_path, name):
    (own := tmp_path / "study" / name).parent.mkdir(parents=True)
    own.write_text("mine")
    with pytest.raises(UsageError, match="would be lost"):
        study(scans, "cpu", tmp_path / "study", dry_run=True)
