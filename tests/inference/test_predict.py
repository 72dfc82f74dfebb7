"""The `predict` command: its files, its reruns and its failures."""

import csv
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from helpers import NAMES_2021, ORIENTATIONS, gli, load, load_json, save, save_json, snapshot
from PIL import Image
from safetensors.torch import save_file
from tiny_models import REGIONS, agreement, stock_predict, write_case, write_model

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate
from nnunet_ext.inference import Predictor, export_pipeline, predict
from nnunet_ext.inference.predictor import Scan
from nnunet_ext.postprocessing import Rules, apply_rules
from nnunet_ext.volumes import read_volume

MASK = f"{gli(0)}.nii.gz"


def volumes(folder):
    with (folder / "volumes.csv").open() as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_outputs_lie_on_the_inputs_grid_under_its_header(run, model, tmp_path):
    for path in write_case(tmp_path / "in", names=NAMES_2021, orientation=ORIENTATIONS[29]):
        image = nibabel.load(path, mmap=False)
        image.set_qform(image.affine, 1)
        image.set_sform(image.affine, 2)
        nibabel.save(nibabel.Nifti1Image(image.get_fdata() / 7, None, image.header), path)
    out = tmp_path / "out"
    assert run("predict", tmp_path / "in", "-o", out, "-m", model, "--probabilities", "--overlays").code == 0

    mask, probabilities = nibabel.load(out / MASK), nibabel.load(out / "probabilities" / MASK)
    assert (mask.header["qform_code"], mask.header["sform_code"], mask.get_data_dtype()) == (1, 2, np.uint8)
    assert np.array_equal(mask.affine, image.affine)
    assert np.array_equal(probabilities.affine, image.affine)
    tissues = probabilities.get_fdata()
    likeliest = np.concatenate([1 - tissues.sum(3, keepdims=True), tissues], 3).argmax(3)
    assert agreement(load(out / MASK), likeliest) > 0.99
    assert float(volumes(out)[gli(0)]["TC_ml"]) == np.isin(load(out / MASK), (1, 3)).sum() / 1000
    assert len(Image.open(out / "overlays" / f"{gli(0)}.png").getcolors(2**24)) > 50
    assert evaluate(out, out, "brats2023-gli").summary["WT"]["dice"].mean == 1


def test_channel_numbers_follow_the_models_order_unless_models_differ(run, tmp_path, scans):
    plain, reordered = write_model(tmp_path / "a"), write_model(tmp_path / "b", channels=(3, 0, 2, 1))
    write_case(tmp_path / "numbered", names=("_0001", "_0003", "_0002", "_0000"))
    by_name, by_number = (Predictor(reordered).predict_files(f) for f in (scans, tmp_path / "numbered"))
    assert agreement(by_name.mask.data, by_number.mask.data) == 1
    refused = run("predict", tmp_path / "numbered", "-o", tmp_path / "out", "-m", plain, reordered)
    assert (refused.code, "channel numbers" in refused.err) == (1, True)


def test_bad_cases_are_listed_and_a_rerun_does_only_those(run, model, tmp_path):
    scans, out = tmp_path / "my scans", tmp_path / "my scans" / "out"
    files = [write_case(scans, number) for number in range(4)]
    files[1][1].unlink()
    files[2][0].write_bytes(files[2][0].read_bytes()[:900])
    (scans / "._x.nii.gz").write_bytes(b"junk")
    result = run("predict", scans, "-o", out, "-m", model)
    assert (result.code, "has no t1c" in result.err, "damaged" in result.err) == (1, True, True)
    assert [row["flags"].startswith("failed") for row in volumes(out).values()] == [False, True, True, False]
    for number in (1, 2):
        write_case(scans, number)
    again = predict(scans, out, model)
    assert (again.reused, again.problems, len(again.cases)) == ([gli(0), gli(3)], [], 4)


def test_a_result_is_reused_only_for_the_same_input_models_and_options(model, scans, tmp_path):
    def is_reused(**options):
        return bool(predict(scans, tmp_path / "out", model, **options).reused)

    assert [is_reused(), is_reused()] == [False, True]
    for options in ({"mirrors": 0}, {"folds": [1]}, {"vote": True}, {"overlays": True}):
        is_reused()
        assert [is_reused(**options), is_reused(**options)] == [False, True]
    for path in model.glob("fold_*/*.pth"):
        os.utime(path, (0, 0))  # as from an archive
    assert [is_reused(folds=[0]), is_reused(folds=[1]), is_reused()] == [False] * 3
    first = next(scans.iterdir())
    save(first, load(first) * 2)
    assert not is_reused()
    assert not list((tmp_path / "out").glob("overlays/*"))
    shutil.copyfile(model / "fold_0" / "checkpoint_final.pth", model / "fold_1" / "checkpoint_final.pth")
    assert not is_reused()


