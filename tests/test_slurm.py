"""Studies on a real Slurm, which `scripts/start-slurm` runs on this machine."""

import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from study_stand_ins import calls, chain, step, wait_until

from nnunet_ext.errors import InputError
from nnunet_ext.study import Slurm, study_status
from nnunet_ext.study.driver import run_steps
from nnunet_ext.study.ledger import Ledger
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

SCRIPT = Path(__file__).parents[1] / "scripts" / "start-slurm"
SMALL = {"cpus-per-task": "1", "mem": "1G"}
RECIPE = """
based_on = "demo"
folds = 2
fit = false
networks.nnunet = false
training.epochs = 8
training.steps_per_epoch = 15
"""


@pytest.fixture(scope="module")
def cluster():
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    if not all(shutil.which(program, path=path) for program in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("no Slurm: install slurm-wlm and munge")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, pytest.MonkeyPatch.context() as patch:
        subprocess.run([SCRIPT, folder], check=True, stdout=subprocess.DEVNULL)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
        subprocess.run([SCRIPT, "--stop", folder], check=True)


def epochs_in(log):
    return list(map(int, re.findall(r"Epoch (\d+) *$", log, re.MULTILINE)))


def once_idle(folder, seconds=120):
    wait_until(lambda: not study_status(folder).slurm_name, seconds, interval=1)
    return study_status(folder)


def test_a_study_runs_and_a_signalled_training_is_requeued_and_resumes(tmp_path, run):
    for number in range(12):
        scans = tmp_path / ("labelled" if number < 10 else "new")
        write_phantom(scans, f"BraTS-GLI-{90000 + number}-000", get_task("brats2023-gli"), seed=number)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    folder = tmp_path / "a study"
    command = ["study", tmp_path / "labelled", "--recipe", tmp_path / "recipe.toml", "-o", folder]
    command += ["--unlabelled", tmp_path / "new", "--device", "cpu", "--shards", 2]
    command += ["--slurm", *(f"--sbatch={key}={value}" for key, value in SMALL.items())]

    assert run(*command).code == 0
    jobs = {each.name: each.job for each in study_status(folder).steps}
    array = jobs["train.multi-encoder.fold-0"].removesuffix("_0")
    assert jobs["train.multi-encoder.fold-1"] == f"{array}_1"
    assert "still has jobs" in run(*command).err

    log = folder / "logs" / "train.multi-encoder.fold-0.log"
    wait_until(lambda: log.exists() and 2 in epochs_in(log.read_text()), 600)
    subprocess.run(["scancel", "--signal=USR2", f"{array}_0"], check=True)
    result = once_idle(folder, 1200)

    assert result.is_complete, result.steps
    assert f"Requeued job {array}_0" in (folder / f".study/slurm/{array}_0_0_log.out").read_text()
    before, after = map(epochs_in, log.read_text().split("Stopped by SIGUSR2"))
    assert after == list(range(before[-1], 8))
    assert "predict.test.multi-encoder.shard-2" in jobs
    assert len(zipfile.ZipFile(folder / "submission.zip").namelist()) == 2
    assert "Test set of 2 cases" in run(*command).out


def test_the_time_limit_itself_requeues_a_job(tmp_path):
    steps = chain(step("a", "train_until_stopped", gpu=True), step("score", needs=["a"]))
    run_steps(Ledger(tmp_path), steps, device="cpu", slurm=Slurm(SMALL | {"time": "2", "signal": "USR2@75"}))
    assert once_idle(tmp_path, 300).is_complete
    assert calls(tmp_path) == ["a started", "a", "score"]


def test_a_failed_job_cancels_its_dependants_and_a_rerun_finishes_them(tmp_path):
    steps = chain(
        step("a", "fail_while_broken", arguments={"how": "input"}),
        step("b", needs=["a"]),
        step("c", "end_a_pool"),
    )
    (tmp_path / "broken").touch()
    run_steps(Ledger(tmp_path), steps, slurm=Slurm(SMALL))
    assert [each.state for each in once_idle(tmp_path).steps] == ["failed", "waiting", "done"]
    (tmp_path / "broken").unlink()
    run_steps(Ledger(tmp_path), steps, slurm=Slurm(SMALL))
    assert once_idle(tmp_path).is_complete
    assert calls(tmp_path) == ["c", "a", "b"]


def test_a_refused_job_leaves_none_in_the_queue(tmp_path):
    steps = chain(step("a"), step("b", needs=["a"], gpu=True))
    slurm = Slurm(SMALL | {"begin": "now+1hour"}, {"partition": "absent", "gres": ""})
    with pytest.raises(InputError, match=r"refused b .*partition"):
        run_steps(Ledger(tmp_path), steps, slurm=slurm)
    assert [each.state for each in once_idle(tmp_path, 10).steps] == ["waiting", "waiting"]
