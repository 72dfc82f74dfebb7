"""What `sbatch` receives, recorded by a stub."""

import os

import pytest
from study_stand_ins import chain, step

from nnunet_ext.errors import UsageError
from nnunet_ext.study import Slurm
from nnunet_ext.study.ledger import Ledger
from nnunet_ext.study.slurm import submit


@pytest.fixture
def submit_to_stub(tmp_path, monkeypatch):
    """Return a function that submits one step, and returns the lines of its script and environment."""
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(
            '#!/bin/sh\n{ cat "$1"; env; } > "$0.log"\necho "Submitted batch job 1"\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def submit_step(options):
        submit(Ledger(tmp_path / "study"), chain(step("a")), Slurm(options), "cpu")
        return (tmp_path / "sbatch.log").read_text().splitlines()

    return submit_step


def test_submit_inside_a_job_passes_only_the_connection_variables(submit_to_stub, monkeypatch):
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SBATCH_TIMELIMIT", "SLURM_CONF"):
        monkeypatch.setenv(name, "inherited")
    assert [line for line in submit_to_stub({}) if line.endswith("=inherited")] == ["SLURM_CONF=inherited"]
    assert os.environ["SLURM_CPU_BIND"] == os.environ["SLURM_CONF"] == "inherited"


def test_submit_time_limit_is_never_submitits_default(submit_to_stub):
    assert [line for line in submit_to_stub({}) if "--time" in line] == ["#SBATCH --time=4:00:00"]
    with pytest.raises(UsageError, match="time=24:00:00"):
        submit_to_stub({"time": ""})
