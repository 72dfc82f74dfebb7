import re
import shutil
import zipfile

import pytest
from helpers import load

from nnunet_ext.study import demo, study


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo"))


def test_the_demo_learns_to_find_held_out_tumours(result):
    scores = []
    for path in result.folder.glob("nnUNet_raw/*/labelsTs/*"):
        true, predicted = load(path) > 0, load(result.folder / "predictions/test/fitted" / path.name) > 0
        scores.append(2 * (true & predicted).sum() / (true.sum() + predicted.sum()))
    mean = sum(scores) / len(scores)
    assert len(scores) == 6
    assert mean > 0.8
    assert result.evaluation.summary["WT"]["dice"].mean == pytest.approx(mean, abs=1e-3)
    row = re.search(r"^\| WT .*", result.study.results, re.MULTILINE)[0]
    assert float(row.split("|")[-3].split("±")[0]) == pytest.approx(mean, abs=0.006)


def test_the_demo_reports_both_networks_shows_pictures_and_packs_the_new_scans(result):
    steps = re.findall(r"^\| (\S+)", result.study.results.split("Ablation")[1], re.MULTILINE)
    assert steps[2:4] == ["multi-encoder", "nnunet"]
    assert result.study.results.startswith("The labelled cases are 30 of brats2023-gli")
    assert "The global rule" in result.study.results
    assert "data:image/" in (result.folder / "evaluations/test/fitted/report.html").read_text()
    with zipfile.ZipFile(result.folder / "submission.zip") as archive:
        assert archive.namelist() == sorted(
            f"{case.name}.nii.gz" for case in result.folder.glob("scans/new/*")
        )


def test_demo_rerun_keeps_edited_and_added_files(result):
    names = ("scans/notes.txt", "tables/notes.md", "evaluations/test/fitted/notes.txt", "logs/report.log")
    for name in names:
        (result.folder / name).write_text("edited")
    weights = {path: path.stat().st_mtime_ns for path in result.folder.rglob("*.pth")}
    assert demo(result.folder).study.results == result.study.results
    assert {(result.folder / name).read_text() for name in names} == {"edited"}
    assert weights == {path: path.stat().st_mtime_ns for path in result.folder.rglob("*.pth")}


def test_a_finished_study_takes_external_cohorts_and_scores_only_independent_cases(result, tmp_path):
    scans = result.folder / "scans"
    for cohort in ("mixed", "seen"):
        shutil.copytree(min(scans.glob("labelled/*")), tmp_path / cohort / "case")
    shutil.copytree(scans / "new", tmp_path / "mixed", dirs_exist_ok=True)
    weights = {path: path.stat().st_mtime_ns for path in result.folder.rglob("*.pth")}
    external = [tmp_path / "mixed", tmp_path / "seen"]

    extended = study(scans / "labelled", "demo", result.folder, external=external, device="cpu")
    assert "mixed: 3 cases scored, and 1 left out" in extended.results
    assert "seen: not scored" in extended.results
    assert not (result.folder / "evaluations/seen").exists()
    assert weights == {path: path.stat().st_mtime_ns for path in result.folder.rglob("*.pth")}


def test_the_command_prints_the_scores_and_the_files(result, run, monkeypatch):
    monkeypatch.setattr("nnunet_ext.study.demonstration.demo", lambda _: result)
    shown = run("demo")
    assert shown.code == 0
    assert float(re.search(r"^WT +(\S+)", shown.out, re.MULTILINE)[1]) > 0.8
    for name in re.findall(r"^  (\S+)", shown.out.split(f"{result.folder}:")[1], re.MULTILINE):
        assert (result.folder / name).exists()


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, run):
    (tmp_path / "scans").mkdir()
    assert run("demo", tmp_path).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["scans"]
