"""Running one step in this process, wherever that is."""

import logging
import os
import pkgutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nnunet_ext.errors import InputError, Problem
from nnunet_ext.io.locking import LockedError, hold_lock
from nnunet_ext.study.ledger import SECONDS_TO_STOP, Ledger, State
from nnunet_ext.study.steps import Step
from nnunet_ext.trainers import environment

log = logging.getLogger(__name__)

RERUN = "Running the study again continues from here"


def execute(folder: Path, step: Step, device: str) -> State:
    """Record the outcome. A training that a signal has stopped passes its `SystemExit` on."""
    ledger = Ledger(folder)
    os.environ.update(environment(folder))
    with _output_to(ledger.log_of(step.name)), ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(ledger.get_lock_path(step.name), folder, SECONDS_TO_STOP))
        except LockedError as error:
            log.error("error: %s", error)
            ledger.record(step, "failed", error.problems)
            return "failed"
        ledger.record(step, "running")
        log.info("== %s, started %s ==", step.name, time.strftime("%Y-%m-%d %H:%M:%S"))
        start = time.monotonic()
        state, problems = _attempt(folder, step, device)
        for problem in problems:
            log.error("error: %s", problem)
        ledger.record(step, state, problems, time.monotonic() - start)
    return state


def _attempt(folder: Path, step: Step, device: str) -> tuple[State, list[Problem]]:
    if step.only_if and not (folder / step.only_if).exists():
        return "skipped", []
    arguments = step.arguments | ({"device": device} if step.gpu else {})
    try:
        return "done", list(pkgutil.resolve_name(step.action)(folder, **arguments) or ())
    except InputError as error:
        return "failed", list(error.problems)
    except OSError as error:
        log.exception("Where it failed:")
        return "failed", [Problem.of(error)]
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        # This is how our trainers report bad input from inside nnU-Net.
        return "failed", [Problem(step.name, ending.code.removeprefix("error: ").rstrip("."), RERUN)]
    except Exception as error:
        log.exception("Where it failed:")
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return "failed", [Problem(step.name, cause, RERUN)]


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """By file descriptor, which also catches what libraries and their child processes print.

    Workers and jobs run unbuffered, so nothing is left to flush.
    """
    path.parent.mkdir(exist_ok=True)
    package, handler = logging.getLogger("nnunet_ext"), logging.StreamHandler()
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        package.removeHandler(handler)
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
