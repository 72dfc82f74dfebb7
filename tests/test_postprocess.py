import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    LPS,
    ORIENTATIONS,
    gli,
    load,
    load_as_lps,
    load_json,
    save,
    save_case,
    save_json,
    snapshot,
    tumour,
)
from hypothesis import given
from hypothesis import strategies as st
from rules_helpers import TASK, cohort, with_speck
from scipy import ndimage

from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.postprocessing import Rules, apply_rules, postprocess
from nnunet_ext.storage import write_json
from nnunet_ext.volumes import Volume, read_volume

STORED = Path(__file__).parent / "stored"


def rules(**sizes):
    return Rules(task=TASK, min_component_mm3=sizes)


def cleaned(folder, mask, rule, **geometry):
    save(folder / "in" / f"{gli(1)}.nii.gz", mask, **geometry)
    assert not postprocess(folder / "in", folder / "out", rule).problems
    return load_as_lps(folder / "out" / f"{gli(1)}.nii.gz")


def noise(seed):
    random = np.random.default_rng(seed)
    return random.choice(np.arange(4, dtype=np.uint8), (9, 10, 8), p=[0.7, 0.08, 0.14, 0.08])


def plainly_cleaned(mask, thresholds):
    """The documented rule, voxel by voxel, at 1 mm."""
    mask = np.pad(mask, 1)
    removed = np.zeros(mask.shape, bool)
    for label, threshold in enumerate(thresholds, start=1):
        components, _ = ndimage.label(mask == label, np.ones((3, 3, 3)))
        removed |= (components > 0) & (np.bincount(components.ravel())[components] < threshold)
    # Whole components that share a face are one piece.
    pieces, count = ndimage.label(removed)
    for label in (1, 2, 3):
        components, found = ndimage.label(removed & (mask == label), np.ones((3, 3, 3)))
        for number in range(1, found + 1):
            touched = np.unique(pieces[components == number])
            pieces[np.isin(pieces, touched)] = touched[0]
    result = mask.copy()
    for piece in range(1, count + 1):
        faces = [np.roll(pieces == piece, step, axis) & ~removed for axis in range(3) for step in (1, -1)]
        border = np.concatenate([mask[face] for face in faces])
        result[pieces == piece] = np.bincount(border, minlength=1).argmax()
    return result[1:-1, 1:-1, 1:-1]


@pytest.mark.parametrize(
    ("spacing", "threshold", "kept"), [(1, 8, True), (1, 9, False), (0.5, 2, False), (2, 64, True)]
)
def test_sizes_are_in_cubic_millimetres(tmp_path, spacing, threshold, kept):
    affine = LPS @ np.diag([spacing] * 3 + [1])
    result = cleaned(tmp_path, with_speck(tumour()), rules(SNFH=threshold), affine=affine)
    assert np.array_equal(result, with_speck(tumour()) if kept else tumour())


def test_a_piece_inside_the_tumour_leaves_no_hole_and_is_logged(tmp_path):
    assert np.array_equal(cleaned(tmp_path, tumour(), rules(NETC=50)), tumour(netc=3))
    assert (tmp_path / "out" / "removed.csv").read_text().split()[1:] == [f"{gli(1)},NETC,1,18.0"]


def test_an_empty_mask_stays_empty(tmp_path):
    assert not cleaned(tmp_path, 0 * tumour(), rules(ET=50)).any()


@given(st.integers(0, 999), st.tuples(*[st.integers(0, 12)] * 3), st.integers(0, 47))
def test_cleaning_matches_a_plain_reference_in_any_orientation(tmp_path_factory, seed, sizes, turn):
    named = dict(zip(["NETC", "SNFH", "ET"], sizes, strict=True))
    result = cleaned(
        tmp_path_factory.mktemp("p"), noise(seed), rules(**named), orientation=ORIENTATIONS[turn]
    )
    assert np.array_equal(result, plainly_cleaned(noise(seed), sizes))


def test_neither_inputs_nor_other_masks_are_overwritten(tmp_path):
    predictions, references = cohort(tmp_path, [(with_speck(tumour()), tumour())])
    before = snapshot(tmp_path)
    for output in (predictions, references):
        with pytest.raises(UsageError):
            postprocess(predictions, output, rules(SNFH=1000))
    assert snapshot(tmp_path) == before


