"""Small actions in place of a study's real ones. Each notes its calls in `calls.txt`."""

import multiprocessing
import os
import resource
import signal
import time

from nnunet_ext.errors import InputError, Problem
from nnunet_ext.study.steps import Graph, Step


def step(name, action="write", needs=(), arguments=None, **fields):
    fields = {"output": f"out/{name}"} | fields
    arguments = {"name": name} | (arguments or {})
    return Step(name=name, action=f"study_stand_ins:{action}", arguments=arguments, needs=needs, **fields)


def chain(*steps):
    graph = Graph()
    for each in steps:
        graph.add(each)
    return list(graph.steps.values())


def calls(folder):
    path = folder / "calls.txt"
    return path.read_text().splitlines() if path.exists() else []


def wait_until(condition, seconds=30, interval=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(interval)


def _note(folder, text):
    with (folder / "calls.txt").open("a") as file:
        file.write(f"{text}\n")


def write(folder, name, text="", device=None, shard=None):
    _note(folder, name if shard is None else f"{name} {shard[0]}/{shard[1]}")
    (folder / "out" / name).mkdir(parents=True, exist_ok=True)
    (folder / "out" / name / "result").write_text(text)
    print(f"{name} ran on {device} {os.environ.get('CUDA_VISIBLE_DEVICES')}")


def fail_while_broken(folder, name, how):
    if (folder / "broken").exists():
        if how == "input":
            raise InputError.at("scan.nii.gz", "is bad", "Mend it")
        if how == "trainer":
            raise SystemExit("error: cuda: out of memory. Lower the width.")
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("a bug")
    write(folder, name)


def fill_the_disk_while_broken(folder, name):
    if (folder / "broken").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    write(folder, name)


def lose_a_case_while_broken(folder, name, device):
    write(folder, name)
    return [Problem("scan.nii.gz", "is bad", "Mend it", "case-1")] if (folder / "broken").exists() else []


def end_a_pool(folder, name):
    """As nnU-Net does, by SIGTERM."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])
        time.sleep(0.5)
    write(folder, name)


def meet(folder, name, device, other):
    """Ends only if `other` runs at the same time."""
    write(folder, name, device=device)
    wait_until(lambda: other in calls(folder), 10)


def train_until_stopped(folder, name, device):
    """As our trainers do: save on a signal, and continue from what was saved."""
    checkpoint = folder / "checkpoint"
    if checkpoint.exists():
        return write(folder, name, "continued")
    signals = []
    earlier = {
        number: signal.signal(number, lambda number, _: signals.append(number))
        for number in (signal.SIGTERM, signal.SIGUSR2)
    }
    (folder / "pid").write_text(str(os.getpid()))
    _note(folder, f"{name} started")
    wait_until(lambda: signals, 120)
    time.sleep(0.5)
    checkpoint.touch()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    raise SystemExit(128 + signals[0])
