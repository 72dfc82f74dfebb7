"""Script that runs in pyradiomics' own environment, so it must run on Python 3.11 and import nothing of ours.

argv[1] is a JSON object with `parameter_file` (a path or null), `settings` and `spacing`. stdin is an npz
archive of `region` and `scan_0`, `scan_1`, ..., which is empty to validate the parameters only. stdout is a
JSON object with `features` (one mapping for each scan) and `cpu_seconds`, or else with `parameter_error` or
`lesion_error`.
"""

import io
import json
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK
from radiomics.featureextractor import RadiomicsFeatureExtractor


def handle_request(request: dict[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    try:
        extractor = RadiomicsFeatureExtractor(*filter(None, [request["parameter_file"]]))
    except Exception as error:  # its YAML reader and its schema checker share no narrower type
        return {"parameter_error": " ".join(str(error).split())}
    extractor.settings.update(request["settings"], additionalInfo=False, label=1)

    images = {name: SimpleITK.GetImageFromArray(array) for name, array in arrays.items()}
    for image in images.values():
        image.SetSpacing(request["spacing"][::-1])
    features, start = [], time.process_time()
    for index in range(len(images) - 1):
        try:
            values = extractor.execute(images[f"scan_{index}"], images["region"])
        except ValueError as error:  # the lesion is too small, once resampled or for the file's limits
            return {"lesion_error": str(error)}
        features.append({name: float(np.real(value)) for name, value in values.items()})
        # Shape features do not depend on the scan, so only the first scan computes them.
        for feature_class in ("shape", "shape2D"):
            extractor.enabledFeatures.pop(feature_class, None)
    return {"features": features, "cpu_seconds": time.process_time() - start}


if __name__ == "__main__":
    # radiomics warns about its own defaults, and pykwalify logs the errors that it also raises.
    logging.disable()
    with np.load(io.BytesIO(sys.stdin.buffer.read()), allow_pickle=False) as archive:
        json.dump(handle_request(json.loads(sys.argv[1]), archive), sys.stdout)
