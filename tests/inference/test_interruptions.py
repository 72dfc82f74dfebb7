"""Each writing command is interrupted at each file operation of a rerun that replaces earlier outputs."""

import itertools
import os
import re
import shutil
import sys
import tarfile
import threading
import zipfile
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import pytest
import typer
from helpers import gli, load, save, save_json

TASK, OTHER_TASK = "--task brats2023-gli", "--task brats2023-met"
# Each command, and the arguments that make its rerun write other content.
COMMANDS = {
    "convert": ("convert {sources} --dataset-id 2 --workdir {out}", ""),
    "split": ("split 1 --workdir {out}", "--test-fraction 0.3"),
    "configure": ("configure 1 short --base tiny --workdir {out}", "--epochs 2"),
    "radiomics": ("radiomics {case} -o {out}/features.csv", "--masks {mask}"),
    "predict": ("predict {case} -o {out}/masks -m {model} --probabilities --mirrors 0", "--mirrors 1"),
    "ensemble": ("ensemble {mask} {mask} -o {out}/masks --probabilities", "--vote"),
    "export": ("export -m {model} -o {out}/pipeline", "--vote"),
    "fit": ("fit -m {model} -o {out}/pipeline --images {scans}", OTHER_TASK),
    "fit-rules": ("fit-rules {masks} {scans} -o {out}/rules.json " + TASK, OTHER_TASK),
    "postprocess": ("postprocess {mask} -o {out}/masks --rules {rules}", "--rules {strict_rules}"),
    "evaluate": ("evaluate {mask} {case} -o {out}/scores " + TASK, OTHER_TASK),
    "compare": ("compare {scores} {scores} -o {out}/comparison", "{scores}"),
    "submit zip": ("submit zip {masks} -o {out}/masks.zip --images {case} " + TASK, "--images {scans}"),
    "submit container": ("submit container {model} -o {out}/container", "--mirrors 0"),
}
# These write their directories as `export` does, and take many times as long.
SLOW_COMMANDS = ("fit", "submit container")
EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"}


@pytest.fixture(scope="session")
def watch_operations():
    """Return a context manager that calls `callback(event, paths)` before each write below `directory`."""
    watchers, lock = [], threading.Lock()

    def dispatch_event(event, arguments):
        if not watchers or event not in EVENTS or (event == "open" and not arguments[2] & os.O_CREAT):
            return
        path = str(arguments[0])
        is_existing_directory = event == "os.mkdir" and Path(path).is_dir()
        if path.startswith(watchers[0][0]) and not path.endswith(".lock") and not is_existing_directory:
            with lock:
                watchers[0][1](
                    event, [argument for argument in arguments if isinstance(argument, str | Path)]
                )

    sys.addaudithook(dispatch_event)

    @contextmanager
    def watch(directory, callback):
        watchers.append((f"{directory}/", callback))
        try:
            yield
        finally:
            watchers.clear()

    return watch


def read_content(path):
    """Archives are compared by their members, since they hold timestamps."""
    if path.suffix in (".zip", ".whl"):
        with zipfile.ZipFile(path) as archive:
            return {member.filename: member.CRC for member in archive.infolist()}
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path) as archive:
            return {member.name: archive.extractfile(member).read() for member in archive}
    return path.read_bytes()


def read_outputs(directory):
    """Return the content of the visible files, and of a directory's backup, by relative path."""
    outputs = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        name = re.sub(r"^\.(\w+)\.replaced/", r"\1/", str(path.relative_to(directory)))
        if "/." not in f"/{name}":
            outputs[re.sub("T[rs]/", "/", name)] = read_content(path)  # `split` moves files from Tr to Ts
    return outputs


def restore_directory(directory, source):
    shutil.rmtree(directory)
    shutil.copytree(source, directory)