def test_a_rerun_into_a_subfolder_finishes_good_cases_and_keeps_a_failed_cases_mask(tmp_path):
    predictions, _ = cohort(tmp_path, [(tumour(), tumour())] * 2)
    postprocess(predictions, predictions / "clean", rules())
    (predictions / f"{gli(0)}.nii.gz").write_bytes(b"cut short")
    result = postprocess(predictions, predictions / "clean", rules())
    assert [problem.case for problem in result.problems] == [gli(0)]
    assert list(result.changes) == [gli(1)]
    assert np.array_equal(load(predictions / "clean" / f"{gli(0)}.nii.gz"), tumour())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade nnunet-ext"),
        ({"min_component_mm3": {"ET": -1}}, "greater than or equal to 0"),
        ({"min_component_mm3": {"RC": 5}}, "each of NETC, SNFH, ET"),
        ({"task": "glioma"}, "glioma is not a known task"),
        ({"min_size": 5}, "min_size"),
        ({"min_component_mm3": {"ET": 5}, "min_component_voxels": {"ET": 5}}, "not both"),
        ({"redefine": {"ET": {"below_share": 5, "becomes": "NETC"}}}, "less than or equal to 1"),
        ({"redefine": {"ET": {"below_share": 0.05, "becomes": "RC"}}}, "names the tissues RC"),
        ({"subtype_rules": {"0": {}}}, "there are 0 subtypes"),
    ],
)
def test_bad_rules_name_the_file_and_the_cause(tmp_path, change, message):
    path = save_json(tmp_path / "rules.json", {"task": TASK, "min_component_mm3": {}} | change)
    with pytest.raises(InputError, match=f"rules.json: .*{message}"):
        Rules.read(path)


def test_masks_from_two_models_are_not_mixed_in_one_folder(tmp_path):
    first, _ = cohort(tmp_path / "a", [(tumour(), tumour())] * 2)
    second, _ = cohort(tmp_path / "b", [(tumour(), tumour())])
    postprocess(first, tmp_path / "clean", rules())
    with pytest.raises(UsageError, match=gli(1)):
        postprocess(second, tmp_path / "clean", rules())


def cleaned_as_in_the_paper(mask, sizes, shares):
    mask = mask.copy()
    for label, size in enumerate(sizes, start=1):
        components, _ = ndimage.label(mask == label, np.ones((3, 3, 3)))
        mask[(components > 0) & (np.bincount(components.ravel())[components] < size)] = 0
    for label, share in enumerate(shares, start=1):
        if mask.any() and (mask == label).sum() / (mask > 0).sum() < share:
            mask[mask == label] = 1
    return mask


@given(st.integers(0, 999), st.tuples(*[st.integers(0, 12)] * 3), st.tuples(*[st.integers(0, 12)] * 3))
def test_the_papers_rules_count_voxels_and_leave_holes(tmp_path_factory, seed, sizes, twentieths):
    tissues, shares = ["NETC", "SNFH", "ET"], np.divide(twentieths, 20)
    rule = Rules(
        task=TASK,
        min_component_voxels=dict(zip(tissues, sizes, strict=True)),
        leave_holes=True,
        redefine={
            name: {"below_share": n, "becomes": "NETC"} for name, n in zip(tissues, shares, strict=True)
        },
    )
    result = cleaned(tmp_path_factory.mktemp("p"), noise(seed), rule, affine=LPS @ np.diag([2, 1, 3, 1]))
    assert np.array_equal(result, cleaned_as_in_the_paper(noise(seed), sizes, shares))


@pytest.mark.parametrize(("share", "expected", "logged"), [(0.2, (3, 3), 1), (0.25, (2, 2), 2)])
def test_a_share_includes_what_earlier_labels_added(tmp_path, share, expected, logged):
    # Of 960 voxels, 18 are NETC and 192 are ET: together 21.9%.
    changes = {
        "ET": {"below_share": share + 0.01, "becomes": "edema"},
        "NETC": {"below_share": 0.02, "becomes": "ET"},
    }
    result = cleaned(tmp_path, tumour(), Rules(task=TASK, redefine=changes))
    assert np.array_equal(result, tumour(netc=expected[0], et=expected[1]))
    assert len((tmp_path / "out" / "redefined.csv").read_text().split()) == 1 + logged


def test_one_mask_is_cleaned_as_a_copy_and_its_labels_are_checked(tmp_path):
    grid = read_volume(save(tmp_path / "mask.nii.gz", tumour())).grid
    mask = Volume(with_speck(tumour()), grid)
    result = apply_rules(mask, rules(SNFH=9))
    assert np.array_equal(result.mask.data, tumour())
    assert np.array_equal(mask.data, with_speck(tumour()))
    assert (result.subtype, result.changes.removals) == (None, [("SNFH", 1, 8)])
    with pytest.raises(InputError, match=r"mask\.nii\.gz: holds 4"):
        apply_rules(Volume(tumour(et=4), grid), rules())


