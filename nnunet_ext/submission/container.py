"""The build folder of a container for a challenge's test phase."""

import platform
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

import jinja2

from nnunet_ext.errors import UsageError
from nnunet_ext.io.output_directory import stage_directory
from nnunet_ext.storage import PathLike, write_text
from nnunet_ext.submission.packaging import pinned_requirements, write_wheel

MLCUBE, PARAMETERS, TARBALL = "mlcube.yaml", "workspace/parameters.yaml", "mlcube.tar.gz"
# Each is written from the template of its name.
TEMPLATES = ("Dockerfile", "run.py", MLCUBE, PARAMETERS)


def submit_container(
    pipeline: PathLike,
    output: PathLike = "container",
    *,
    image: str = "nnunet-ext-model:latest",
    authors: Sequence[str] = (),
    mirrors: int = 2,
) -> Path:
    """Write all that `docker build` and an MLCube submission need. `image` is the tag that you will push."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._/:-]*(:[\w.-]+)?", image):
        raise UsageError.at(
            "--image", f"is {image}", "Give a Docker tag in lower case, such as team/model:v1"
        )
    from nnunet_ext.inference import Predictor  # archives should not wait for torch

    ensemble = Predictor(pipeline, mirrors=mirrors, device="cpu").pipeline
    for model in ensemble.models:
        if not model.is_self_contained:
            cause = f"needs the trainer {model.trainer}, which the container would lack"
            raise UsageError.at(model.folder, cause, "Submit models of nnU-Net's own trainers, or of ours")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nnunet_ext.submission"),
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    with stage_directory(Path(output)) as folder:
        ensemble.write_into(folder / "pipeline")
        write_text(folder / "requirements.txt", "".join(f"{pin}\n" for pin in pinned_requirements()))
        values = {
            "python": platform.python_version(),
            "wheel": write_wheel(folder).name,
            "task": ensemble.task.name,
            "image": image,
            "authors": [{"name": author} for author in authors],
            "mirrors": mirrors,
        }
        for name in TEMPLATES:
            write_text(folder / name, environment.get_template(f"{Path(name).name}.jinja").render(values))
        with tarfile.open(folder / TARBALL, "w:gz") as tarball:
            for name in (MLCUBE, PARAMETERS):
                tarball.add(folder / name, Path(name).name)
    return Path(output)
