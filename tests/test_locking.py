"""Locks, and what a killed process leaves behind."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest
from helpers import gli, save_case, tumour
from study_stand_ins import calls, step

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.io import locking
from nnunet_ext.study.execution import execute
from nnunet_ext.study.ledger import Ledger

KILLED_CONVERSION = """
import os, signal, sys
from nnunet_ext.dataset_conversion import conversion
conversion.RawDataset.publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
conversion.convert(sys.argv[1], 1, workdir=sys.argv[2])
"""


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.02)


@pytest.mark.parametrize("dataset_id", [1, 2])
def test_convert_after_sigkill_removes_the_staged_scans(tmp_path, dataset_id):
    scans, raw = tmp_path / "scans", tmp_path / "nnUNet_raw"
    save_case(scans, gli(0), mask=tumour())
    process = subprocess.run([sys.executable, "-c", KILLED_CONVERSION, scans, tmp_path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert list(raw.glob(".partial-*/imagesTr/*"))
    dataset = convert(scans, dataset_id, workdir=tmp_path).folder
    assert list(raw.iterdir()) == [dataset]


@pytest.mark.usefixtures("short_lease")
def test_step_lock_of_a_dead_node_without_flock_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    ledger = Ledger(tmp_path)
    with locking.hold_lock(ledger.get_lock_path("a"), tmp_path):
        marker = ledger.get_lock_path("a").read_text()
    assert socket.gethostname() in marker
    ledger.get_lock_path("a").write_text(marker.replace(socket.gethostname(), "dead-node"))
    with patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        assert execute(tmp_path, step("a"), "cpu") == "done"
    assert calls(tmp_path) == ["a"]


@pytest.mark.usefixtures("short_lease")
def test_hold_lock_running_holder_raises_after_the_timeout(tmp_path):
    with locking.lock_output(tmp_path / "out"):
        with (
            pytest.raises(locking.LockedError, match=r"\.out\.lock"),
            locking.lock_output(tmp_path / "out", 0.1),
        ):
            pass
        assert locking.is_locked(tmp_path / ".out.lock")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("short_lease")
@pytest.mark.parametrize(
    ("handler", "stop_signal"), [("default_int_handler", signal.SIGINT), ("SIG_IGN", signal.SIGTERM)]
)
def test_hold_lock_lost_lease_stops_the_command(tmp_path, handler, stop_signal):
    program = f"""
import pathlib, signal, time
from nnunet_ext.io.locking import lock_output
signal.signal(signal.SIGINT, signal.{handler})
with lock_output(pathlib.Path("out")):
    pathlib.Path(".out.lock").unlink()
    for _ in range(1000):
        time.sleep(0.02)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == -stop_signal
    assert "the lock was lost" in result.stderr
