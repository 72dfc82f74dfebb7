"""Work on many cases at once, so that one bad case does not stop the others."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from nnunet_ext.errors import InputError, Problem

# Each worker holds one case in memory, and beyond this many the disk is the limit.
MAX_WORKERS = 8


def worker_count() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


def for_each_case[Item, Result](
    work: Callable[[Item], Result], items: Mapping[str, Item], description: str
) -> tuple[dict[str, Result], list[Problem]]:
    """Return the results by case, in the order given, and the problems of the cases that failed."""
    problems: list[Problem] = []
    return dict(each_case(work, items, description, problems)), problems


def each_case[Item, Result](
    work: Callable[[Item], Result], items: Mapping[str, Item], description: str, problems: list[Problem]
) -> Iterator[tuple[str, Result]]:
    """Yield each case with its result, in the order given. A failure goes to `problems` instead."""

    def attempt(case: str) -> Result | InputError:
        try:
            return work(items[case])
        except InputError as error:
            # A fresh error has no traceback, which would keep the case's volumes in memory.
            return InputError(*(replace(problem, case=case) for problem in error.problems))
        except MemoryError:
            remedy = "Check the size of its volumes, or allow more memory"
            return InputError(Problem(description, "ran out of memory", remedy, case))

    # Threads suffice: decompression, NumPy and SciPy release the interpreter lock.
    pool = ThreadPoolExecutor(worker_count())
    try:
        # The cases fill the cores, and NumPy's own threads would only spin beside them.
        with threadpool_limits(1, "blas"), progress_bar(description, len(items)) as advance:
            for case, outcome in zip(items, pool.map(attempt, items), strict=True):
                advance(1)
                if isinstance(outcome, InputError):
                    problems.extend(outcome.problems)
                else:
                    yield case, outcome
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def progress_bar(description: str, cases: int) -> Iterator[Callable[[float], None]]:
    """Lend a function that counts cases, or shares of one, as done. A terminal shows the time left."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal
    with Progress(
        console=console, transient=True, disable=console.quiet, speed_estimate_period=600
    ) as progress:
        job = progress.add_task(description, total=cases)
        yield lambda done: progress.advance(job, done)
