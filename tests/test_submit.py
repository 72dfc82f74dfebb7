import tarfile
import zipfile

import nibabel
import numpy as np
import pytest
from helpers import ORIENTATIONS, gli, load, save, save_case, save_json, tumour


@pytest.fixture
def submit(tmp_path, run):
    for number in (1, 2):
        save_case(tmp_path / "images", gli(number))
        save(tmp_path / "pred" / f"{gli(number)}.nii.gz", tumour())
    paths = [tmp_path / "pred", "--images", tmp_path / "images", "-o", tmp_path / "out.zip"]
    return lambda task="brats2023-gli": run("submit", "zip", *paths, "--task", task)


def test_the_archive_is_flat_and_in_the_challenges_grid_and_numbers(tmp_path, submit):
    (tmp_path / "pred" / f"{gli(1)}.nii.gz").unlink()
    nested = tmp_path / "pred" / "other model"
    save(nested / f"{gli(1)}-seg.nii", tumour(et=4).astype(np.float32), orientation=ORIENTATIONS[13])
    save_json(nested / "dataset.json", {"labels": {"background": 0, "NCR": 1, "ED": 2, "ET": 4}})
    save(tmp_path / "pred" / f"{gli(3)}.nii.gz", tumour())
    result = submit()
    assert result.code == 0
    assert gli(3) in result.err

    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert archive.namelist() == [f"{gli(1)}.nii.gz", f"{gli(2)}.nii.gz"]
        path = archive.extract(f"{gli(1)}.nii.gz", tmp_path)
    image = nibabel.load(tmp_path / "images" / gli(1) / f"{gli(1)}-t1n.nii.gz")
    assert np.array_equal(nibabel.load(path).affine, image.affine)
    assert np.array_equal(load(path), tumour())
    assert load(path).dtype == np.uint8


FAULTS = {
    "has no mask for this case": lambda path: path.unlink(),
    "mm away from": lambda path: save(path, tumour(), np.eye(4)),
    "holds 7": lambda path: save(path, tumour(et=7)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_any_fault_leaves_the_earlier_archive_as_it_was(tmp_path, submit, cause):
    submit()
    earlier = (tmp_path / "out.zip").read_bytes()
    FAULTS[cause](tmp_path / "pred" / f"{gli(2)}.nii.gz")
    result = submit()
    assert result.code == 1
    assert cause in result.err
    assert (tmp_path / "out.zip").read_bytes() == earlier


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("brats2023-men", "is not a case of brats2023-men"),
        ("brats2021", "no challenge"),
        ("gli", "not a known task"),
    ],
)
def test_the_wrong_task_writes_nothing(tmp_path, submit, task, cause):
    assert cause in submit(task).err
    assert not (tmp_path / "out.zip").exists()


def test_our_own_archive_passes_the_check(tmp_path, run, submit):
    submit()
    result = run(
        "submit", "check", tmp_path / "out.zip", "--task", "brats2023-gli", "--images", tmp_path / "images"
    )
    assert (result.code, "2 sound masks and 0 faults" in result.out) == (0, True)


@pytest.mark.parametrize("ending", [".zip", ".tar.gz"])
def test_the_check_lists_every_fault_of_a_strangers_archive(tmp_path, run, ending):
    for number in range(1, 10):
        save_case(tmp_path / "images", gli(number))
    folder, archive = tmp_path / "masks", tmp_path / f"theirs{ending}"
    save(folder / "nested" / "team-00001-000.nii.gz", tumour().astype(np.float32))
    (folder / "._hidden.nii.gz").touch()
    faults = {
        "away from": save(folder / f"{gli(2)}.nii.gz", tumour(), np.eye(4)),
        "another orientation": save(folder / f"{gli(3)}.nii.gz", tumour(), orientation=ORIENTATIONS[1]),
        "directly followed": save(folder / f"{gli(4)}-seg.nii.gz", tumour()),
        "holds 4": save(folder / f"{gli(5)}.nii.gz", tumour(et=4)),
        "same ID": save(folder / f"{gli(6)}.nii.gz", tumour()),
        "damaged": save(folder / f"{gli(7)}.nii.gz", tumour()),
        "is no case of": save(folder / "BraTS-MEN-00008-000.nii.gz", tumour()),
        "Rename it, or remove it": save_json(folder / "notes.json", {}),
    }
    save(folder / "nested" / f"{gli(6)}.nii.gz", tumour())
    faults["damaged"].write_bytes(b"text")
    with zipfile.ZipFile(archive, "w") if ending == ".zip" else tarfile.open(archive, "w:gz") as packed:
        for path in sorted(folder.rglob("*.*")):
            getattr(packed, "write" if ending == ".zip" else "add")(path, path.relative_to(folder))

    result = run("submit", "check", archive, "--task", "brats2023-gli", "--images", tmp_path / "images")
    lines = result.err.splitlines()
    assert (result.code, "1 sound mask and 10 faults" in result.out) == (1, True)
    for cause, path in faults.items():
        assert any(cause in line and path.name in line for line in lines), cause
    assert all(f"has no mask for {gli(number)}" in result.err for number in (4, 9))


def test_an_archive_with_a_damaged_name_is_told_as_damaged(tmp_path, run):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("é/00001-000.nii.gz", "mask")
    path.write_bytes(path.read_bytes().replace("é".encode(), b"\xff\xff"))
    assert "a.zip: is damaged" in run("submit", "check", path, "--task", "brats2023-gli").err
    assert "No such file" in run("submit", "check", tmp_path / "b.zip", "--task", "brats2023-gli").err


def test_without_images_the_check_knows_the_challenges_shape(tmp_path, run):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(save(tmp_path / "m.nii.gz", tumour(shape=(182, 218, 182))), "00001-100.nii.gz")
    assert run("submit", "check", tmp_path / "a.zip", "--task", "brats2024-gli").code == 0
    assert "not 240x240x155" in run("submit", "check", tmp_path / "a.zip", "--task", "brats2023-gli").err
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    assert "holds no masks" in run("submit", "check", tmp_path / "empty.zip", "--task", "brats2023-gli").err
    assert "neither a zip" in run("submit", "check", tmp_path / "m.nii.gz", "--task", "brats2023-gli").err
