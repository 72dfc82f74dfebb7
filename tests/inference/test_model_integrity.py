"""Damaged weights, and plans that name other code than they should."""

import sys
import zipfile

import pytest
from helpers import load_json, save_json
from tiny_models import write_model
from torch.utils.serialization import config

from nnunet_ext.errors import InputError
from nnunet_ext.inference import Predictor, export_pipeline

CONFIGURATION = ("configurations", "tiny")
NETWORK_CLASS = (*CONFIGURATION, "architecture", "network_class_name")


def load_model(directory):
    predictor = Predictor(directory, device="cpu")
    predictor.load()
    return predictor


def zero_bytes(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(256))


def edit_plans(directory, keys, value):
    plans = parent = load_json(directory / "plans.json")
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    save_json(directory / "plans.json", plans)


def test_load_damaged_checkpoint_raises(tmp_path):
    path = write_model(tmp_path, seeds=(0, 1)) / "fold_1" / "checkpoint_final.pth"
    with zipfile.ZipFile(path) as archive:
        record = max((e for e in archive.infolist() if "/data/" in e.filename), key=lambda e: e.file_size)
    zero_bytes(path, record.header_offset + 512)
    with pytest.raises(InputError, match=r"fold_1.*fails the CRC check"):
        load_model(tmp_path)


def test_load_checkpoint_saved_without_checksums_succeeds(tmp_path):
    with config.patch({"save.compute_crc32": False}):
        write_model(tmp_path)
    assert load_model(tmp_path).task.labels


def test_load_damaged_pipeline_raises_unless_it_has_no_digest(tmp_path):
    pipeline = export_pipeline(write_model(tmp_path / "model"), tmp_path / "pipeline")
    load_model(pipeline)
    (path,) = pipeline.rglob("*.safetensors")
    zero_bytes(path, path.stat().st_size - 512)
    with pytest.raises(InputError, match=r"fold_0.safetensors: is damaged: its SHA-256"):
        load_model(pipeline)
    manifest = load_json(pipeline / "pipeline.json")
    del manifest["members"][0]["sha256"]
    save_json(pipeline / "pipeline.json", manifest)
    assert load_model(pipeline).task.labels


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (NETWORK_CLASS, "builtins.dict"),
        (NETWORK_CLASS, "torch.os.getcwd"),
        (NETWORK_CLASS, "missing.convert_conv_op_to_dim"),
        ((*CONFIGURATION, "architecture", "arch_kwargs", "nonlin"), "torch.load"),
        ((*CONFIGURATION, "normalization_schemes"), ["ABC"] * 4),
        ((*CONFIGURATION, "preprocessor_name"), "join"),
        ((*CONFIGURATION, "resampling_fn_data"), "recursive_find_python_class"),
        ((*CONFIGURATION, "resampling_fn_probabilities"), "recursive_find_resampling_fn_by_name"),
        (("label_manager",), "join"),
    ],
)
def test_load_plans_naming_other_code_raises(tmp_path, keys, value):
    edit_plans(write_model(tmp_path), keys, value)
    with pytest.raises(InputError, match=r"plans.json: has .* could run arbitrary code"):
        load_model(tmp_path)


def test_load_network_class_is_imported_only_from_outside_model_directory(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model")
    source = "from dynamic_network_architectures.architectures.unet import PlainConvUNet as Network\n"
    for directory, name in [(model, "bundled_networks"), (tmp_path, "installed_networks")]:
        (directory / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(directory)
    edit_plans(model, NETWORK_CLASS, "installed_networks.Network")
    load_model(model)
    edit_plans(model, NETWORK_CLASS, "bundled_networks.Network")
    with pytest.raises(InputError, match="not an installed"):
        load_model(model)
    assert "bundled_networks" not in sys.modules