def test_a_corrected_mask_and_other_files_are_never_overwritten(run, model, scans, tmp_path):
    out = tmp_path / "out"
    predict(scans, out, model)
    corrected = save(out / MASK, load(out / MASK) * 0).read_bytes()
    assert "corrected since" in predict(scans, out, model).cases[gli(0)].flags
    assert "would be lost" in run("predict", scans, "-o", out, "-m", model, "--mirrors", 0).err
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert "would be lost" in run("predict", scans, "-o", copy, "-m", model).err
    assert (out / MASK).read_bytes() == (copy / MASK).read_bytes() == corrected
    assert run("predict", scans, "-o", scans, "-m", model).code == 2
    write_case(tmp_path / "others", 1)
    assert "other predictions" in run("predict", tmp_path / "others", "-o", out, "-m", model, "--vote").err


def test_a_wrong_path_costs_no_finished_mask(run, model, tmp_path):
    files, out = [write_case(tmp_path / "in", number) for number in range(2)], tmp_path / "out"
    rows = "".join(f"P{n},{','.join(map(str, paths))}\n" for n, paths in enumerate(files))
    (table := tmp_path / "cases.csv").write_text(f"case,t1n,t1c,t2w,t2f\n{rows}")
    predict(table, out, model, mirrors=0)
    masks = {path: path.read_bytes() for path in out.glob("*.nii.gz")}
    files[0][0].unlink()
    result = predict(table, out, model, mirrors=0, resample=True)
    assert (result.reused, [problem.case for problem in result.problems]) == (["P1"], ["P0"])
    assert "input unreadable since" in volumes(out)["P0"]["flags"]
    files[1][0].unlink()
    assert run("predict", table, "-o", out, "-m", model, "--mirrors", 8).code == 1
    assert {path: path.read_bytes() for path in out.glob("*.nii.gz")} == masks


def test_a_follow_up_that_we_predicted_is_not_taken_for_the_first_scan(model, tmp_path):
    for path, name in zip(write_case(tmp_path / "in"), ("t1n", "t1c", "t2w", "t2f"), strict=True):
        path.rename(path.with_name(f"Pat1 followup-{name}.nii.gz"))
    out = predict(tmp_path / "in", tmp_path / "out", model, mirrors=0).folder
    save(tmp_path / "ref" / "Pat1.nii.gz", load(out / "Pat1 followup.nii.gz"))
    with pytest.raises(InputError, match="Name each prediction"):
        evaluate(out, tmp_path / "ref", "brats2023-gli")


def test_a_sequence_that_lies_elsewhere_under_the_same_header_is_flagged(model, scans):
    assert "outlines differ" not in Predictor(model, mirrors=0).predict_files(scans).flags
    first = next(scans.iterdir())
    save(first, np.roll(load(first), 4, axis=1))
    assert "outlines differ" in Predictor(model, mirrors=0).predict_files(scans).flags


