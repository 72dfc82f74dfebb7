import os
import subprocess
import sys
from pathlib import Path

import torch
from helpers import gli
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.trainers import registry

TRAINERS = registry.__all__
MULTI_ENCODER, MEDNEXT, SWIN, FAST = (
    f"nnUNetTrainer{name}" for name in ("MultiEncoderSE", "MedNeXt", "SwinUNETR", "Fast")
)
CPU = torch.device("cpu")
LABELS, REORDERED_REGIONS, ONE_SEQUENCE = 1, 2, 3
# For each channel of the reordered data set, the converted one that it holds.
REORDERING = [3, 2, 0, 1]
PATCH = (17, 30, 22)
TINY = {"width": 0.125, "size": "S", "epochs": 2, "steps_per_epoch": 2, "validation_steps": 1}


def run_stock(command, variables):
    name, *arguments = map(str, command)
    subprocess.run([Path(sys.executable).with_name(name), *arguments], env=os.environ | variables, check=True)


def stock_prediction(model, workdir, channels):
    predictor = nnUNetPredictor(use_mirroring=False, device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), [0])
    images = workdir / "nnUNet_raw" / "Dataset001_brats2023-gli" / "imagesTr"
    data, properties = NibabelIOWithReorient().read_images(
        [images / f"{gli(0)}_000{c}.nii.gz" for c in channels]
    )
    return predictor.predict_single_npy_array(data, properties, save_or_return_probabilities=True)[1]


def checkpoint_path(trainer, which="final"):
    return Path(trainer.output_folder, f"checkpoint_{which}.pth")


def checkpoint(trainer, which="final"):
    return read_checkpoint(checkpoint_path(trainer, which))


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
