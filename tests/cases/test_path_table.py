"""Tables of paths, and the one that `check --table` writes."""

import numpy as np
import pytest
from helpers import load_json, save, scan, tumour

from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_conversion import check, convert
from nnunet_ext.errors import InputError

TASK = "brats2023-gli"


@pytest.mark.parametrize("title", ["participant_id", "Patient No", "pat_id", "Subject Nr."])
def test_read_table_patient_column_is_used(tmp_path, title):
    (tmp_path / "cases.csv").write_text(f"case,{title},t1\na,P1,a.nii\nb,P1,b.nrrd\n")
    assert [case.stated_patient for case in find_cases(tmp_path / "cases.csv")] == ["P1", "P1"]


def test_read_table_unknown_column_is_named(tmp_path, caplog):
    (tmp_path / "cases.csv").write_text("case,Proband,t1\na,P1,a.nii\n")
    find_cases(tmp_path / "cases.csv")
    assert "unknown columns Proband. If one identifies patients" in caplog.text


@pytest.mark.parametrize("row", ["b,P2,x/../a.nii,", "a,P2,,b.nii"])
def test_read_table_entry_of_two_patients_raises(tmp_path, row):
    (tmp_path / "cases.csv").write_text(f"case,patient,t1,t2\na,P1,a.nii,\n{row}\n")
    with pytest.raises(InputError, match=r"row 3: .* row 2 gives to another patient"):
        find_cases(tmp_path / "cases.csv")


def test_check_table_is_an_editable_source(tmp_path, run):
    source, table = tmp_path / "scans", tmp_path / "tables" / "cases.csv"
    for index, visit in enumerate(["P1/a", "P1/b", "=Zoé/a"]):
        save(source / visit / "seg.nii.gz", tumour())
        for channel, name in enumerate(["t1", "T1-C" if index == 2 else "t1ce", "t2", "flair"]):
            save(source / visit / f"{name}.nii.gz", scan([index, channel]))
    result = run("check", source, "--task", TASK, "--table", table)
    assert result.code == 1
    assert "Read as t1c: t1ce.nii.gz (2)" in result.out
    assert "Case P1_b of patient P1" in result.out
    assert f"Ignored {source}/=Zoé/a/T1-C.nii.gz: is ambiguous" in result.out

    text = table.read_text(encoding="utf-8")
    assert "../scans/=Zoé/a/T1-C.nii.gz" in text.splitlines()[-1]
    edited = text.replace("t1.nii.gz,,", "t1.nii.gz,../scans/=Zoé/a/T1-C.nii.gz,")
    table.write_text(edited, encoding="utf-8")
    splits = load_json(convert(table, 1, task=TASK, workdir=tmp_path).folder / "splits_final.json")
    assert [split["val"] for split in splits] == [["P1_a", "P1_b"], ["=Zoé_a"]]
    assert run("check", source, "--table", table).code == 2
    assert table.read_text(encoding="utf-8") == edited


def test_check_table_keeps_frames_automatic_masks_and_conflicts(tmp_path):
    source = tmp_path / "scans"
    save(source / "BRATS_001.nii.gz", np.stack([scan(seed) for seed in range(4)], -1))
    for name in ("T1", "T1n", "automated_approx_segm"):
        save(source / f"UPENN-GBM-00001_11_{name}.nii.gz", tumour(et=4))
    expected = check(source, automatic_masks=True, table=tmp_path / "cases.csv").cases
    actual = find_cases(tmp_path / "cases.csv", automatic_masks=True)
    expected_files, actual_files = (
        {(file.path, file.case, file.kind, file.sequences) for case in cases for file in case.files}
        for cases in (expected, actual)
    )
    assert (actual_files, len(actual_files)) == (expected_files, 4)


def test_convert_exclude_overlap_takes_table_of_paths(tmp_path):
    for seed, name in enumerate(["seen/a", "seen/b", "new/later", "new/other"]):
        save(tmp_path / f"{name}.nii.gz", scan(seed))
    (tmp_path / "seen.csv").write_text("case,patient,t1c\na,P1,seen/a.nii.gz\nb,P2,seen/b.nii.gz\n")
    (tmp_path / "new.csv").write_text(
        "case,patient,t1c\ncopy,Q1,seen/a.nii.gz\nlater,P2,new/later.nii.gz\nother,Q3,new/other.nii.gz\n"
    )
    result = convert(
        tmp_path / "new.csv",
        1,
        task="brats2024-men-rt",
        exclude_overlap=tmp_path / "seen.csv",
        workdir=tmp_path,
    )
    assert (sorted(result.left_out), result.test_cases) == (["copy", "later"], ["other"])
