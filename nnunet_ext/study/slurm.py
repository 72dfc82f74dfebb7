"""Handing steps to Slurm. They all go in at once, so nothing has to keep running on the login node."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.io.hashing import hash_content
from nnunet_ext.study.execution import execute
from nnunet_ext.study.ledger import Agenda, Ledger
from nnunet_ext.study.steps import Step

# Short jobs start sooner, and a training that needs longer is requeued.
DEFAULT_OPTIONS = {"time": "4:00:00", "cpus-per-task": "8", "mem": "32G", "signal": "USR2@120"}
DEFAULT_GPU_OPTIONS = {"gres": "gpu:1"}
MOST_REQUEUES = 100
# `clean_env` would remove these too, but sbatch needs them to reach the controller.
_CONNECTION_VARIABLES = ("SLURM_CLUSTERS", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_OUR_OPTIONS = ("array", "dependency", "error", "job-name", "output")


@dataclass(frozen=True)
class Slurm:
    """`sbatch`'s long options, such as `{"partition": "gpu"}`. An empty value takes a default away."""

    options: Mapping[str, str] = field(default_factory=dict)
    gpu_options: Mapping[str, str] = field(default_factory=dict)
    """For training and prediction only."""

    def __post_init__(self) -> None:
        for key, value in [*self.options.items(), *self.gpu_options.items()]:
            if not re.fullmatch(r"[a-z]+(-[a-z]+)*", key) or not value.isprintable():
                remedy = "Give a long option of sbatch and its value, as in partition=gpu"
                raise UsageError.at("--sbatch", f"cannot take {key!r} with {value!r}", remedy)
            if key in _OUR_OPTIONS:
                raise UsageError.at("--sbatch", f"cannot set {key}, as the study does", "Leave it out")
            if key == "time" and not value:  # submitit needs a limit, and would set five minutes
                remedy = "Give the job's limit, as in time=24:00:00, or time=0 for none"
                raise UsageError.at("--sbatch", "cannot remove the time limit", remedy)

    def options_for(self, step: Step, device: str) -> dict[str, str]:
        gpu = DEFAULT_GPU_OPTIONS if step.gpu and device == "cuda" else {}
        options = {**DEFAULT_OPTIONS, **gpu, **self.options, **(self.gpu_options if step.gpu else {})}
        return {key: value for key, value in options.items() if value}


def require_slurm(folder: Path) -> None:
    if not shutil.which("sbatch"):
        raise UsageError.at("--slurm", "finds no sbatch", "Run it on the cluster's login node")
    if "%" in str(folder):
        raise UsageError.at(folder, "has a %, which Slurm would replace", "Choose another folder")


def submit(ledger: Ledger, steps: Sequence[Step], slurm: Slurm, device: str) -> None:
    """Steps that wait for the same ones, such as a network's folds, form one job array."""
    import submitit

    arrays: dict[object, list[Step]] = defaultdict(list)
    for step in steps:
        arrays[step.needs, step.action].append(step)
    # One name for all jobs, noted first, finds them even if this process is killed halfway.
    name = f"nnunet-ext-{hash_content(bytes(ledger.folder))[:8]}"
    agenda = Agenda(steps=ledger.read_agenda().steps, slurm_name=name)
    ledger.write_agenda(agenda)
    jobs: dict[str, str] = {}
    for array in arrays.values():
        first = array[0]
        options = slurm.options_for(first, device) | {"kill-on-invalid-dep": "yes"}
        if earlier := [jobs[need] for need in first.needs if need in jobs]:
            options["dependency"] = ":".join(["afterok", *earlier])
        executor = submitit.SlurmExecutor(ledger.state_folder / "slurm", max_num_timeout=MOST_REQUEUES)
        executor.update_parameters(
            job_name=name,
            stderr_to_stdout=True,
            setup=[
                f"cd {shlex.quote(str(ledger.folder))}",  # as a local worker does
                # Slurm 22.05 alone does not pass this on to srun by itself.
                '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
            ],
            additional_parameters=options | {"requeue": True},
        )
        job = (_ResumableJob if first.gpu else _Job)(str(ledger.folder), device)
        try:
            with _clean_environment():
                submitted = executor.map_array(job, [step.model_dump_json() for step in array])
        except submitit.core.utils.FailedJobError as error:
            subprocess.run(["scancel", f"--name={name}"], check=False)
            cause = f"refused {first.name} ({' '.join(str(error).split())})"
            raise InputError.at("sbatch", cause, "Correct it with --sbatch or --gpu-sbatch") from None
        jobs |= {step.name: job.job_id for step, job in zip(array, submitted, strict=True)}
    ledger.write_agenda(agenda.model_copy(update={"slurm_jobs": jobs}))


@contextmanager
def _clean_environment() -> Iterator[None]:
    """Hide the variables of any enclosing Slurm job, which would override the options of ours."""
    from submitit.helpers import clean_env, environment_variables

    connection = {name: os.environ[name] for name in _CONNECTION_VARIABLES if name in os.environ}
    with clean_env(), environment_variables(**connection):
        yield


def live_jobs(agenda: Agenda) -> dict[str, str]:
    """The state of each of a study's jobs that is still in the queue. Not every cluster has sacct."""
    if not agenda.slurm_name or not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", f"--name={agenda.slurm_name}", "--format=%i %T"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise InputError.at("squeue", f"failed ({answer.stderr.strip()})", "Try again once Slurm answers")
    return dict(map(str.split, answer.stdout.splitlines()))


@dataclass(frozen=True)
class _Job:
    folder: str
    device: str

    def __call__(self, step: str) -> None:
        # submitit ignores this signal. The pools that nnU-Net forks would inherit that, and then never end.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            state = execute(Path(self.folder), Step.model_validate_json(step), self.device)
        except SystemExit as ending:
            # A trainer takes the signal for itself, and saves. Now it is submitit's turn, which requeues.
            if ending.code == 128 + signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)
            raise
        if state == "failed":
            raise SystemExit(1)


class _ResumableJob(_Job):
    def checkpoint(self, step: str) -> Any:
        """Having this method is what makes submitit requeue a job at its time limit."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, step)