def test_a_rerun_does_only_what_is_missing_or_stale(tmp_path):
    predictions, _ = cohort(tmp_path, [(with_speck(tumour()), tumour())] * 4)
    outputs = [tmp_path / "clean" / f"{gli(number)}.nii.gz" for number in range(4)]
    assert not postprocess(predictions, tmp_path / "clean", rules(SNFH=9)).up_to_date
    untouched = outputs[3].stat()

    outputs[0].unlink()
    outputs[1].write_bytes(b"")
    os.utime(save(predictions / outputs[2].name, tumour(netc=3)), (0, 0))
    assert postprocess(predictions, tmp_path / "clean", rules(SNFH=9)).up_to_date == [gli(3)]
    assert (outputs[3].stat().st_ino, outputs[3].stat().st_mtime_ns) == (
        untouched.st_ino,
        untouched.st_mtime_ns,
    )
    assert np.array_equal(list(map(load, outputs)), [tumour(), tumour(), tumour(netc=3), tumour()])
    assert (tmp_path / "clean" / "removed.csv").read_text().split()[1:] == [
        f"{gli(n)},SNFH,1,8.0" for n in (0, 1, 3)
    ]

    assert not postprocess(predictions, tmp_path / "clean", rules()).up_to_date
    assert np.array_equal(load(outputs[3]), with_speck(tumour()))


def test_a_file_of_version_1_cleans_as_it_did_and_is_saved_as_version_2(tmp_path):
    old = Rules.read(STORED / "rules-v1.json")
    assert not old.needs_images
    assert np.array_equal(cleaned(tmp_path, noise(0), old), plainly_cleaned(noise(0), (0, 5, 10)))
    write_json(tmp_path / "rules.json", old)
    assert load_json(tmp_path / "rules.json")["format_version"] == 2
    assert Rules.read(tmp_path / "rules.json") == old


@pytest.mark.parametrize("version", ['"format_version": 1, ', ""])
def test_a_hand_written_file_may_spell_tissues_in_any_usual_way(tmp_path, version):
    text = "{" + version + '"task": "brats2021", "min_component_mm3": {"ET": 50, "edema": 8.5}}'
    (tmp_path / "rules.json").write_text(text, encoding="utf-8-sig")
    mask = read_volume(save(tmp_path / "mask.nii.gz", with_speck(tumour(et=4))))
    assert np.array_equal(apply_rules(mask, Rules.read(tmp_path / "rules.json")).mask.data, tumour(et=4))


def test_a_file_of_version_2_picks_the_rule_by_subtype_without_loading_torch(tmp_path):
    small = with_speck(tumour())
    large = np.where(ndimage.binary_dilation(tumour()) & (small == 0), 2, small).astype(np.uint8)
    line = with_speck(0 * small)
    line[2, 2:14, 2] = 3
    predictions, _ = cohort(tmp_path, [(mask, mask) for mask in (small, large, line)])
    for number in range(3):
        save_case(tmp_path / "scans", gli(number))
    program = (
        "import sys; from nnunet_ext.postprocessing import postprocess;"
        "postprocess(*sys.argv[1:4], images=sys.argv[4]);"
        "assert not {'torch', 'sklearn'} & sys.modules.keys()"
    )
    arguments = [predictions, tmp_path / "clean", STORED / "rules-v2.json", tmp_path / "scans"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)

    results = [load(tmp_path / "clean" / f"{gli(number)}.nii.gz") for number in range(3)]
    assert np.array_equal(results, [with_speck(tumour(netc=3)), with_speck(large, 0), with_speck(line, 0)])
    rows = [row.split(",", 2) for row in (tmp_path / "clean" / "subtypes.csv").read_text().splitlines()[1:]]
    assert [(subtype, bool(reason)) for _, subtype, reason in rows] == [
        ("0", False),
        ("1", False),
        ("", True),
    ]


def test_rules_by_subtype_need_each_cases_images(tmp_path, run):
    predictions, _ = cohort(tmp_path, [(tumour(), tumour())] * 2)
    command = ("postprocess", predictions, "-o", tmp_path / "clean", "--rules", STORED / "rules-v2.json")
    refused = run(*command)
    assert (refused.code, "--images" in refused.err, (tmp_path / "clean").exists()) == (2, True, False)

    paths = save_case(tmp_path / "scans", gli(0))
    partly = run(*command, "--images", tmp_path / "scans")
    assert (partly.code, f"{gli(1)}: " in partly.err) == (1, True)
    assert [path.name for path in (tmp_path / "clean").glob("*.gz")] == [f"{gli(0)}.nii.gz"]
    assert "(1 already up to date)" in run(*command, "--images", tmp_path / "scans").out
    save(paths[2], load(paths[2]) + 1)
    assert "(0 already up to date)" in run(*command, "--images", tmp_path / "scans").out
