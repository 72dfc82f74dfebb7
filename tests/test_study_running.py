"""Continuing, redoing, locking and sharing out, with stand-ins for the real steps."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from helpers import gli, save_case, snapshot, tumour
from safetensors.numpy import save
from study_stand_ins import calls, chain, step, wait_until

from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.evaluation import Evaluation
from nnunet_ext.io.atomic import remove_path
from nnunet_ext.study import Study, demonstration, driver, study_status
from nnunet_ext.study.driver import run_steps
from nnunet_ext.study.execution import execute
from nnunet_ext.study.ledger import Ledger

TRAINING = {"gpu": True, "trains": True, "is_precious": True}


@pytest.fixture(autouse=True)
def stand_ins_for_the_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Run steps in this process, which is quicker, and return the names of those that were called."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def in_this_process(ledger, steps, _):
        for each in steps:
            execute(ledger.folder, each, "cpu")

    monkeypatch.setattr(driver, "run_locally", in_this_process)

    def call(steps, **options):
        (tmp_path / "calls.txt").unlink(missing_ok=True)
        run_steps(Ledger(tmp_path), steps, device="cpu", **options)
        return calls(tmp_path)

    return call


def two_networks(data="", a="", with_b=True):
    steps = [
        step("data", arguments={"text": data}),
        step("a", needs=["data"], arguments={"text": a}, **TRAINING),
        step("score-a", needs=["a"]),
        step("b", needs=["data"], **TRAINING),
        step("score-b", needs=["b"]),
    ]
    return chain(*steps[: 5 if with_b else 3])


def states(study):
    return {each.name: each.state for each in study.steps}


def test_a_change_redoes_just_what_depends_on_it(rerun):
    assert rerun(two_networks()) == ["data", "a", "score-a", "b", "score-b"]
    assert rerun(two_networks()) == []
    assert rerun(two_networks(a="longer")) == ["a", "score-a"]
    assert rerun(two_networks(a="longer", data="more")) == ["data", "a", "score-a", "b", "score-b"]


def test_outdated_weights_are_set_aside_aloud_and_come_back(rerun, tmp_path, caplog):
    rerun(two_networks())
    (tmp_path / "out/a/weights").write_text("a week's work")
    (tmp_path / "out/score-a/stale").touch()
    rerun(two_networks(a="longer"))
    [kept] = tmp_path.glob("superseded/*/weights")
    assert str(kept.parent) in caplog.text
    assert not (tmp_path / "out/a/weights").exists()
    assert not (tmp_path / "out/score-a/stale").exists()

    rerun(two_networks())
    assert (tmp_path / "out/a/weights").read_text() == "a week's work"
    assert [path.read_text() for path in tmp_path.glob("superseded/a-*/result")] == ["longer"]


def test_deleted_results_are_made_again_without_needless_training(rerun, tmp_path):
    rerun(two_networks())
    shutil.rmtree(tmp_path / "out/data")
    assert rerun(two_networks()) == ["data"]
    shutil.rmtree(tmp_path / "out/b")
    assert rerun(two_networks()) == ["b", "score-b"]


def test_what_is_no_longer_asked_for_stays_until_its_data_changes(rerun, tmp_path):
    rerun(two_networks())
    assert rerun(two_networks(with_b=False)) == []
    assert rerun(two_networks()) == []
    rerun(two_networks(data="more", with_b=False))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a", "data", "score-a"]
    assert len(list(tmp_path.glob("superseded/b-*/result"))) == 1


def test_outdated_output_with_a_later_edit_is_archived(rerun, tmp_path):
    rerun(two_networks())
    (notes := tmp_path / "out/score-a/notes.txt").write_text("mine")
    os.utime(notes, (0, (tmp_path / ".study/steps/score-a.json").stat().st_mtime + 1))
    rerun(two_networks(data="more"))
    assert [path.read_text() for path in tmp_path.glob("superseded/score-*/notes.txt")] == ["mine"]
    assert not list(tmp_path.glob("superseded/score-b*"))


def test_other_work_in_the_folder_is_refused_and_kept(rerun, tmp_path):
    (tmp_path / "out/a").mkdir(parents=True)
    with pytest.raises(UsageError, match="would be lost"):
        rerun(two_networks())
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a"]


def test_a_damaged_record_costs_a_second_call_but_no_weights(rerun, tmp_path, caplog):
    rerun(two_networks())
    (tmp_path / "out/a/weights").touch()
    (tmp_path / ".study/steps/a.json").write_bytes(b"")
    (tmp_path / ".study/steps/score-b.json").write_bytes(b'{"step": \xff')
    assert states(study_status(tmp_path))["a"] == "waiting"
    assert rerun(two_networks()) == ["a", "score-a", "score-b"]
    assert "The record of a was damaged" in caplog.text
    assert (tmp_path / "out/a/weights").exists()

    # Nothing shows now what these weights were trained with.
    (tmp_path / ".study/steps/a.json").write_bytes(b"")
    assert rerun(two_networks(a="longer")) == ["a", "score-a"]
    assert [path.parent.name for path in tmp_path.rglob("weights")] == ["a-unknown"]


def test_a_record_of_a_later_release_does_not_pass_for_a_damaged_one(rerun, tmp_path):
    rerun(two_networks())
    (tmp_path / ".study/steps/a.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        rerun(two_networks())


@pytest.mark.parametrize(
    ("name", "to_delete", "redone"),
    [
        ("out/a/fold_0/checkpoint_final.pth", "out/a/fold_0/checkpoint_final.pth", ["a", "export"]),
        ("pipelines/a/members/A/fold_0.safetensors", "pipelines/a", ["export"]),
        ("pipelines/a/pipeline.json", "pipelines/a", ["export"]),
        (".study/agenda.json", ".study/agenda.json", []),
    ],
)
def test_a_file_that_was_cut_short_is_named_with_a_remedy_that_works(
    rerun, tmp_path, name, to_delete, redone
):
    checkpoint, member = tmp_path / "out/a/fold_0/checkpoint_final.pth", tmp_path / "pipelines/a/members/A"
    steps = chain(
        step("a", proof="out/a/fold_0/checkpoint_final.pth", **TRAINING),
        step("export", needs=["a"], output="pipelines/a", is_precious=True),
    )
    rerun(steps)
    for folder in (checkpoint.parent, member):
        folder.mkdir(parents=True)
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("data.pkl", "weights")
    (member / "fold_0.safetensors").write_bytes(save({"weight": np.ones(9)}))
    (tmp_path / "pipelines/a/pipeline.json").write_text('{"vote": false}')
    assert rerun(steps) == []

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"{name}: is damaged.* delete (it|{tmp_path / to_delete})"):
        rerun(steps)
    assert snapshot(tmp_path) == before
    remove_path(tmp_path / to_delete)
    assert rerun(steps) == redone


@pytest.mark.parametrize("command", ["study", "demo"])
def test_a_mishap_is_told_plainly_and_a_rerun_completes(rerun, run, tmp_path, monkeypatch, command):
    for number in range(13):
        save_case(tmp_path / "scans", gli(number), mask=tumour())
    folder, steps = tmp_path / "out", two_networks()
    words = [command, tmp_path / "scans", "--recipe", "quick", "--device", "cpu", "-o", folder]
    if command == "demo":
        words = [command, folder]
        monkeypatch.setattr(demonstration, "LABELLED_CASES", 13)
        monkeypatch.setattr(Evaluation, "read", lambda _: SimpleNamespace(scores={}, summary={}, note=""))
    monkeypatch.setattr(driver, "build_steps", lambda *_: steps)
    monkeypatch.setattr(Study, "results", "")
    for error, code, message in (
        (OSError(errno.ENOSPC, "No space left"), 1, "No space left"),
        (OSError(errno.EACCES, "Permission denied"), 1, "denied"),
        (KeyboardInterrupt, 130, ""),
    ):
        with patch("pathlib.Path.replace", side_effect=error):
            result = run(*words)
        assert (result.code, message in result.err) == (code, True), result.err
    assert run(*words).code == 0
    assert calls(folder) == [each.name for each in steps]
    assert not list(folder.rglob(".partial*"))


def test_a_disk_that_fills_up_within_a_step_is_told_plainly(tmp_path, capfd):
    steps = chain(step("data"), step("a", "fill_the_disk_while_broken", ["data"]))
    (tmp_path / "broken").touch()
    with pytest.raises(OSError, match="File too large"):
        run_steps(Ledger(tmp_path), steps, device="cpu")
    assert "Traceback" not in capfd.readouterr().err
    (tmp_path / "broken").unlink()
    assert run_steps(Ledger(tmp_path), steps, device="cpu").is_complete
    assert calls(tmp_path) == ["data", "a"]


def test_shards_precede_their_prediction_and_their_number_changes_nothing(rerun):
    steps = chain(step("masks", gpu=True, cases=7), step("score", needs=["masks"]))
    assert rerun(steps, shards=3) == ["masks 0/3", "masks 1/3", "masks 2/3", "masks", "score"]
    assert rerun(steps, shards=2) == []


def test_a_prediction_that_lost_a_case_is_reported_and_tried_again(rerun, tmp_path):
    steps = chain(
        step("masks", "lose_a_case_while_broken", gpu=True, cases=2), step("score", needs=["masks"])
    )
    (tmp_path / "broken").touch()
    assert rerun(steps) == ["masks", "score"]
    assert [problem.case for problem in study_status(tmp_path).problems] == ["case-1"]
    (tmp_path / "broken").unlink()
    assert rerun(steps) == ["masks", "score"]
    assert study_status(tmp_path).problems == []


def test_a_failure_holds_back_only_its_dependants_and_names_its_log(tmp_path, run):
    ways = {"input": "is bad", "trainer": "out of memory", "killed": "code -9", "bug": "KeyError"}
    failing = [step(how, "fail_while_broken", arguments={"how": how}) for how in ways]
    steps = chain(*failing, step("after", needs=["bug"]), step("apart"))
    (tmp_path / "broken").touch()
    result = run_steps(Ledger(tmp_path), steps, device="cpu")
    assert states(result) == dict.fromkeys(ways, "failed") | {"after": "waiting", "apart": "done"}
    for failed, words in zip(result.steps, ways.values(), strict=False):
        assert words in str(failed.problems[0])
    assert "Traceback" in (tmp_path / "logs/bug.log").read_text()

    shown = run("study", "--status", "-o", tmp_path)
    assert shown.code == 1
    assert any("failed" in line and str(tmp_path / "logs/bug.log") in line for line in shown.out.splitlines())

    (tmp_path / "broken").unlink()
    assert run_steps(Ledger(tmp_path), steps, device="cpu").is_complete
    assert calls(tmp_path).count("apart") == 1


def test_each_gpu_gets_its_own_step_at_the_same_time(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "local_gpus", lambda _: ["3", "5"])
    steps = [step(one, "meet", arguments={"other": other}, gpu=True) for one, other in ("ab", "ba")]
    assert run_steps(Ledger(tmp_path), chain(*steps)).is_complete
    places = {(tmp_path / f"logs/{name}.log").read_text().split("ran on ")[1].strip() for name in "ab"}
    assert places == {"cuda 3", "cuda 5"}


def stoppable():
    return chain(
        step("data"), step("a", "train_until_stopped", ["data"], **TRAINING), step("score", needs=["a"])
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_study_leaves_no_training_behind_and_continues(tmp_path, number):
    code = (
        "import signal, sys, test_study_running as t;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "t.run_steps(t.Ledger(t.Path(sys.argv[1])), t.stoppable(), device='cpu')"
    )
    first = subprocess.Popen([sys.executable, "-c", code, tmp_path], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: "a started" in calls(tmp_path))
        assert states(study_status(tmp_path)) == {"data": "done", "a": "running", "score": "waiting"}
        with pytest.raises(InputError, match="in use by another process"):
            run_steps(Ledger(tmp_path), stoppable(), device="cpu")
    finally:
        first.send_signal(number)
        first.wait()
    if number == signal.SIGINT:
        assert states(study_status(tmp_path))["a"] == "interrupted"

    # After SIGKILL the training is still saving, and the second copy must wait for it.
    assert run_steps(Ledger(tmp_path), stoppable(), device="cpu").is_complete
    assert calls(tmp_path) == ["data", "a started", "a", "score"]
    assert (tmp_path / "out/a/result").read_text() == "continued"


def test_a_clone_as_the_working_folder_does_not_hide_the_installed_package(tmp_path, monkeypatch):
    (tmp_path / "nnunet_ext").mkdir()
    (tmp_path / "nnunet_ext" / "__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    run_steps(Ledger(tmp_path / "study"), chain(step("data")), device="cpu")
    assert calls(tmp_path / "study") == ["data"]
