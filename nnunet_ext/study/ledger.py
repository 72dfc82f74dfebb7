"""What a study's folder knows about its steps, and so which of them are still to do."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Literal

from nnunet_ext.errors import InputError, Problem
from nnunet_ext.io.atomic import remove_temporary_paths
from nnunet_ext.io.hashing import get_file_signature
from nnunet_ext.io.locking import hold_lock, require_unlocked
from nnunet_ext.storage import StoredRecord, validated, write_json
from nnunet_ext.study import outputs
from nnunet_ext.study.steps import Step

log = logging.getLogger(__name__)

STATE_FOLDER = ".study"
# A step whose study was killed gets this long to save a checkpoint.
SECONDS_TO_STOP = 60

State = Literal["waiting", "running", "done", "skipped", "failed"]


class Entry(StoredRecord):
    step: Step
    state: State
    problems: list[Problem] = []
    seconds: float | None = None


class Agenda(StoredRecord):
    """The steps of the latest run."""

    steps: list[str] = []
    slurm_name: str | None = None
    slurm_jobs: dict[str, str] = {}


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state_folder = folder / STATE_FOLDER

    @property
    def is_new(self) -> bool:
        return not (self.state_folder / "steps").exists()

    def log_of(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def progress_of(self, name: str) -> str | None:
        """How far a training says that it is."""
        text = self.log_of(name).read_text(errors="replace") if self.log_of(name).is_file() else ""
        return next(reversed(re.findall(r"Progress: (.* left)", text)), None)

    def get_lock_path(self, name: str) -> Path:
        return self.state_folder / "locks" / f"{name}.lease"

    def entry(self, name: str) -> Entry | None:
        """None if the step has no record, or a damaged one."""
        path = self._entry_path(name)
        content = _json_in(path) if path.is_file() else None
        return None if content is None else validated(Entry, content, path, "Restore it, or empty it")

    def record(
        self, step: Step, state: State, problems: Sequence[Problem] = (), seconds: float | None = None
    ) -> None:
        entry = Entry(step=step, state=state, problems=list(problems), seconds=seconds)
        write_json(self._entry_path(step.name), entry)

    def read_agenda(self) -> Agenda:
        path = self.state_folder / "agenda.json"
        remedy = "If none of this study's jobs is in Slurm's queue, delete it and run the study again"
        content = _json_in(path) if path.is_file() else {}
        if content is None:
            raise InputError.at(path, "is damaged", remedy)
        return validated(Agenda, content, path, remedy)

    def write_agenda(self, agenda: Agenda) -> None:
        write_json(self.state_folder / "agenda.json", agenda)

    def claimed(self) -> AbstractContextManager[None]:
        """Exclude every other study from the directory."""
        return hold_lock(self.get_lock_path("study"), self.folder)

    def wait_for_steps(self) -> None:
        """Those of a copy that was just killed may still be saving."""
        names = [name for name, entry in self._entries().items() if entry.state == "running"]
        require_unlocked(list(map(self.get_lock_path, names)), self.folder, SECONDS_TO_STOP + 5)

    def review(self, steps: Sequence[Step]) -> tuple[list[Step], dict[str, Step]]:
        """The steps to run, and the earlier ones whose results are out of date. Changes nothing."""
        entries = self._entries()
        entries |= self._stand_ins(steps, entries)
        outputs.require_own(self.folder, steps, (entry.step for entry in entries.values()))
        pending: dict[str, Step] = {}
        outdated: dict[str, Step] = {}
        for step in steps:
            entry = entries.get(step.name)
            has_new_input = not step.trains and any(need in pending for need in step.needs)
            if entry and (has_new_input or entry.step.key != step.key):
                outdated[step.name] = entry.step
            if not entry or step.name in outdated or not self._is_finished(entry):
                pending[step.name] = step
        current = {step.name for step in steps}

        # What this run does not ask for stays as it is, for as long as what it was made from does.
        @cache
        def is_stale(name: str) -> bool:
            if name in current or name not in entries:
                return name in outdated
            return any(map(is_stale, entries[name].step.needs))

        outdated |= {name: entry.step for name, entry in entries.items() if is_stale(name)}
        return list(pending.values()), outdated

    def prepare(self, steps: Sequence[Step]) -> list[Step]:
        """Clear away what is out of date, and return the steps to run. The folder must be claimed."""
        pending, outdated = self.review(steps)
        outputs.require_whole_models(self.folder, [step for step in steps if step.name not in outdated])
        # Only a step that was killed leaves these, and the search is long in a large study.
        if pending:
            remove_temporary_paths(self.folder, recursive=True)
        for name, step in outdated.items():
            is_done = (previous := self.entry(name)) is not None and previous.state == "done"
            finished_ns = get_file_signature(self._entry_path(name)).modified_ns if is_done else None
            outputs.retire(self.folder, step, finished_ns)
        cleared = {step.output for step in outdated.values() if step.output}
        for name, entry in self._entries().items():
            if entry.step.output in cleared or name in outdated:
                self._entry_path(name).unlink()
        for step in pending:
            if self._entry_path(step.name).exists() and not self.entry(step.name):
                log.warning("The record of %s was damaged, so that step runs again.", step.name)
            self.record(step, "waiting")
            outputs.recover(self.folder, step)
        return pending

    def _entry_path(self, name: str) -> Path:
        return self.state_folder / "steps" / f"{name}.json"

    def _entries(self) -> dict[str, Entry]:
        names = sorted(path.stem for path in self.state_folder.glob("steps/[!.]*.json"))
        return {name: entry for name in names if (entry := self.entry(name))}

    def _stand_ins(self, steps: Sequence[Step], entries: dict[str, Entry]) -> dict[str, Entry]:
        """For damaged records. Each of those steps runs again, and a training keeps its weights if it can.

        A key covers those of the step's needs, and a network's folds share one. So an unchanged later step,
        or another fold, shows that this one is unchanged.
        """
        keys = {name: entry.step.key for name, entry in entries.items()}
        unchanged = [step for step in steps if keys.get(step.name) == step.key]
        stand_ins = {}
        for step in steps:
            if step.name not in entries and self._entry_path(step.name).exists():
                is_same = any(step.name in other.needs or step.output == other.output for other in unchanged)
                earlier = step if is_same else step.model_copy(update={"key": "unknown"})
                stand_ins[step.name] = Entry(step=earlier, state="waiting")
        return stand_ins

    def _is_finished(self, entry: Entry) -> bool:
        step = entry.step
        if entry.state != "done":
            return entry.state == "skipped"
        if step.cases and entry.problems:  # the cause may have passed, such as a lack of memory
            return False
        return (self.folder / (step.proof or step.output or "")).exists()


def _json_in(path: Path) -> Any:
    """None if the file is damaged, as a power cut can leave it."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return None
