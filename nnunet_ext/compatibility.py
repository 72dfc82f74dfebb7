"""Run-time check of the dependencies that have an upper bound in pyproject.toml."""

import shlex
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from nnunet_ext.errors import InputError

_CHECKED_PACKAGES = ("nnunetv2", "torch")


def require_supported_versions() -> None:
    """Raise `InputError`, with the repair command, if nnU-Net or torch is outside its declared range.

    pip does not enforce our ranges in later installs. Only metadata is read, so neither package is imported.
    """
    requirements = map(Requirement, metadata.requires("nnunet-ext") or [])
    checked = [requirement for requirement in requirements if requirement.name in _CHECKED_PACKAGES]
    # torchvision, which timm imports, must match the torch that the command installs.
    command = [sys.executable, "-m", "pip", "install", *map(str, checked), "torchvision"]
    remedy = f"Run `{shlex.join(command)}`"
    for requirement in checked:
        try:
            installed = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            raise InputError.at(requirement.name, "is not installed", remedy) from None
        # Nightly and vendor builds, such as 2.11.0a0+abc, count as the release that they precede.
        if Version(installed).base_version not in requirement.specifier:
            cause = (
                f"version {installed} is not supported by nnunet-ext {metadata.version('nnunet-ext')}, "
                f"which needs {requirement}"
            )
            raise InputError.at(requirement.name, cause, remedy)