@pytest.fixture
def paths(inputs, tmp_path):
    """Add single-case inputs, which keep the number of file operations small."""
    paths = inputs | {name: tmp_path / name for name in ("case", "mask", "sources", "out")}
    other_cases = shutil.ignore_patterns(f"{gli(1)}*", f"{gli(2)}*")
    for name, source in {"case": "scans", "sources": "scans", "mask": "masks"}.items():
        shutil.copytree(inputs[source], paths[name], ignore=other_cases)
    paths["out"].mkdir()
    rules = {"task": "brats2023-gli", "min_component_mm3": dict.fromkeys(("NETC", "SNFH", "ET"), 1e6)}
    return paths | {"strict_rules": save_json(tmp_path / "strict.json", rules)}


@pytest.fixture
def fast_commands(monkeypatch):
    """Skip the fixed costs of a run, which no interruption depends on."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(typer.main, "get_command", cache(typer.main.get_command))
    monkeypatch.setattr("nnunet_ext.batch.threadpool_limits", lambda *_: nullcontext())


@pytest.mark.usefixtures("fast_commands")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_COMMANDS)) for name in COMMANDS]
)
def test_rerun_interrupted_at_any_operation_keeps_earlier_files(run, watch_operations, paths, tmp_path, name):
    out = paths["out"]
    command, options = ([word.format(**paths) for word in text.split()] for text in COMMANDS[name])
    if workspace_part := {"split": "nnUNet_raw", "configure": "nnUNet_preprocessed"}.get(name):
        shutil.copytree(paths["work"] / workspace_part, out / workspace_part)
    assert run(*command).code == 0
    mask_path = paths["sources"] / f"{gli(0)}-seg.nii.gz"
    save(mask_path, load(mask_path) % 3)
    before, initial_state = read_outputs(out), shutil.copytree(out, tmp_path / "initial")

    # The state before an operation is what SIGKILL would leave at that moment.
    killed_outputs, killed_states, indices = [], [], []

    def record_state(event, operands):
        index = len(killed_outputs)
        killed_outputs.append(read_outputs(out))
        # Operations inside a staging directory are all alike, so only every eighth costs a further run.
        is_staging = all(re.search(r"\.partial-[^/]*/", str(path)) for path in operands if "/" in str(path))
        if not is_staging or index % 8 == 0:
            indices.append(index)
        if not is_staging and event in ("os.rename", "shutil.rmtree"):
            state = tmp_path / f"killed-{index}"
            killed_states.append(shutil.copytree(out, state, ignore=shutil.ignore_patterns("*.lock")))

    with watch_operations(out, record_state):
        assert run(*command, *options).code == 0
    after = read_outputs(out)
    assert after != before

    def assert_intact(outputs):
        assert before.keys() <= outputs.keys()
        assert not [
            key for key, content in outputs.items() if content not in (before.get(key), after.get(key))
        ]

    for outputs in killed_outputs:
        assert_intact(outputs)

    for index in indices:
        counter = itertools.count()

        def interrupt(*_, index=index, counter=counter):
            if next(counter) == index:
                raise KeyboardInterrupt

        restore_directory(out, initial_state)
        with watch_operations(out, interrupt):
            assert run(*command, *options).code == 130
        assert_intact(read_outputs(out))

    for state in killed_states:
        restore_directory(out, state)
        result = run(*command, *options)
        assert result.code == 0, result.err
        assert read_outputs(out) == after
        assert not [path for path in out.rglob(".*") if re.search(r"partial|replaced|lock", path.name)]


@pytest.mark.parametrize("name", ["convert", "predict", "export", "evaluate"])
def test_outputs_are_flushed_before_they_get_their_names(run, paths, monkeypatch, name):
    flushed_files = set()

    def record_flush(descriptor):
        status = os.fstat(descriptor)
        if any(os.path.samestat(status, path.stat()) for path in list_visible_files()):
            return
        flushed_files.add((status.st_ino, status.st_size))

    def list_visible_files():
        return [
            path
            for path in paths["out"].glob("[!.]*/**/[!.]*")
            if path.is_file() and ".partial" not in str(path)
        ]

    monkeypatch.setattr(os, "fsync", record_flush)
    assert run(*(word.format(**paths) for word in COMMANDS[name][0].split())).code == 0
    files = {(path.stat().st_ino, path.stat().st_size) for path in list_visible_files()}
    assert files
    assert files <= flushed_files
