"""This installation of nnunet-ext as a wheel, and the versions of what it runs on."""

from importlib import import_module, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from wheel.wheelfile import WheelFile

NAME = "nnunet-ext"
# In a checkout, all but the first lie outside the package's own folder.
PACKAGES = ("nnunet_ext", "nnunet_ext.dataset_conversion", "nnunet_ext.postprocessing", "nnunet_ext.trainers")
_WHEEL = "Wheel-Version: 1.0\nGenerator: nnunet-ext\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> Path:
    """Pack the very code that is running, since its source tree may be long gone."""
    files = {}
    for package in PACKAGES:
        root = Path(import_module(package).__path__[0])
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[Path(*package.split("."), path.relative_to(root)).as_posix()] = path
    installed = metadata.distribution(NAME)
    stem = f"nnunet_ext-{installed.version}"
    with WheelFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, path in files.items():
            wheel.write(str(path), name)
        described = installed.read_text("METADATA") or installed.read_text("PKG-INFO")
        wheel.writestr(f"{stem}.dist-info/METADATA", described or "")
        wheel.writestr(f"{stem}.dist-info/entry_points.txt", installed.read_text("entry_points.txt") or "")
        wheel.writestr(f"{stem}.dist-info/WHEEL", _WHEEL)
    return folder / f"{stem}-py3-none-any.whl"


def pinned_requirements() -> list[str]:
    """All that we need, at the installed versions, but for the CUDA libraries, which torch pins itself."""
    pins: dict[str, str] = {}
    waiting = [NAME]
    while waiting:
        for requirement in map(Requirement, metadata.requires(waiting.pop()) or []):
            name = canonicalize_name(requirement.name)
            is_needed = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if is_needed and name not in pins and not name.startswith(("nvidia-", "cuda-")):
                pins[name] = Version(metadata.version(name)).public
                waiting.append(name)
    return [f"{name}=={version}" for name, version in sorted(pins.items())]
