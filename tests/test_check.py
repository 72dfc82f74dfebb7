"""`check`, and the geometry of a case's sequences."""

import nibabel
import numpy as np
import pytest
from helpers import LPS, ORIENTATIONS, SHAPE, gli, load, load_as_lps, save, save_case, scan, snapshot, tumour
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunet_ext.dataset_conversion import check, convert


def sheared(amount):
    affine = LPS.copy()
    affine[0, 1] = amount
    return affine


def ramp(shape, affine, slope):
    """An image whose value is linear in the world's coordinates, so interpolation is exact."""
    world = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    return (2000 + world @ slope).astype(np.float32)


def test_every_problem_of_every_case_is_listed_in_one_pass(tmp_path, run):
    save_case(tmp_path, gli(0), mask=tumour())
    first = save_case(tmp_path, gli(1), mask=tumour(netc=255).astype(np.float32) + (tumour() == 2) / 2)
    first[1].unlink()
    save(first[0], scan(0), nibabel.affines.from_matvec(np.eye(3), [0, 0, 5]) @ LPS)
    second = save_case(tmp_path, gli(2), mask=tumour())
    second[3].write_bytes(second[3].read_bytes()[:999])
    before = snapshot(tmp_path)

    result = run("check", tmp_path)
    assert result.code == 1
    assert [line.split(": ")[1:3] for line in result.err.splitlines()[:-1]] == [
        [gli(1), str(first[1].parent)],
        [gli(1), str(first[4])],
        [gli(1), str(first[0])],
        [gli(2), str(second[3])],
    ]
    assert "2.5 (750 voxels), 255 (18 voxels)" in result.err
    assert "5.0 mm away" in result.err
    assert "1 sound case" in result.out
    assert snapshot(tmp_path) == before


def test_without_a_task_every_fault_that_needs_none_is_listed(tmp_path, run):
    names = ("_T1", "_T1ce", "_seg")
    save_case(tmp_path, "ann", names, tumour(et=4))
    save_case(tmp_path, "bo", names, tumour(et=4))[1].unlink()
    save_case(tmp_path, "cy", names, tumour(et=4) * 0.75)
    save_case(tmp_path, "di", ("_T1", "_T1ce", "_T2", "_seg"), tumour(et=4))
    save_case(tmp_path, "ed", names, tumour(et=4))[2].write_bytes(b"damaged")
    save_case(tmp_path, gli(1), mask=tumour(et=4))

    result = check(tmp_path)
    assert (result.sound_cases, result.tasks) == (["ann", "di"], {"unknown-task": 5, "brats2023-gli": 1})
    causes = {problem.case: problem.cause for problem in result.problems}
    expected = {"bo": "has no t1c", "cy": "holds 0.75", "ed": "is damaged", gli(1): "holds 4"}
    assert {case: cause[: len(expected[case])] for case, cause in causes.items()} == expected
    assert "whether t1c, t1n are all the sequences needed, nor what the labels" in result.warnings[-1].cause

    sound = run("check", tmp_path / "ann")
    assert (sound.code, "what the labels 1, 2, 4 mean. Pass --task" in sound.err) == (0, True)


def test_a_case_in_each_of_48_orientations_reaches_nnunet_as_one_anatomy(tmp_path):
    seen = set()
    for number, orientation in enumerate(ORIENTATIONS):
        source = tmp_path / str(number)
        save_case(source, gli(1), mask=tumour(), affine=LPS @ np.diag([1, 2, 3, 1]), orientation=orientation)
        files = sorted(convert(source, 1, workdir=tmp_path / f"work{number}").folder.glob("*Tr/*"))
        data, properties = NibabelIOWithReorient().read_images(files)
        seen.add((data.tobytes(), tuple(properties["spacing"])))
        assert np.array_equal(load_as_lps(files[-1]), tumour())
    assert len(seen) == 1


