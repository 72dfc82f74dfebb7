import gzip

import nibabel
import numpy as np
import pytest
from helpers import LPS, ORIENTATIONS, SHAPE, load, save, scan, tumour
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.errors import InputError
from nnunet_ext.morphology import bounding_box
from nnunet_ext.volumes import Volume, read_grid, read_volume, write_volume


def test_all_48_orientations_give_the_same_anatomy(tmp_path):
    affine = LPS @ np.diag([0.5, 1, 3, 1])
    grid = read_grid(save(tmp_path / "reference.nii.gz", scan(0), affine))
    for orientation in ORIENTATIONS:
        turned = read_volume(save(tmp_path / "turned.nii.gz", scan(0), affine, orientation))
        assert np.array_equal(turned.on(grid).data, scan(0))


def test_a_shifted_grid_is_refused_with_its_offset(tmp_path):
    grid = read_grid(save(tmp_path / "t1.nii.gz", scan(0)))
    shifted = nibabel.affines.from_matvec(np.eye(3), [3, 4, 0]) @ LPS
    with pytest.raises(InputError, match=r"t2.nii.gz: lies up to 5.0 mm away from .*t1.nii.gz"):
        read_volume(save(tmp_path / "t2.nii.gz", scan(1), shifted)).on(grid)


def test_a_flip_in_the_header_alone_is_refused(tmp_path):
    grid = read_grid(save(tmp_path / "t1.nii.gz", scan(0)))
    with pytest.raises(InputError, match=r"23\.0 mm"):
        read_volume(save(tmp_path / "mask.nii.gz", tumour(), LPS @ np.diag([1, -1, 1, 1]))).on(grid)


def test_a_mask_keeps_both_forms_and_loses_the_scale_factor(tmp_path):
    image = nibabel.Nifti1Image(scan(0), None)
    image.set_qform(LPS, code=1)
    image.set_sform(LPS @ np.diag([1, 1, 2, 1]), code=2)
    image.header.set_slope_inter(2.5, 10)
    nibabel.save(image, tmp_path / "image.nii.gz")
    source = read_volume(tmp_path / "image.nii.gz")
    assert np.array_equal(source.data, scan(0) * 2.5 + 10)

    write_volume(tmp_path / "mask.nii.gz", Volume(tumour(), source.grid))
    written = nibabel.load(tmp_path / "mask.nii.gz")
    assert (written.header["qform_code"], written.header["sform_code"]) == (1, 2)
    assert np.allclose(written.get_qform(), image.get_qform())
    assert np.allclose(written.get_sform(), image.get_sform())
    assert load(tmp_path / "mask.nii.gz").dtype == np.uint8
    assert np.array_equal(load(tmp_path / "mask.nii.gz"), tumour())


@pytest.mark.parametrize("form", ["nii", "capitals", "big-endian", "nifti2", "4D", "qform only"])
def test_ways_of_saving_a_volume_read_alike(tmp_path, form):
    path = tmp_path / {"nii": "é a.b.nii", "capitals": "A.NII.GZ"}.get(form, "a.nii.gz")
    kind = nibabel.Nifti2Image if form == "nifti2" else nibabel.Nifti1Image
    header = nibabel.Nifti1Header(endianness=">") if form == "big-endian" else None
    image = kind(scan(0)[..., None] if form == "4D" else scan(0), LPS, header)
    if form == "qform only":
        image.set_qform(LPS, code=1)
        image.set_sform(None, code=0)
    nibabel.save(image, path)
    volume = read_volume(path)
    write_volume(tmp_path / "copy.nii.gz", volume)
    for data, affine in [(volume.data, volume.grid.affine), (load(tmp_path / "copy.nii.gz"), LPS)]:
        assert np.array_equal(data, scan(0))
        assert np.allclose(affine, LPS)


def test_a_file_without_geometry_is_refused(tmp_path):
    with pytest.raises(InputError, match="orientation is unknown"):
        read_volume(save(tmp_path / "a.nii.gz", scan(0), affine=None))


def test_an_absurd_size_is_refused_from_the_header(tmp_path):
    header = nibabel.Nifti1Image(scan(0), LPS).header
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with pytest.raises(InputError, match="claims 30000x30000x30000"):
        read_volume(tmp_path / "a.nii.gz")


@given(position=st.floats(0, 0.999), truncate=st.booleans())
def test_damage_never_gives_other_voxels(tmp_path_factory, position, truncate):
    path = save(tmp_path_factory.mktemp("damage") / "a.nii.gz", scan(0))
    content = bytearray(path.read_bytes())
    index = int(position * len(content))
    content[index] ^= 0x55
    path.write_bytes(content[:index] if truncate else content)
    try:
        outcome = read_volume(path).data
    except InputError as error:
        outcome = error.problems[0].where
    assert np.array_equal(outcome, scan(0)) or outcome == path


def test_bounding_box():
    assert bounding_box(tumour()) == np.s_[2:12, 3:15, 1:9]
    assert np.zeros(SHAPE)[bounding_box(np.zeros(SHAPE))].size == 0
