"""A full disk, an unwritable folder and Ctrl-C, at every command that writes files by itself."""

import errno
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import snapshot

TASK = "--task brats2023-gli"
COMMANDS = [
    "convert {scans} --dataset-id 2 --workdir {out}",
    "split 1 --test-fraction 0.3 --workdir {out}",
    "configure 1 short --base tiny --epochs 2 --workdir {out}",
    "radiomics {scans} -o {out}/features.csv",
    "predict {scans} -o {out}/masks -m {model} --mirrors 0 --probabilities --overlays",
    "ensemble {masks} {masks} -o {out}/masks",
    "export -m {model} -o {out}/pipeline",
    "fit -m {model} -o {out}/pipeline --images {scans}",
    "fit-rules {masks} {scans} -o {out}/rules.json " + TASK,
    "postprocess {masks} -o {out}/masks --rules {rules}",
    "evaluate {masks} {scans} -o {out}/scores " + TASK,
    "compare {scores} {scores} -o {out}/comparison",
    "submit zip {masks} --images {scans} -o {out}/masks.zip " + TASK,
    "submit container {model} -o {out}/container",
]


@contextmanager
def full_disk(_):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def unwritable(monkeypatch):
    """Permissions would not stop root."""

    def refuse(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", refuse)
        yield


@contextmanager
def ctrl_c(monkeypatch):
    """At the worst moment: just as a finished file is moved into place."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, interrupt)
        yield


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split(" {")[0].split(" -")[0])
def test_a_mishap_is_told_plainly_loses_nothing_and_a_rerun_completes(
    run, inputs, tmp_path, monkeypatch, command
):
    out = shutil.copytree(inputs["work"], tmp_path / "out")
    words = [word.format(out=out, **inputs) for word in command.split()]
    given, earlier = snapshot(inputs["scans"].parent), set(snapshot(out).values())
    for mishap, code, message in ((full_disk, 1, "free space"), (unwritable, 1, "denied"), (ctrl_c, 130, "")):
        with mishap(monkeypatch):
            result = run(*words)
        assert (result.code, message in result.err) == (code, True), result.err
        assert set(snapshot(out).values()) == earlier
    assert run(*words).code == 0
    assert not list(out.rglob(".partial*"))
    assert snapshot(inputs["scans"].parent) == given
