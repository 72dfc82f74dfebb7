"""Every trainer through the stock commands, and `predict` beside `nnUNetv2_predict`."""

import signal

import pytest
from gpu_helpers import DEVICE, ON_GPU, REGIONS, SETTINGS, compute_dice, run_command, start_command
from helpers import load, load_json

from nnunet_ext.trainers import configure, registry

pytestmark = pytest.mark.gpu


def assert_used_fast_path(log, *, compiled, cached):
    assert "plain layers" not in log, log
    assert f"{10 if cached else 0} of 10 cases stay in memory on {DEVICE.type}" in log, log
    if ON_GPU:
        assert "Steps run as CUDA graphs." in log, log
        assert ("Using torch.compile" in log) == compiled, log


def interrupt_in_second_epoch(process):
    """Return the log of a training that gets SIGTERM."""
    log = ""
    for line in process.stdout:
        log += line
        if line.rstrip().endswith(": Epoch 1"):
            process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM, log
    return log


def assert_predicts_as_stock(model, workdir):
    (dataset,) = workdir.glob("nnUNet_raw/Dataset002*")
    images, ours, stock = dataset / "imagesTr", workdir / "ours", workdir / "stock"
    options = "-f", 0, "-device", DEVICE.type, "-npp", 1, "-nps", 1
    with start_command(
        "nnUNetv2_predict_from_modelfolder", "-i", images, "-o", stock, "-m", model, *options
    ) as peer:
        log = run_command("nnunet-ext", "predict", images, "-o", ours, "-m", model, "--mirrors", 8)
        peer_log = peer.communicate()[0]
    assert peer.returncode == 0, peer_log
    assert "plain layers" not in log
    assert ("Running on the CPU" in log) != ON_GPU
    names = [path.name for path in (dataset / "labelsTr").iterdir()]
    actual, expected, references = (
        [load(directory / name) for name in names] for directory in (ours, stock, dataset / "labelsTr")
    )
    assert compute_dice(actual, references, REGIONS["WT"]) > 0.8
    for labels in REGIONS.values():
        assert compute_dice(actual, expected, labels) >= 0.99


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "uncompiled"])
@pytest.mark.parametrize("trainer", registry.__all__)
def test_trainer_stops_resumes_and_validates(workdir, monkeypatch, trainer, compiled):
    """One run caches its cases and the other streams them."""
    monkeypatch.setenv("nnUNet_compile", str(compiled))
    command = "nnUNetv2_train", 1, "small", 0, "-tr", trainer, "-device", DEVICE.type

    def configure_cache(cached):
        configure(
            1,
            "small",
            patch_size=(32, 32, 32),
            batch_size=2,
            settings=SETTINGS | {"case_memory": cached / 10},
        )

    configure_cache(compiled)
    with start_command(*command) as process:
        assert_used_fast_path(interrupt_in_second_epoch(process), compiled=compiled, cached=compiled)

    configure_cache(not compiled)
    log = run_command(*command, "--c")
    assert_used_fast_path(log, compiled=compiled, cached=not compiled)
    assert ": Epoch 0" not in log
    (model,) = workdir.glob("nnUNet_results/*/*")
    summary = load_json(model / "fold_0" / "validation" / "summary.json")
    assert summary["foreground_mean"]["Dice"] > (0.5 if ON_GPU else 0.2), log
    if not compiled:
        assert_predicts_as_stock(model, workdir)
