"""Limiting the code that a plans file can name, since nnU-Net calls whatever it finds under such a name."""

import importlib.util
import inspect
import pydoc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_ext.errors import InputError
from nnunet_ext.nnunet.model_directory import ModelDirectory

_RESAMPLING_PACKAGE = "nnunetv2.preprocessing.resampling"


def validate_planned_code(
    plans: PlansManager, configuration: ConfigurationManager, directory: ModelDirectory
) -> None:
    """Raise InputError if a name resolves to code of another kind. nnU-Net reports unknown names."""
    for key, name, expected in _find_invalid_names(plans.plans, configuration.configuration, directory.path):
        cause = f"has {name} as its {key}, which is not {expected} and could run arbitrary code"
        raise InputError.at(
            directory.plans_path, cause, "Use the file that training wrote, from a trusted source"
        )


def _find_invalid_names(
    plans: dict[str, Any], configuration: dict[str, Any], model_path: Path
) -> Iterator[tuple[str, str, str]]:
    """Yield the key, the name and the expected kind of code."""
    architecture = configuration["architecture"]
    layers = {key: architecture["arch_kwargs"][key] for key in architecture["_kw_requires_import"]}
    for key, name in [("network_class_name", architecture["network_class_name"]), *layers.items()]:
        if name is not None and not _is_network_name(name, model_path):
            yield key, name, "an installed torch.nn.Module class"

    for name in configuration.get("normalization_schemes", ()):
        if not _is_absent_or_subclass(
            _search("nnunetv2.preprocessing.normalization", name), ImageNormalization
        ):
            yield "normalization scheme", name, "a normalization class"

    name = plans.get("label_manager", LabelManager.__name__)
    if not _is_absent_or_subclass(_search("nnunetv2.utilities.label_handling", name), LabelManager):
        yield "label_manager", name, "a label manager class"

    name = configuration["preprocessor_name"]
    if (found := _search("nnunetv2.preprocessing", name)) is not None and not hasattr(found, "run_case_npy"):
        yield "preprocessor_name", name, "a preprocessor class"

    for key in ("resampling_fn_data", "resampling_fn_seg", "resampling_fn_probabilities"):
        found = _search(_RESAMPLING_PACKAGE, configuration[key])
        if found is not None and not _is_resampling_function(found):
            yield key, configuration[key], "a resampling function"


def _is_network_name(name: str, model_path: Path) -> bool:
    parts = name.split(".")
    # Importing alone runs code, so programs and modules that came with the model are never imported.
    if parts[0] in sys.stdlib_module_names or any(not part or part.startswith("__") for part in parts):
        return False
    if spec := importlib.util.find_spec(parts[0]):
        locations = filter(None, [spec.origin, *(spec.submodule_search_locations or ())])
        if any(Path(location).resolve().is_relative_to(model_path.resolve()) for location in locations):
            return False
    found = pydoc.locate(name)
    if found is None:  # nnU-Net then searches by the last component
        found = _search("dynamic_network_architectures.architectures", parts[-1])
    return _is_absent_or_subclass(found, nn.Module)


def _is_resampling_function(found: object) -> bool:
    is_nnunet_function = inspect.isfunction(found) and found.__module__.startswith(_RESAMPLING_PACKAGE)
    return is_nnunet_function and callable(found) and "new_shape" in inspect.signature(found).parameters


def _is_absent_or_subclass(found: object, base: type) -> bool:
    return found is None or (inspect.isclass(found) and issubclass(found, base))


def _search(package: str, name: str) -> object:
    """Resolve `name` as nnU-Net does: to any attribute of any module in `package`."""
    return recursive_find_python_class(importlib.import_module(package).__path__[0], name, package)
