"""A process that runs the steps that a local study sends it, and never outlives that study.

It serves many steps, because importing torch and nnU-Net takes longer than most of them do.
"""

import errno
import os
import signal
import sys
import threading
import time
from pathlib import Path

from nnunet_ext.study.execution import execute
from nnunet_ext.study.ledger import SECONDS_TO_STOP
from nnunet_ext.study.steps import Step


def serve(folder: Path, device: str, lifeline: int, replies: int) -> None:
    """The reply to each step is one byte: 0, or the number of the error that kept it from being recorded."""
    threading.Thread(target=_end_with_the_study, args=[lifeline], daemon=True).start()
    for line in sys.stdin:
        reply = 0
        try:
            execute(folder, Step.model_validate_json(line), device)
        except OSError as error:
            reply = error.errno or errno.EIO
        os.write(replies, bytes([reply]))


def _end_with_the_study(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns once the study's end of the pipe is closed, as even SIGKILL does
    os.killpg(0, signal.SIGTERM)  # on which a trainer saves a checkpoint
    time.sleep(SECONDS_TO_STOP)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5]))
