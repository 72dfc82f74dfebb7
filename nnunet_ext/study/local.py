"""Running steps on this machine: one at a time on each GPU, or one at a time on the CPU."""

import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from graphlib import TopologicalSorter
from queue import SimpleQueue

from nnunet_ext.errors import Problem
from nnunet_ext.study.execution import RERUN
from nnunet_ext.study.ledger import Ledger
from nnunet_ext.study.steps import Step

log = logging.getLogger(__name__)

SECONDS_BETWEEN_WORDS = 120


def local_gpus(device: str) -> list[str]:
    """Each GPU to use, as `CUDA_VISIBLE_DEVICES` names it."""
    if device == "cpu":
        return []
    import torch

    from nnunet_ext.devices import choose_device

    if choose_device(device).type == "cpu":
        log.warning("A CPU suits only a small recipe like `cpu`.")
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def run_locally(ledger: Ledger, steps: Sequence[Step], gpus: Sequence[str]) -> None:
    """A failure holds back only the steps that depend on it."""
    by_name = {step.name: step for step in steps}
    order = TopologicalSorter({step.name: [need for need in step.needs if need in by_name] for step in steps})
    order.prepare()
    lifeline, held_end = os.pipe()
    workers = [_Worker(ledger, gpu, lifeline) for gpu in gpus or [""]]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    started: list[str] = []

    def run(step: Step) -> bool:
        worker = idle.get()
        started.append(step.name)
        log.info("%d/%d %s%s", len(started), len(steps), step.name, worker.place if step.gpu else "")
        try:
            return worker.run(step)
        finally:
            idle.put(worker)

    if steps:
        log.info("Each step has a log in %s.", ledger.log_of(steps[0].name).parent)
    pool = ThreadPoolExecutor(len(workers))
    running: dict[Future[bool], str] = {}
    try:
        while True:
            running |= {pool.submit(run, by_name[name]): name for name in order.get_ready()}
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name = running.pop(future)
                if future.result():
                    order.done(name)
                else:
                    log.error("%s failed. Its log is %s", name, ledger.log_of(name))
    except KeyboardInterrupt:
        log.warning("Stopping. A training first saves its checkpoint.")
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.is_dismissed = True
        os.close(held_end)
        pool.shutdown()
        for worker in workers:
            worker.end()
        os.close(lifeline)


class _Worker:
    """Our side of `worker.py`, whose process starts when there is work for it."""

    def __init__(self, ledger: Ledger, gpu: str, lifeline: int) -> None:
        self.ledger, self.gpu, self.lifeline = ledger, gpu, lifeline
        self.place = f" on GPU {gpu}" if gpu else ""
        self.is_dismissed = False
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, step: Step) -> bool:
        process = self.process or self._start()
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(step.model_dump_json().encode() + b"\n")
        next_word = time.monotonic() + SECONDS_BETWEEN_WORDS
        # A forked child of a dead worker can keep the pipe open, so the process is watched as well.
        while process.poll() is None and not select.select([self.replies], [], [], 0.5)[0]:
            if step.trains and time.monotonic() > next_word:
                next_word += SECONDS_BETWEEN_WORDS
                log.info("  %s: %s", step.name, self.ledger.progress_of(step.name) or "in its first epoch")
        if process.poll() is not None or not (reply := os.read(self.replies, 1)):
            code = process.wait()
            self.end()
            if not self.is_dismissed:
                cause = f"its process ended with code {code}, as it may for lack of memory"
                self.ledger.record(step, "failed", [Problem(step.name, cause, RERUN)])
        elif reply[0]:
            raise OSError(reply[0], os.strerror(reply[0]), str(self.ledger.folder))
        elif step.gpu and self.gpu:
            self.end()  # nothing less gives all of the GPU's memory back
        entry = self.ledger.entry(step.name)
        if entry is None or entry.state not in ("done", "skipped"):
            return False
        for problem in entry.problems:  # told now, since mending a case after training repeats the training
            log.warning("warning: %s", problem)
        return True

    def end(self) -> None:
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            os.close(self.replies)
            self.process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self.replies, their_end = os.pipe()
        arguments = [self.ledger.folder, "cuda" if self.gpu else "cpu", self.lifeline, their_end]
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "nnunet_ext.study.worker", *map(str, arguments)],
            stdin=subprocess.PIPE,
            bufsize=0,
            cwd=self.ledger.folder,  # `-m` imports from here first, and the user's folder may be our clone
            env=os.environ | {"CUDA_VISIBLE_DEVICES": self.gpu},
            pass_fds=(self.lifeline, their_end),
            start_new_session=True,  # so that it can be ended together with its children
        )
        os.close(their_end)
        return self.process
