"""Stock nnU-Net model folders with tiny, random networks, written without the code under test."""

from pathlib import Path

import numpy as np
import torch
from helpers import LPS, NAMES_2023, gli, save, save_json
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from scipy import ndimage

SEQUENCES = ("T1", "T1ce", "T2", "Flair")
LABELS = {"labels": {"background": 0, "NCR": 1, "ED": 2, "ET": 3}}
REGIONS = {
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": [3]},
    "regions_class_order": [2, 1, 3],
}
SHAPE = (22, 27, 19)


def head(seed, shape=SHAPE):
    """Four smooth sequences in an off-centre ellipsoid with a hole, and 0 outside it."""
    random = np.random.default_rng(seed)
    axes = np.meshgrid(*(np.linspace(-1, 1.2, side) for side in shape), indexing="ij", sparse=True)
    radius = sum(axis**2 for axis in axes)
    noise = ndimage.gaussian_filter(random.normal(size=(4, *shape)), (0, 1.5, 1.5, 1.5))
    return ((500 + 1500 * noise) * ((radius < 0.9) & (radius > 0.02))).astype(np.int16)


def write_case(folder, number=0, names=NAMES_2023, affine=LPS, orientation=None, shape=SHAPE):
    images = zip(names, head(number, shape), strict=False)
    return [
        save(Path(folder, f"{gli(number)}{name}.nii.gz"), data, affine, orientation) for name, data in images
    ]


def _plans(patch, reader, transpose, median_shape):
    dimensions = len(patch)
    resampling = {
        f"resampling_fn_{what}{suffix}": value
        for what, order in (("data", 3), ("seg", 1), ("probabilities", 1))
        for suffix, value in (
            ("", "resample_data_or_seg_to_shape"),
            ("_kwargs", {"is_seg": what == "seg", "order": order, "order_z": 0, "force_separate_z": None}),
        )
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": 2,
            "features_per_stage": [4, 8],
            "conv_op": f"torch.nn.Conv{dimensions}d",
            "kernel_sizes": [3, 3],
            "strides": [1, 2],
            "n_conv_per_stage": 1,
            "n_conv_per_stage_decoder": 1,
            "conv_bias": True,
            "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": [1.0] * dimensions,
        "normalization_schemes": ["ZScoreNormalization"] * 4,
        "use_mask_for_norm": [True] * 4,
        "architecture": architecture,
    }
    return {
        "dataset_name": "Dataset001_Tiny",
        "image_reader_writer": reader,
        "original_median_spacing_after_transp": [1, 1, 1],
        "original_median_shape_after_transp": list(median_shape),
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(4)},
        "configurations": {"tiny": configuration | resampling},
    }


def write_model(
    folder,
    seeds=(0,),
    *,
    labels=LABELS,
    channels=(0, 1, 2, 3),
    outputs=None,
    sigmoids=False,
    patch=(12, 16, 20),
    reader="NibabelIOWithReorient",
    transpose=(0, 1, 2),
    median_shape=(139, 168, 138),
    trainer="nnUNetTrainer",
):
    """One fold for each seed. `channels` and `outputs` reorder the same network's inputs and outputs."""
    plans = _plans(patch, reader, transpose, median_shape)
    if sigmoids:
        plans["configurations"]["tiny"]["nnunet_ext"] = {"activation": "sigmoid"}
    save_json(folder / "plans.json", plans)
    names = {str(place): SEQUENCES[channel] for place, channel in enumerate(channels)}
    save_json(folder / "dataset.json", {"channel_names": names, "file_ending": ".nii.gz"} | labels)
    heads = len(labels["labels"]) - ("regions_class_order" in labels)
    for fold, seed in enumerate(seeds):
        torch.manual_seed(seed)
        network = get_network_from_plans(*plans["configurations"]["tiny"]["architecture"].values(), 4, heads)
        first, last = network.encoder.stages[0][0].convs[0].conv, network.decoder.seg_layers[0]
        first.weight.data = first.weight.data[:, list(channels)]
        last.weight.data = 3 * last.weight.data[outputs or slice(None)]
        last.weight.data -= last.weight.data.mean(1, keepdim=True)  # or one label would win everywhere
        if sigmoids:
            last.weight.data[0] = 0
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": trainer,
            "init_args": {"configuration": "tiny"},
            "inference_allowed_mirroring_axes": tuple(range(len(patch))),
        }
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def stock_predict(model, cases, output, *, mirroring=False):
    """As `nnUNetv2_predict --save_probabilities`. `cases` has each one's files, in channel order."""
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), None)
    output.mkdir()
    names = [str(output / files[0].name.rpartition("-")[0]) for files in cases]
    predictor.predict_from_files_sequential([list(map(str, files)) for files in cases], names, True)
    return output


def agreement(first, second):
    """The share of voxels with the same label. Random networks label much of the head, in several tissues."""
    assert len(np.unique(first)) > 2
    return np.mean(first == second)
