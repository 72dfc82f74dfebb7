import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import gli, save, tumour
from tiny_models import SHAPE, write_case, write_model

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.evaluation import evaluate
from nnunet_ext.inference import predict

RULES = Path(__file__).parents[1] / "stored" / "rules-v1.json"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", (0, 1))


@pytest.fixture
def scans(tmp_path):
    write_case(tmp_path / "scans")
    return tmp_path / "scans"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    paths = {name: folder / name for name in ("scans", "model", "masks", "scores", "work")} | {"rules": RULES}
    for number in range(3):
        write_case(paths["scans"], number)
        save(paths["scans"] / f"{gli(number)}-seg.nii.gz", np.roll(tumour(shape=SHAPE), 3, (0, 1, 2)))
    write_model(paths["model"], patch=(20, 24, 20))
    predict(paths["scans"], paths["masks"], paths["model"], mirrors=0, probabilities=True)
    validation = shutil.copytree(paths["masks"], paths["model"] / "fold_0" / "validation")
    (validation / "summary.json").write_text("{}")
    evaluate(paths["masks"], paths["scans"], "brats2023-gli", paths["scores"])
    dataset = convert(paths["scans"], 1, workdir=paths["work"]).folder
    (planned := paths["work"] / "nnUNet_preprocessed" / dataset.name).mkdir(parents=True)
    shutil.copyfile(paths["model"] / "plans.json", planned / "nnUNetPlans.json")
    return paths