def test_an_interrupted_rerun_keeps_the_earlier_results(model, tmp_path, monkeypatch):
    for number in range(4):
        write_case(tmp_path / "in", number)
    predict(tmp_path / "in", tmp_path / "out", model, mirrors=0)
    before = snapshot(tmp_path / "out")
    monkeypatch.setattr(Predictor, "estimate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict(tmp_path / "in", tmp_path / "out", model, folds=[1])
    assert snapshot(tmp_path / "out") == before


def test_channels_without_distinct_names_go_by_number_and_surplus_ones_are_refused(model, scans, tmp_path):
    expected = Predictor(model).predict_files(scans).mask.data
    described = load_json(model / "dataset.json") | {"channel_names": dict.fromkeys("0123", "zscore")}
    save_json(model / "dataset.json", described)
    first = write_case(tmp_path / "numbered", names=("_0000", "_0001", "_0002", "_0003"))[0]
    assert agreement(Predictor(model).predict_files(first.parent).mask.data, expected) == 1
    shutil.copy(first, first.with_name(f"{gli(0)}_0004.nii.gz"))
    with pytest.raises(InputError, match="order is unknown"):
        Predictor(model).predict_files(first.parent)


def test_a_model_that_does_not_reorient_sees_scans_as_its_own_were_stored(tmp_path):
    model, sagittal = write_model(tmp_path / "model", reader="SimpleITKIO"), ORIENTATIONS[29]
    files = write_case(tmp_path / "in", orientation=sagittal)
    stock = stock_predict(model, [files], model / "fold_0" / "validation")
    for source in (model, export_pipeline(model, tmp_path / "pipeline")):
        ours = Predictor(source, mirrors=0, precision="float32").predict_files(tmp_path / "in")
        assert agreement(ours.mask.data, load(stock / MASK)) > 0.997


def test_shards_fill_one_folder(model, tmp_path):
    for number in range(3):
        write_case(tmp_path / "in", number)
    parts = [predict(tmp_path / "in", tmp_path / "out", model, shard=(index, 2)).cases for index in range(2)]
    assert list(map(list, parts)) == [[gli(0), gli(2)], [gli(1)]]
    assert predict(tmp_path / "in", tmp_path / "out", model).reused == list(volumes(tmp_path / "out"))


def test_an_empty_mask_is_flagged(run, tmp_path, scans):
    model = write_model(tmp_path / "model", labels=REGIONS)
    checkpoint = torch.load(path := model / "fold_0" / "checkpoint_final.pth")
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"].fill_(-99)
    torch.save(checkpoint, path)
    assert f"{gli(0)} (empty)" in run("predict", scans, "-o", tmp_path / "out", "-m", model).out
    assert volumes(tmp_path / "out")[gli(0)]["flags"] == "empty"


def test_a_region_that_the_rules_erase_is_flagged_and_they_come_with_a_caution(model, scans, tmp_path):
    rules = Rules(task="brats2023-gli", min_component_mm3=dict.fromkeys(("NETC", "SNFH", "ET"), 1e6))
    before = Predictor(model).predict_files(scans).volumes_ml
    flags = Predictor(export_pipeline(model, tmp_path / "p", rules=rules)).predict_files(scans).flags
    assert flags == ["empty", *(f"rules removed {r}" for r in ("WT", "TC", "ET") if before[r] >= 1)]
    assert len(flags) > 1
    assert "any true tumour" in rules.sentences()[-1]


def test_only_a_few_cases_are_in_memory_at_once(model, tmp_path, monkeypatch):
    for number in range(8):
        write_case(tmp_path / "in", number)
    estimate, held = Predictor.estimate, []

    def counting(self, scan, advance):
        if len(held) == 6:
            held.append(sum(type(thing) is Scan for thing in gc.get_objects()))
        held.append(0)
        return estimate(self, scan, advance)

    monkeypatch.setattr(Predictor, "estimate", counting)
    predict(tmp_path / "in", tmp_path / "out", model, mirrors=0, device="cpu")
    assert 1 <= max(held) <= 4


class Harmless:
    pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: (m / "fold_1/checkpoint_final.pth").write_bytes(b"PK\3\4"), "cannot be read"),
        (lambda m: torch.save({"x": Harmless()}, m / "fold_0/checkpoint_final.pth"), "could run code"),
        (lambda m: torch.save({"network_weights": {}}, m / "fold_1/checkpoint_final.pth"), "the weights"),
        (lambda m: torch.save({}, m / "fold_0/checkpoint_final.pth"), "not a checkpoint of nnU-Net"),
        (lambda m: (m / "plans.json").write_text("{}"), "followed"),
        (lambda m: (p := m / "plans.json").write_text(p.read_text().replace("PlainConv", "Odd")), "followed"),
        (lambda m: (m / "plans.json").unlink(), "not a model's folder"),
        (lambda m: (m / "dataset.json").unlink(), "cannot be read"),
    ],
)
def test_a_damaged_model_is_named_and_earlier_results_are_kept(run, model, scans, tmp_path, damage, message):
    predict(scans, tmp_path / "out", model, mirrors=0)
    before = snapshot(tmp_path / "out")
    damage(model)
    result = run("predict", scans, "-o", tmp_path / "out", "-m", model)
    assert (result.code, message in result.err, str(model) in result.err) == (1, True, True)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize(
    "options",
    [
        ("--folds", "0,7"),
        ("--mirrors", 3),
        ("--device", "cuda:99"),
        ("--weights", "much"),
        ("--weights", "1,2"),
    ],
)
def test_wrong_options_exit_with_2(run, model, scans, tmp_path, options):
    result = run("predict", scans, "-o", tmp_path / "out", "-m", model, *options)
    assert (result.code, options[0] in result.err, (tmp_path / "out").exists()) == (2, True, False)


