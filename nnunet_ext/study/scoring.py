"""The steps that take predicted masks."""

from pathlib import Path
from typing import Any

from nnunet_ext.errors import Problem
from nnunet_ext.evaluation import evaluate
from nnunet_ext.study import layout
from nnunet_ext.submission import submit_zip
from nnunet_ext.tasks import Task


def score(
    folder: Path, cohort: str, method: str, images: str, masks: str, task: dict[str, Any]
) -> list[Problem]:
    predictions, output = (
        folder / layout.predictions(cohort, method),
        folder / layout.evaluation(cohort, method),
    )
    return evaluate(predictions, folder / masks, Task(**task), output, images=folder / images).problems


def pack(folder: Path, predictions: str, images: str, task: str) -> None:
    submit_zip(folder / predictions, images, task, folder / layout.SUBMISSION)
