"""One call from scans to results."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from nnunet_ext.cohorts import Sources, as_list
from nnunet_ext.compatibility import require_supported_versions
from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.io.hashing import HashCache
from nnunet_ext.storage import PathLike
from nnunet_ext.study.chain import build_steps
from nnunet_ext.study.inputs import survey
from nnunet_ext.study.ledger import Agenda, Ledger
from nnunet_ext.study.local import local_gpus, run_locally
from nnunet_ext.study.recipe import read_recipe
from nnunet_ext.study.slurm import Slurm, live_jobs, require_slurm, submit
from nnunet_ext.study.status import StepStatus, Study, free_bytes, study_status
from nnunet_ext.study.steps import Step, with_shards
from nnunet_ext.tasks import TaskLike, get_task

log = logging.getLogger(__name__)

# With fewer cases, a shard would spend most of its time starting.
CASES_A_LOCAL_SHARD, CASES_A_SLURM_SHARD = 10, 50
MOST_SLURM_SHARDS = 20


def study(
    sources: Sources,
    recipe: PathLike,
    output: PathLike = "study",
    *,
    task: TaskLike | None = None,
    external: Sources = (),
    exclude_overlap: Sources = (),
    unlabelled: PathLike | None = None,
    device: str = "auto",
    slurm: Slurm | None = None,
    shards: int | None = None,
    dry_run: bool = False,
) -> Study:
    """Convert, split, plan, train, fit, predict, evaluate and report, doing only what is missing or stale.

    Each of `external` is a labelled cohort to test on, less the patients of `sources` and `exclude_overlap`.
    `unlabelled` scans are predicted, and packed if they are a challenge's. With `slurm`, this returns as soon
    as the jobs are queued. A failed step is reported in the result.
    """
    require_supported_versions()
    if device not in ("auto", "cuda", "cpu"):
        raise UsageError.at("--device", f"is {device}", "Choose auto, cuda or cpu")
    if exclude_overlap and not external:
        raise UsageError.at("--exclude-overlap", "applies to external cohorts", "Add one with --external")
    chosen, ledger = read_recipe(recipe), Ledger(Path(output).expanduser().resolve())
    labelled, others, new, excluded = map(_absolute, (sources, external, unlabelled or (), exclude_overlap))
    for source in labelled + others + new + excluded:
        if ledger.folder.is_relative_to(source):
            cause = f"is inside {source}, so its files would pass for cases"
            raise UsageError.at(ledger.folder, cause, "Name a folder elsewhere with -o")
    digests = HashCache(ledger.state_folder / "digests.json")
    # In a new folder every step is to run, whatever the scans hold, so a dry run need not read them.
    digest_of = str if dry_run and ledger.is_new else digests.get_hash
    inputs = survey(chosen, labelled, get_task(task) if task else None, others, new, excluded, digest_of)
    steps = build_steps(chosen, inputs)
    _require_apart(inputs.paths, steps, ledger.folder)
    for caveat in inputs.caveats:
        log.warning(caveat)
    if dry_run:
        return _preview(ledger, steps)
    ledger.review(steps)  # refuses a folder of other work before anything is written into it
    digests.save()
    return run_steps(ledger, steps, device=device, slurm=slurm, shards=shards)


def run_steps(
    ledger: Ledger,
    steps: Sequence[Step],
    *,
    device: str = "auto",
    slurm: Slurm | None = None,
    shards: int | None = None,
) -> Study:
    """Bring the folder up to date with `steps`."""
    if slurm:
        require_slurm(ledger.folder)
    with ledger.claimed():
        agenda = ledger.read_agenda()
        if live_jobs(agenda):
            remedy = f"Wait for them, or end them with: scancel --name {agenda.slurm_name}"
            raise InputError.at(ledger.folder, "still has jobs in Slurm's queue", remedy)
        ledger.wait_for_steps()
        gpus = local_gpus(device) if not slurm and any(step.gpu for step in ledger.review(steps)[0]) else []
        pending = ledger.prepare(steps)
        if (needed := sum(step.bytes for step in pending)) > (free := free_bytes(ledger.folder)):
            log.warning(
                "This may need %s of disk space, and only %s is free.", decimal(needed), decimal(free)
            )
        if shards:
            pending = with_shards(pending, shards, 1)
        elif slurm:
            pending = with_shards(pending, MOST_SLURM_SHARDS, CASES_A_SLURM_SHARD)
        else:
            pending = with_shards(pending, len(gpus), CASES_A_LOCAL_SHARD)
        for step in pending:
            ledger.record(step, "waiting")
        to_run = [step.name for step in pending]
        finished = [step.name for step in steps if step.name not in to_run]
        ledger.write_agenda(Agenda(steps=finished + to_run))
        if finished and to_run:
            log.info("Continuing, with %d of %d steps done.", len(finished), len(finished + to_run))
        if slurm:
            submit(ledger, pending, slurm, "cpu" if device == "cpu" else "cuda")
        else:
            run_locally(ledger, pending, gpus)
    return study_status(ledger.folder)


def _absolute(sources: Sources) -> list[Path]:
    return [Path(source).expanduser().resolve() for source in as_list(sources)]


def _require_apart(inputs: Sequence[Path], steps: Sequence[Step], folder: Path) -> None:
    written = {folder / Path(path).parts[0] for step in steps for path in step.written}
    for path in inputs:
        if any(map(path.is_relative_to, written)):
            raise UsageError.at(path, "is an input, but lies where the study writes", "Choose another folder")


def _preview(ledger: Ledger, steps: Sequence[Step]) -> Study:
    pending, outdated = ledger.review(steps)
    for output in sorted({step.output for step in outdated.values() if step.trains and step.output}):
        log.warning("%s is out of date, and would be set aside.", output)
    return Study(
        ledger.folder,
        [
            StepStatus(step.name, "waiting", bytes=step.bytes)
            if step in pending
            else StepStatus(step.name, "done")
            for step in steps
        ],
    )