def test_rounding_in_a_header_is_repaired_and_logged(tmp_path, run):
    paths = save_case(tmp_path / "scans", gli(1), mask=tumour(), affine=sheared(1e-3))
    save(paths[2], load(paths[2]), LPS + np.diag([1e-5, 0, 0, 0]))
    result = run("convert", tmp_path / "scans", "--dataset-id", 1, "--workdir", tmp_path)
    assert result.code == 0
    assert "repaired" in result.err
    for output, path in zip(sorted(tmp_path.glob("nnUNet_raw/*/*Tr/*")), paths, strict=True):
        axes = nibabel.load(output).affine[:3, :3]
        assert np.allclose(axes.T @ axes, np.eye(3), atol=1e-5)
        assert np.array_equal(load(output), load(path))


def test_real_shear_is_refused_or_resampled(tmp_path):
    affine, slopes = sheared(np.tan(np.radians(10))), np.eye(4, 3) + 1
    for path, slope in zip(save_case(tmp_path / "scans", gli(1)), slopes, strict=True):
        save(path, ramp(SHAPE, affine, slope), affine)
    (problem,) = check(tmp_path / "scans").problems
    assert problem.cause == "is sheared by 10.0 degrees"

    image = nibabel.load(
        min(convert(tmp_path / "scans", 1, resample=True, workdir=tmp_path).folder.glob("*Ts/*"))
    )
    assert np.allclose(image.affine[:3, :3], np.eye(3))
    inner = np.s_[8:-8, 2:-2, 2:-2]
    assert np.allclose(image.get_fdata()[inner], ramp(image.shape, image.affine, slopes[0])[inner], atol=0.01)


def test_a_sequence_on_another_grid_is_resampled_only_on_request(tmp_path):
    paths = save_case(tmp_path / "scans", gli(1), mask=tumour())
    thick = nibabel.affines.from_matvec(np.diag([0.5, 0.5, 4]), [-22, 213, -4])
    save(paths[0], ramp((50, 60, 8), thick, [1, 2, 3]), thick)
    (problem,) = check(tmp_path / "scans").problems
    assert (problem.where, "--resample" in problem.remedy) == (paths[0], True)

    outputs = sorted(convert(tmp_path / "scans", 1, resample=True, workdir=tmp_path).folder.glob("*Tr/*"))
    assert np.allclose(load(outputs[0]), ramp(SHAPE, LPS, [1, 2, 3]), atol=0.01)
    assert outputs[1].read_bytes() == paths[1].read_bytes()
    assert np.array_equal(load(outputs[4]), tumour())


def test_resampling_does_not_hide_scans_that_are_apart_in_the_world(tmp_path):
    paths = save_case(tmp_path, gli(1), mask=tumour())
    save(paths[2], scan(0), np.eye(4))
    (problem,) = check(tmp_path, resample=True).problems
    assert "not aligned in the world" in problem.cause


def test_a_mask_flipped_out_of_the_brain_is_refused(tmp_path):
    *images, mask = save_case(tmp_path, gli(1), mask=tumour())
    for path in images:
        save(path, load(path) * (np.arange(SHAPE[1]) < 15)[:, None].astype(np.int16))
    assert not check(tmp_path).problems
    save(mask, tumour()[:, ::-1])
    (problem,) = check(tmp_path).problems
    assert problem.cause == "has 50% of its tumour where every image is 0"


@pytest.mark.parametrize("orientation", ORIENTATIONS[::13])
def test_the_heads_extent_is_its_box_eroded_by_1_and_dilated_by_4(tmp_path, orientation):
    shape = (30, 34, 16)
    t2 = save_case(tmp_path, gli(1))[2]
    for seed, path in enumerate(sorted(t2.parent.iterdir())):
        image = scan(seed, shape) // 100
        image[6:20, 8:28, 2:14] += 1000
        image[28, 1, 5] = 1000  # a speck, which erosion removes
        save(path, image, orientation=orientation)
    save(t2.with_name(f"{gli(1)}-seg.nii.gz"), tumour(shape=shape), orientation=orientation)
    assert check(tmp_path).extent == (7 - 4, 18 + 4, 9 - 4, 26 + 4, 8)


@pytest.mark.parametrize("content", [None, "slice.dcm"])
def test_a_folder_without_scans_says_what_is_expected(tmp_path, run, content):
    if content:
        (tmp_path / content).touch()
    result = run("check", tmp_path)
    assert result.code == 1
    assert "dcm2niix" in result.err
