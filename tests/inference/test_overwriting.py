"""No command replaces a file that it cannot prove it wrote from the same case."""

import codecs
import csv
import gzip
import shutil

import nibabel
import numpy as np
import pytest
from helpers import gli, load, load_json, save, save_json, snapshot, tumour
from tiny_models import REGIONS, SHAPE, write_case, write_model

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.errors import InputError
from nnunet_ext.inference import Predictor, predict

MASK, TASK = f"{gli(0)}.nii.gz", ("--task", "brats2023-gli")


def read_flags(directory):
    with (directory / "volumes.csv").open(encoding="utf-8-sig") as file:
        return {row["case"]: row["flags"] for row in csv.DictReader(file)}


def write_exam(directory, seed):
    """Write a case whose only ID is the name of `directory`."""
    for path in write_case(directory, seed):
        path.rename(directory / path.name.rpartition("-")[2])
    return directory


CORRECTIONS = {
    "no sform": lambda path: nibabel.save(nibabel.Nifti1Image(tumour(shape=SHAPE), None), path),
    "4D": lambda path: save(path, np.stack([tumour(shape=SHAPE)] * 2, -1)),
    "not gzipped": lambda path: path.write_bytes(gzip.decompress(path.read_bytes())),
}


@pytest.mark.parametrize("correction", CORRECTIONS)
def test_predict_unreadable_corrected_mask_is_kept_and_reported(run, model, scans, tmp_path, correction):
    out = predict(scans, tmp_path / "out", model, mirrors=0).folder
    CORRECTIONS[correction](out / MASK)
    corrected = (out / MASK).read_bytes()
    for mirror_count, message in ((0, "It was edited, so it is kept"), (1, "would be lost")):
        result = run("predict", scans, "-o", out, "-m", model, "--mirrors", mirror_count)
        assert (result.code, message in result.err) == (1, True), result.err
        assert (out / MASK).read_bytes() == corrected


def test_predict_mask_corrected_during_the_run_is_kept(model, scans, tmp_path, monkeypatch):
    out, estimate = predict(scans, tmp_path / "out", model, mirrors=0).folder, Predictor.estimate

    def correct_and_estimate(*arguments):
        save(out / MASK, tumour(shape=SHAPE))
        return estimate(*arguments)

    monkeypatch.setattr(Predictor, "estimate", correct_and_estimate)
    assert "would be lost" in predict(scans, out, model, mirrors=1).problems[0].cause
    assert np.array_equal(load(out / MASK), tumour(shape=SHAPE))


def test_predict_other_patient_with_the_same_id_is_refused(run, model, tmp_path):
    first, second = (write_exam(tmp_path / name / "exam", seed) for seed, name in enumerate("AB"))
    out = predict(first, tmp_path / "masks", model, mirrors=0).folder
    before = snapshot(out)
    result = run("predict", second, "-o", out, "-m", model, "--mirrors", 0)
    assert (result.code, "another patient's" in result.err) == (1, True)
    assert snapshot(out) == before
    moved = shutil.copytree(first, tmp_path / "archive" / "exam")
    assert not predict(moved, out, model, mirrors=1).problems


def test_predict_receipt_without_sources_is_reused_but_proves_no_other_input(model, scans, tmp_path):
    out = predict(scans, tmp_path / "out", model, mirrors=0).folder
    receipt = load_json(receipt_path := out / ".receipts" / f"{gli(0)}.json")
    save_json(
        receipt_path, {key: receipt[key] for key in ("format_version", "method", "inputs", "mask", "summary")}
    )
    for path in out.glob(".volumes.csv*"):
        path.unlink()
    assert predict(scans, out, model, mirrors=0).reused == [gli(0)]
    save(image_path := next(scans.iterdir()), load(image_path) * 2)
    with pytest.raises(InputError, match="another patient's"):
        predict(scans, out, model, mirrors=0)


@pytest.mark.parametrize("fault", ["truncated", "needs resampling"])
def test_predict_failed_rerun_keeps_the_mask_and_flags_it(run, inputs, model, tmp_path, fault):
    scans, out = tmp_path / "scans", tmp_path / "out"
    image_path = write_case(scans, 0)[2]
    write_case(scans, 1)
    if fault == "needs resampling":
        save(image_path, load(image_path)[:-1])
    predict(scans, out, model, mirrors=0, resample=True, probabilities=True)
    before = {path: path.read_bytes() for path in out.rglob(MASK)}
    if fault == "truncated":
        image_path.write_bytes(image_path.read_bytes()[:900])
    result = predict(scans, out, model, mirrors=1)
    assert ([problem.case for problem in result.problems], list(result.cases)) == ([gli(0)], [gli(1)])
    assert {path: path.read_bytes() for path in out.rglob(MASK)} == before
    assert read_flags(out)[gli(0)].endswith("; outdated")
    assert "mixes masks" in run("evaluate", out, inputs["scans"], "-o", tmp_path / "scores", *TASK).err


