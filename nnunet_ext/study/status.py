"""Where a study stands."""

import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nnunet_ext.errors import Problem, UsageError
from nnunet_ext.io.locking import is_locked
from nnunet_ext.storage import PathLike
from nnunet_ext.study.layout import RESULTS
from nnunet_ext.study.ledger import Ledger, State
from nnunet_ext.study.slurm import live_jobs


@dataclass(frozen=True)
class StepStatus:
    name: str
    state: State | Literal["queued", "interrupted"]
    log: Path | None = None
    job: str | None = None
    """Slurm's ID for it."""
    seconds: float | None = None
    problems: list[Problem] = field(default_factory=list)
    bytes: int = 0
    """In a dry run, a rough estimate of what it will write."""
    progress: str | None = None


@dataclass(frozen=True)
class Study:
    folder: Path
    steps: list[StepStatus]
    slurm_name: str | None = None
    """The name of its jobs, while there are any."""

    @property
    def is_complete(self) -> bool:
        return all(step.state in ("done", "skipped") for step in self.steps)

    @property
    def problems(self) -> list[Problem]:
        """Of failed steps, and of single cases in finished ones."""
        return list(dict.fromkeys(problem for step in self.steps for problem in step.problems))

    @property
    def results(self) -> str:
        """The tables of a complete study, as Markdown."""
        return (self.folder / RESULTS).read_text(encoding="utf-8")

    @property
    def free_bytes(self) -> int:
        return free_bytes(self.folder)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def study_status(folder: PathLike = "study") -> Study:
    """The steps of the latest run in `folder`. It may be asked at any time."""
    ledger = Ledger(Path(folder).expanduser().resolve())
    agenda = ledger.read_agenda()
    if not agenda.steps:
        raise UsageError.at(ledger.folder, "holds no study", "Name the study's folder with -o")
    queue = live_jobs(agenda)
    with ThreadPoolExecutor(len(agenda.steps)) as pool:  # the leases of killed steps expire concurrently
        steps = list(
            pool.map(lambda name: _status(ledger, name, agenda.slurm_jobs.get(name), queue), agenda.steps)
        )
    return Study(ledger.folder, steps, agenda.slurm_name if queue else None)


def _status(ledger: Ledger, name: str, job: str | None, queue: Mapping[str, str]) -> StepStatus:
    entry, log = ledger.entry(name), ledger.log_of(name)
    if entry is None or entry.state == "waiting":
        return StepStatus(name, "queued" if job in queue else "waiting", job=job)
    if entry.state != "running":
        return StepStatus(name, entry.state, log, job, entry.seconds, entry.problems)
    progress = ledger.progress_of(name)
    if job and job in queue:
        return StepStatus(
            name, "queued" if queue[job] == "PENDING" else "running", log, job, progress=progress
        )
    return StepStatus(
        name,
        "running" if is_locked(ledger.get_lock_path(name)) else "interrupted",
        log,
        job,
        progress=progress,
    )
