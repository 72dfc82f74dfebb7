"""The final validation, and what `predict` and `fit` make of a trained model."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load, load_json
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder2
from training_helpers import FAST, LABELS, MULTI_ENCODER, REORDERED_REGIONS

from nnunet_ext.inference import Predictor
from nnunet_ext.inference.probabilities import SavedPredictions, as_fractions
from nnunet_ext.volumes import read_grid


@pytest.mark.parametrize(("name", "dataset"), [(MULTI_ENCODER, LABELS), (FAST, REORDERED_REGIONS)])
def test_validation_keeps_the_probabilities_that_predict_gives(make_trainer, workdir, name, dataset):
    trainer = make_trainer(name, dataset, precision="float32")
    trainer.run_training()
    trainer.perform_actual_validation(True)
    folder = Path(trainer.output_folder, "validation")
    (mask,) = folder.glob("*.nii.gz")

    predictor = Predictor(trainer.output_folder_base, precision="float32")
    expected = predictor.predict_files(workdir / "scans" / mask.name.removesuffix(".nii.gz"))
    assert np.mean(load(mask) == expected.mask.data) > 0.999
    saved, compact = SavedPredictions(folder, predictor.task), folder / "probabilities" / mask.name
    for source in (compact, folder / mask.name.replace(".nii.gz", ".npz")):
        assert saved.file(mask) == source
        values = as_fractions(saved.read(mask, read_grid(mask)))
        np.testing.assert_allclose(values, np.stack(list(expected.probabilities.values())), atol=0.003)
        source.unlink()


@pytest.mark.slow
def test_the_summary_is_the_one_that_stock_nnunet_writes(make_trainer, tmp_path):
    trainer = make_trainer(FAST, REORDERED_REGIONS)
    trainer.run_training()
    trainer.perform_actual_validation(False)
    model, folder = Path(trainer.output_folder_base), Path(trainer.output_folder, "validation")
    references = Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")
    paths = (references, folder, model / "dataset.json", model / "plans.json", tmp_path / "stock.json")
    compute_metrics_on_folder2(*map(str, paths), num_processes=1, chill=True)
    assert load_json(folder / "summary.json") == load_json(tmp_path / "stock.json")