def test_an_unknown_trainer_is_named(run, scans, tmp_path):
    model = write_model(tmp_path / "model", trainer="nnUNetTrainerOfAStranger")
    assert "nnUNet_extTrainer" in run("predict", scans, "-o", tmp_path / "out", "-m", model).err


def test_an_exported_pipeline_predicts_alone_in_one_process(run, model, scans, tmp_path):
    regions = write_model(tmp_path / "regions", labels=REGIONS)
    expected = Predictor([model, regions], weights=[3, 1], vote=True).predict_files(scans).mask.data
    for _ in range(2):
        assert (
            run("export", "-m", model, regions, "-o", tmp_path / "p", "--weights", "3,1", "--vote").code == 0
        )
    assert run("export", "-m", model, "-o", scans).code == 2
    moved = shutil.move(tmp_path / "p", tmp_path / "moved")
    shutil.rmtree(model)
    assert {path.suffix for path in snapshot(moved)} == {".json", ".safetensors"}
    assert load_json(moved / "pipeline.json")["format_version"] == 1

    forbidding = (
        "import sys; from nnunet_ext.cli import main\n"
        "def refuse(event, _): assert event not in ('os.fork', 'socket.connect', 'mmap.__new__'), event\n"
        "sys.addaudithook(refuse); sys.modules['_multiprocessing'].SemLock = None; main()"
    )
    command = [sys.executable, "-c", f"import _multiprocessing; {forbidding}", "predict", scans, "-m", moved]
    subprocess.run([*command, "-o", tmp_path / "out"], check=True, env=os.environ | {"HOME": "/dev/null"})
    assert agreement(load(tmp_path / "out" / MASK), expected) > 0.999


def test_a_stored_pipeline_of_version_1_gives_what_stock_nnunet_and_its_rules_gave(model, scans, tmp_path):
    """Its JSON is stored, and so are its tensors' names and shapes. Their values are the stock model's."""
    stored = Path(__file__).parents[1] / "stored"
    pipeline = shutil.copytree(stored / "pipeline-v1", tmp_path / "pipeline")
    shapes = load_json(stored / "pipeline-v1-tensors.json")
    for fold in ("fold_0", "fold_1"):
        weights = torch.load(model / fold / "checkpoint_final.pth")["network_weights"]
        tensors = {name: weights[name].reshape(shape).contiguous() for name, shape in shapes.items()}
        save_file(tensors, pipeline / "members" / "nnU-Net" / f"{fold}.safetensors")
    result = Predictor(pipeline, mirrors=0, precision="float32").predict_files(scans)
    files = {name: next(scans.glob(f"*{name}*")) for name in result.task.sequences}
    images = {name: read_volume(path) for name, path in files.items()}
    stock = read_volume(stock_predict(model, [list(files.values())], tmp_path / "stock") / MASK)
    expected = apply_rules(stock, Rules.read(stored / "rules-v2.json"), images)
    assert result.subtype == expected.subtype is not None
    assert agreement(result.mask.data, expected.mask.data) > 0.99


def test_a_real_scan_gets_a_good_mask(real_data, tmp_path):
    model, scans = next(real_data.glob("models/Dataset902*/*")), real_data / "native" / "brats2023_gli"
    predict(scans, tmp_path, model, mirrors=0)
    assert evaluate(tmp_path, scans, "brats2023-gli").summary["WT"]["dice"].mean > 0.8


def test_predict_unusable_ids_fail_alone(model, scans, tmp_path):
    invalid_ids = ["x" * 232, os.fsdecode(b"M\xfcller")]
    for path in list(scans.rglob("*.nii.gz")):
        for case_id in invalid_ids:
            shutil.copy(path, scans / path.name.replace(gli(0), case_id))
    result = predict(scans, tmp_path / "out", model, mirrors=0)
    assert {problem.case for problem in result.problems} == set(invalid_ids)
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == [MASK]
