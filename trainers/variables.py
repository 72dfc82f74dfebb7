"""The variables through which stock nnU-Net finds its folders and our trainers."""

import os
from pathlib import Path

from nnunet_ext.compatibility import require_supported_versions
from nnunet_ext.openmp import get_openmp_variables
from nnunet_ext.storage import PathLike
from nnunet_ext.workspace import VARIABLES, Workspace


def environment(workdir: PathLike) -> dict[str, str]:
    """Return the four `nnUNet_*` variables for `workdir`, and those of `get_openmp_variables`.

    Directories that the user has listed in `nnUNet_extTrainer` are kept.
    """
    require_supported_versions()
    ours = str(Path(__file__).resolve().parent / "discovery")
    listed = os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)  # noqa: SIM112
    searched = dict.fromkeys(filter(None, [*listed, ours]))
    folders = dict(zip(VARIABLES, map(str, Workspace.locate(workdir).folders), strict=True))
    return folders | {"nnUNet_extTrainer": os.pathsep.join(searched)} | get_openmp_variables()
