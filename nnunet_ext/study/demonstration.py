"""A whole study of made-up scans, small enough for a CPU."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.compatibility import require_supported_versions
from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import Evaluation
from nnunet_ext.io.atomic import replace_directory, reserve_temporary_path
from nnunet_ext.io.output_directory import require_own_directory
from nnunet_ext.storage import PathLike
from nnunet_ext.study import layout
from nnunet_ext.study.driver import study
from nnunet_ext.study.ledger import Ledger
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.study.recipe import FITTED
from nnunet_ext.study.status import Study
from nnunet_ext.tasks import get_task

TASK = "brats2023-gli"
LABELLED_CASES, NEW_CASES = 30, 3
MARKER = ".nnunet-ext-demo"
OUTPUTS = {
    "scans": "made-up scans: labelled ones, and new ones to submit",
    "nnUNet_results": "the two trained networks",
    "pipelines": f"ready for `nnunet-ext predict`: each alone, and their {FITTED} ensemble",
    "predictions": "their masks",
    "evaluations": f"their scores: open {layout.TEST}/{FITTED}/report.html",
    layout.RESULTS: "the tables above",
    layout.SUBMISSION: "the new scans' masks, packed as BraTS takes them",
    "logs": "what each step printed",
}


@dataclass(frozen=True)
class Demo:
    folder: Path
    evaluation: Evaluation
    """Of the fitted ensemble, on the held-out scans."""
    study: Study


def demo(folder: PathLike = "nnunet-ext-demo") -> Demo:
    """Run the `demo` recipe. Like any study, an earlier demo in `folder` is continued, and edits are kept."""
    require_supported_versions()
    folder = Path(folder).resolve()
    require_own_directory(folder, "the demo", is_own=(folder / MARKER).exists())
    labelled, new = folder / "scans" / "labelled", folder / "scans" / "new"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    with Ledger(folder).claimed():
        for number in range(LABELLED_CASES + NEW_CASES):
            case_directory = (
                labelled if number < LABELLED_CASES else new
            ) / f"BraTS-GLI-{90000 + number}-000"
            if not case_directory.exists():
                with reserve_temporary_path(case_directory) as staging:
                    write_phantom(staging, case_directory.name, get_task(TASK), seed=number)
                    replace_directory(case_directory, staging / case_directory.name)
    result = study(labelled, "demo", folder, unlabelled=new, device="cpu")
    if result.problems:
        raise InputError(*result.problems)
    return Demo(folder, Evaluation.read(folder / layout.evaluation(layout.TEST, FITTED)), result)
