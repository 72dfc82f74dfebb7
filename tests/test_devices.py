"""Choosing a device, and recognising allocation failures."""

import subprocess
import sys

import pytest
import torch

from nnunet_ext.devices import choose_device, is_out_of_memory
from nnunet_ext.errors import UsageError
from nnunet_ext.study.local import local_gpus


@pytest.fixture
def fake_cuda(monkeypatch):
    def install(*, is_built=True, is_available=True, device_count=1, capability=(9, 0)):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])

    return install


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"is_built": False}, "built without CUDA"),
        ({"is_available": False, "device_count": 0}, "no NVIDIA GPU was found"),
        ({"is_available": False}, "the NVIDIA driver cannot run CUDA"),
        ({"capability": (7, 0)}, "needs sm_75 or later"),
    ],
)
def test_choose_device_without_usable_gpu_names_the_cause(fake_cuda, caplog, machine, cause):
    fake_cuda(**machine)
    assert choose_device("auto").type == "cpu"
    assert cause in caplog.text
    assert local_gpus("auto") == []
    with pytest.raises(UsageError, match=cause):
        choose_device("cuda")


def test_choose_device_with_usable_gpus_returns_cuda(fake_cuda, caplog):
    fake_cuda(device_count=2)
    assert [str(choose_device(name)) for name in ("auto", " CUDA:1", "cpu")] == ["cuda", "cuda:1", "cpu"]
    assert local_gpus("auto") == ["0", "1"]
    assert not caplog.records
    with pytest.raises(UsageError, match="cuda:0, cuda:1"):
        choose_device("cuda:2")


def test_is_out_of_memory_rejects_other_errors():
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)


def test_command_that_loaded_triton_exits_silently():
    pytest.importorskip("triton")
    program = "import triton, nnunet_ext.networks.mednext, nnunet_ext.cli; nnunet_ext.cli.main(['--version'])"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr == ""