def test_predict_other_probability_channels_is_refused(model, scans, tmp_path):
    out = predict(scans, tmp_path / "out", model, mirrors=0, probabilities=True).folder
    before = snapshot(out)
    with pytest.raises(InputError, match="holds results with the labels"):
        predict(scans, out, write_model(tmp_path / "regions", labels=REGIONS), mirrors=0, probabilities=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("shards", [(None, None), ((0, 2), None), ((0, 2), (1, 2))], ids=str)
def test_predict_concurrent_run_of_another_model_is_refused(model, tmp_path, monkeypatch, shards):
    scans, out, estimate = tmp_path / "scans", tmp_path / "out", Predictor.estimate
    write_case(scans, 0)
    other_model = write_model(tmp_path / "other", (5,))

    def start_second_run(*arguments):
        monkeypatch.setattr(Predictor, "estimate", estimate)
        with pytest.raises(InputError, match="in use by another process"):
            predict(scans, out, other_model, mirrors=0, shard=shards[1])
        if shards[1]:
            assert not predict(scans, out, model, mirrors=0, shard=shards[1]).problems
        return estimate(*arguments)

    monkeypatch.setattr(Predictor, "estimate", start_second_run)
    assert list(predict(scans, out, model, mirrors=0, shard=shards[0]).cases) == [gli(0)]


def test_predict_long_case_id_is_written(model, tmp_path):
    case = "P" * 199 + "1"
    assert list(
        predict(write_exam(tmp_path / case, 0), tmp_path / "out", model, probabilities=True).cases
    ) == [case]


def test_predict_table_has_a_byte_order_mark_only_with_accents(model, tmp_path):
    for case, prefix in (("Müller1", codecs.BOM_UTF8 + b"case,"), ("Miller1", b"case,")):
        out = predict(write_exam(tmp_path / case, 0), tmp_path / f"out-{case}", model, mirrors=0).folder
        assert (out / "volumes.csv").read_bytes().startswith(prefix)
        assert list(read_flags(out)) == [case]


def test_evaluate_input_table_in_the_output_directory_is_kept(run, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sequences = ("t1n", "t1c", "t2w", "t2f", "seg")
    row = ",".join(str(inputs["scans"] / f"{gli(0)}-{sequence}.nii.gz") for sequence in sequences)
    (tmp_path / "cases.csv").write_text(f"case,{','.join(sequences)}\n{gli(0)},{row}\n")
    before = snapshot(tmp_path)
    result = run("evaluate", inputs["masks"], "cases.csv", "-o", ".", *TASK)
    assert (result.code, "cases.csv: would be lost" in result.err) == (2, True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "edited_name"),
    [
        ("submit container {model} -o {out}", "Dockerfile"),
        ("submit zip {masks} --images {scans} -o {out}/masks.zip --task brats2023-gli", "masks.zip"),
        ("export -m {model} -o {out}", "pipeline.json"),
        ("fit-rules {masks} {scans} -o {out}/rules.json --task brats2023-gli", "rules.json"),
        ("radiomics {scans} -o {out}/features.csv", "features.csv"),
        ("compare {scores} {scores} -o {out}", "comparison.tex"),
        ("ensemble {masks} {masks} -o {out}", "volumes.csv"),
        ("postprocess {masks} -o {out} --rules {rules}", "removed.csv"),
    ],
    ids=lambda value: value.split(" {")[0],
)
def test_rerun_edited_output_is_kept(run, inputs, tmp_path, command, edited_name):
    out = tmp_path / "out"
    arguments = [word.format(out=out, **inputs) for word in command.split()]
    assert run(*arguments).code == 0
    with (out / edited_name).open("ab") as file:
        file.write(b"\n")
    before, result = snapshot(out), run(*arguments)
    assert (result.code, f"{edited_name}: would be lost" in result.err) == (2, True)
    assert snapshot(out) == before
    (out / edited_name).unlink()
    assert run(*arguments).code == 0


def test_convert_corrected_mask_and_other_patient_are_kept(tmp_path):
    first, second = (write_exam(tmp_path / name / "exam", seed) for seed, name in enumerate("AB"))
    for directory in (first, second):
        save(directory / "seg.nii.gz", tumour(shape=SHAPE))
    options = {"task": "brats2023-gli", "workdir": tmp_path / "work"}
    dataset = convert(first, 1, **options).folder
    with pytest.raises(InputError, match="with other content"):
        convert(second, 1, **options)
    save(dataset / "labelsTr" / "exam.nii.gz", tumour(netc=3, shape=SHAPE))
    save(first / "seg.nii.gz", tumour(netc=2, shape=SHAPE))
    before = snapshot(dataset)
    with pytest.raises(InputError, match=r"exam\.nii\.gz: would be lost"):
        convert(first, 1, **options)
    assert snapshot(dataset) == before
