"""The pyradiomics engine. It needs Python 3.11 or earlier, so it runs in a subprocess."""

import io
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.postprocessing.radiomics.lesions import NoLesion, largest_lesion
from nnunet_ext.postprocessing.radiomics.presets import PRESETS
from nnunet_ext.postprocessing.subtypes import Preset
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import Task
from nnunet_ext.volumes import Volume

INTERPRETER_VARIABLE = "NNUNET_EXT_PYRADIOMICS_PYTHON"

_SCRIPT = Path(__file__).with_name("pyradiomics_script.py")
_INSTALL_REMEDY = (
    "Run `python3.11 -m venv ENV && ENV/bin/pip install numpy setuptools wheel && "
    "ENV/bin/pip install --no-build-isolation pyradiomics==3.0.1`, and set it to ENV/bin/python"
)


class Extraction(NamedTuple):
    features: dict[str, float]
    cpu_seconds: float
    """Spent in pyradiomics, without interpreter start-up and data transfer."""


class Pyradiomics:
    """Measures the lesion that the built-in engine would, with a preset's settings or else a file's.

    Raises `UsageError` if the interpreter in `INTERPRETER_VARIABLE` cannot run pyradiomics, and `InputError`
    if pyradiomics rejects the file `parameters`.
    """

    def __init__(self, preset: Preset = "default", parameters: PathLike | None = None) -> None:
        self._interpreter = os.environ.get(INTERPRETER_VARIABLE, "")
        if not self._interpreter:
            cause = "is not set, and the pyradiomics engine needs an environment of its own"
            raise UsageError.at(INTERPRETER_VARIABLE, cause, _INSTALL_REMEDY)
        self._intensities = PRESETS[preset]
        self._parameter_file = None if parameters is None else os.fspath(parameters)
        try:
            response = self._run_script({}, {}, ())
        except OSError as error:
            cause = f"is {self._interpreter}, which cannot run pyradiomics ({error.strerror or error})"
            raise UsageError.at(INTERPRETER_VARIABLE, cause, _INSTALL_REMEDY) from None
        if "parameter_error" in response:
            cause = f"is not a parameter file that pyradiomics takes ({response['parameter_error']})"
            raise InputError.at(Path(parameters or ""), cause, "Correct it, following its manual")

    def __call__(self, images: Mapping[str, Volume], mask: Volume, task: Task) -> dict[str, float]:
        return self.extract_case(images, mask, task).features

    def extract_case(self, images: Mapping[str, Volume], mask: Volume, task: Task) -> Extraction:
        """Extract the features of the largest lesion in `mask`. A crash raises `InputError` for this case."""
        lesion = largest_lesion(images, mask, task)
        region = np.zeros(lesion.scan_shape, np.uint8)
        region[lesion.box] = lesion.inside
        preset_settings = {
            "normalize": True,
            "normalizeScale": self._intensities.scale,
            "binWidth": self._intensities.bin_width,
            "voxelArrayShift": self._intensities.shift,
            "resampledPixelSpacing": task.radiomics_spacing and [task.radiomics_spacing] * 3,
        }
        settings = {} if self._parameter_file else preset_settings
        try:
            return self.extract_arrays(lesion.scans, region, lesion.spacing.tolist(), settings)
        except ChildProcessError as error:
            remedy = "Check the free memory and the parameter file, or use --engine builtin"
            raise InputError.at(mask.grid.path, f"pyradiomics failed ({error})", remedy) from None

    def extract_arrays(
        self,
        scans: Mapping[str, NDArray[Any]],
        region: NDArray[np.uint8],
        spacing: Sequence[float],
        settings: Mapping[str, object],
    ) -> Extraction:
        """Extract the features of each of `scans`, by sequence, where `region` is 1.

        Arrays and `spacing` (mm) are in (z, y, x) order. `settings` are pyradiomics' own. Raises `NoLesion`
        if pyradiomics rejects `region`.
        """
        # SimpleITK takes only the native byte order.
        arrays = {
            f"scan_{index}": scan.astype(scan.dtype.newbyteorder("="), copy=False)
            for index, scan in enumerate(scans.values())
        }
        response = self._run_script(arrays | {"region": region}, settings, spacing)
        if "lesion_error" in response:
            raise NoLesion(response["lesion_error"])
        features = {}
        for sequence, values in zip(scans, response["features"], strict=True):
            for key, value in values.items():
                name = key.removeprefix("original_")
                features[name if name.startswith("shape") else f"{sequence}_{name}"] = value
        return Extraction(features, response["cpu_seconds"])

    def _run_script(
        self, arrays: Mapping[str, NDArray[Any]], settings: Mapping[str, object], spacing: Sequence[float]
    ) -> dict[str, Any]:
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **arrays)
        request = {"parameter_file": self._parameter_file, "settings": settings, "spacing": spacing}
        # -I keeps our PYTHONPATH, whose packages are built for another Python, off its import path.
        command = [self._interpreter, "-I", str(_SCRIPT), json.dumps(request)]
        process = subprocess.run(command, input=archive.getvalue(), capture_output=True)
        if process.returncode or not process.stdout.startswith(b"{"):
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(last_line or f"no response, exit code {process.returncode}")
        response: dict[str, Any] = json.loads(process.stdout)
        return response
