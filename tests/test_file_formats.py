"""Formats other than NIfTI, header units and forms, and files that claim too much memory."""

import gzip
import os
import subprocess
import sys
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from helpers import LPS, ORIENTATIONS, SHAPE, gli, load, save, save_case, scan, tumour

from nnunet_ext.dataset_conversion import check, convert
from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate
from nnunet_ext.labels import Numbering, read_mask
from nnunet_ext.postprocessing.radiomics import radiomics
from nnunet_ext.submission import submit_check, submit_zip
from nnunet_ext.tasks import get_task
from nnunet_ext.volumes import read_grid, read_volume

TASK = get_task("brats2023-gli")
IN_METRES = np.diag([1e-3, 1e-3, 1e-3, 1]) @ LPS


def export_with_itk(nifti_path, suffix, compress=False):
    """Replace a `.nii.gz` file by one in another format."""
    path = nifti_path.with_name(nifti_path.name.replace(".nii.gz", suffix.lower()))
    image = SimpleITK.ReadImage(nifti_path)
    nifti_path.unlink()
    SimpleITK.WriteImage(image, path, compress)
    return path.rename(path.with_name(nifti_path.name.replace(".nii.gz", suffix)))


def save_segmentation(path, layers, segments, start=(0, 0, 0)):
    """Write a `.seg.nrrd` file on the `LPS` grid. Each segment is a name, a layer and a value."""
    is_layered = len(layers) > 1
    fields = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {3 + is_layered}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, [len(layers)] * is_layered + list(layers[0].shape)))}",
        f"space directions: {'none ' * is_layered}(1,0,0) (0,1,0) (0,0,1)",
        f"kinds: {'list ' * is_layered}domain domain domain",
        "encoding: gzip",
        f"space origin: ({start[0]},{start[1] - 239},{start[2]})",
    ]
    for index, segment in enumerate(segments):
        keys = zip(("Name", "Layer", "LabelValue"), segment, strict=False)
        fields += [f"Segment{index}_{key}:={value}" for key, value in keys]
    path.write_bytes("\n".join([*fields, "\n"]).encode() + gzip.compress(np.uint8(layers).tobytes("F")))
    return path


def save_in_unit(path, data, affine, unit):
    image = nibabel.Nifti1Image(data, affine)
    image.header.set_xyzt_units(unit)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("suffix", [".nrrd", ".NRRD", ".mha", ".hdr", ".img", ".img.gz", ".Nii.Gz"])
def test_read_volume_other_format_gives_same_voxels_and_affine(tmp_path, suffix):
    path = save(tmp_path / "a.nii.gz", scan(0), LPS @ np.diag([0.5, 1, 3, 1]), ORIENTATIONS[21])
    expected_voxels, expected_affine = load(path), nibabel.load(path).affine
    volume = read_volume(export_with_itk(path, suffix))
    assert np.array_equal(volume.data, expected_voxels)
    assert np.allclose(volume.grid.affine, expected_affine)


def test_read_volume_analyze_warns_and_rejects_truncation(tmp_path, caplog):
    nibabel.save(nibabel.AnalyzeImage(scan(0), np.diag([-1, 2, 3, 1])), tmp_path / "a.hdr")
    volume = read_volume(tmp_path / "a.hdr")
    assert np.array_equal(volume.data, scan(0))
    assert volume.grid.spacing.tolist() == [1, 2, 3]
    assert "left and right" in caplog.text
    os.truncate(tmp_path / "a.img", 1000)
    with pytest.raises(InputError, match="15,360 bytes of voxels in a file of 1,000"):
        read_volume(tmp_path / "a.hdr")


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("truncate", [False, True])
def test_read_volume_damaged_compressed_voxels_raises(tmp_path, suffix, truncate):
    path = export_with_itk(save(tmp_path / "a.nii.gz", scan(0)), suffix, compress=True)
    assert np.array_equal(read_volume(path).data, scan(0))
    content = path.read_bytes()
    path.write_bytes(content[:5000] + (b"" if truncate else bytes(200) + content[5200:]))
    with pytest.raises(InputError, match="is damaged"):
        read_volume(path)


def test_read_grid_nrrd_without_space_raises(tmp_path):
    header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n"
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(8))
    with pytest.raises(InputError, match="orientation is unknown"):
        read_grid(tmp_path / "a.nrrd")


def test_read_grid_nrrd_with_latin1_name_raises(tmp_path):
    path = export_with_itk(save(tmp_path / "a.nii.gz", scan(0)), ".nrrd")
    with pytest.raises(InputError, match="not UTF-8"):
        read_grid(path.rename(tmp_path / os.fsdecode(b"caf\xe9.nrrd")))


@pytest.mark.parametrize(
    ("layers", "segments"),
    [
        ([tumour(et=1, netc=2, snfh=3)], [("Enhancing tumour", 0, 1), ("necrosis", 0, 2), ("Edema", 0, 3)]),
        ([tumour(1, 1, 1), tumour(2, 0, 2), tumour(0, 0, 3)], [("WT", 0, 1), ("TC", 1, 2), ("ET", 2, 3)]),
        ([tumour(0, 0, 1), tumour(1, 0, 0), tumour(0, 1, 0)], [("ET",), ("NCR",), ("ED",)]),
    ],
    ids=["tissues", "nested regions", "before Slicer 4.11"],
)
def test_read_mask_slicer_segmentation_uses_segment_names(tmp_path, layers, segments):
    path = save_segmentation(tmp_path / "a.seg.nrrd", layers, segments)
    assert np.array_equal(read_mask(path, Numbering.of(TASK), TASK).data, tumour())


@pytest.mark.parametrize(
    ("names", "message"),
    [(("Segment_1", "ET"), "lacks: Segment_1"), (("edema", "ET"), "192 voxels in edema and ET")],
)
def test_read_mask_ambiguous_segments_raises(tmp_path, names, message):
    layers = [tumour(1, 1, 1), tumour(0, 0, 1)]
    path = save_segmentation(tmp_path / "a.seg.nrrd", layers, [(name,) for name in names])
    with pytest.raises(InputError, match=message):
        read_mask(path, Numbering.of(TASK), TASK)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".mhd", ".hdr", ".img.gz", ".Nii.Gz"])
def test_commands_other_format_give_same_results(tmp_path, suffix):
    scans, paths = tmp_path / "scans", save_case(tmp_path / "scans", gli(1), mask=tumour())
    expected, features = list(map(load, paths)), radiomics(scans).features
    for path in paths:
        export_with_itk(path, suffix)
    directory = convert(scans, 1, workdir=tmp_path).folder
    outputs = sorted(directory.glob("*Tr/*.nii.gz"))
    assert np.array_equal(list(map(load, outputs)), expected)
    assert np.allclose([nibabel.load(path).affine for path in outputs], LPS)
    assert evaluate(directory / "labelsTr", scans, TASK).scores[gli(1)]["ET"].dice == 1
    assert radiomics(scans).features == features
    assert submit_zip(directory / "labelsTr", scans, TASK, tmp_path / "a.zip").cases == [gli(1)]


@pytest.mark.parametrize(("suffix", "data_suffix"), [(".hdr", ".img"), (".mhd", ".raw")])
def test_convert_changed_data_file_converts_again(tmp_path, suffix, data_suffix):
    header_path = export_with_itk(save_case(tmp_path / "scans", gli(1))[0], suffix)
    convert(tmp_path / "scans", 1, workdir=tmp_path)
    header_path.with_suffix(data_suffix).write_bytes(scan(9).tobytes("F"))
    directory = convert(tmp_path / "scans", 1, workdir=tmp_path).folder
    assert np.array_equal(load(directory / "imagesTs" / f"{gli(1)}_0000.nii.gz"), scan(9))


def test_convert_cropped_slicer_segmentation_is_padded(tmp_path):
    directory = save_case(tmp_path / "scans", "ann")[0].parent
    layer, segments = tumour(3, 1, 2)[2:12, 3:15, 1:9], [("ED", 0, 1), ("ET", 0, 2), ("NCR", 0, 3)]
    save_segmentation(directory / "Segmentation.seg.nrrd", [layer], segments, start=(2, 3, 1))
    assert check(tmp_path / "scans").labelled_cases == ["ann"]
    result = convert(tmp_path / "scans", 1, task=TASK, workdir=tmp_path)
    assert np.array_equal(load(result.folder / "labelsTr" / "ann.nii.gz"), tumour())


def test_convert_conflicting_forms_reports_distance_and_repairs_copy(tmp_path, run):
    for path in save_case(tmp_path / "scans", gli(1), mask=tumour())[:2]:
        image = nibabel.Nifti1Image(load(path), LPS)
        image.set_qform(nibabel.affines.from_matvec(np.eye(3), [3, 4, 0]) @ LPS, code=1, update_affine=False)
        nibabel.save(image, path)
    result = run("convert", tmp_path / "scans", "--dataset-id", 1, "--workdir", tmp_path)
    assert result.code == 0
    assert result.err.count("qform and sform disagree by up to 5.0 mm. The sform is used") == 2
    assert np.allclose([nibabel.load(path).get_qform() for path in tmp_path.glob("*/*/*Tr/*")], [LPS] * 5)


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1e-3), ("micron", 1e3)])
def test_convert_other_spatial_unit_writes_mm(tmp_path, unit, scale):
    for path in save_case(tmp_path / "scans", gli(1), mask=tumour()):
        save_in_unit(path, load(path), np.diag([scale, scale, scale, 1]) @ LPS, unit)
    images = list(map(nibabel.load, convert(tmp_path / "scans", 1, workdir=tmp_path).folder.glob("*Tr/*")))
    assert np.allclose([image.affine for image in images], [LPS] * 5, atol=1e-4)
    assert np.allclose([image.header.get_zooms() for image in images], 1)
    assert {image.header.get_xyzt_units()[0] for image in images} == {"mm"}


def test_evaluate_empty_prediction_in_metres_scores_zero(tmp_path):
    save_in_unit(tmp_path / "references" / f"{gli(1)}.nii.gz", tumour(), IN_METRES, "meter")
    save_in_unit(tmp_path / "predictions" / f"{gli(1)}.nii.gz", tumour(0, 0, 0), IN_METRES, "meter")
    result = evaluate(tmp_path / "predictions", tmp_path / "references", TASK)
    assert (result.scores[gli(1)]["WT"].lesion_dice, result.problems) == (0, [])


@pytest.mark.parametrize(("scale", "unit"), [(2e-3, "mm"), (1e3, "unknown"), (1, "meter"), (2, "micron")])
def test_commands_impossible_field_of_view_raises(tmp_path, scale, unit):
    for path in save_case(tmp_path / "scans", gli(1), mask=tumour()):
        save_in_unit(path, load(path), np.diag([scale, scale, scale, 1]) @ LPS, unit)
    assert ["impossible field of view" in p.cause for p in check(tmp_path / "scans").problems] == [True] * 5
    with pytest.raises(InputError, match="impossible field of view"):
        evaluate(tmp_path / "scans", tmp_path / "scans", TASK)


def run_with_memory_limit(*arguments):
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2); "
        "from nnunet_ext.cli import main; main()"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_check_file_claiming_4_gib_fails_that_case(tmp_path):
    header = nibabel.Nifti1Image(np.zeros(SHAPE), LPS).header
    header.set_data_shape((1024, 1024, 512))
    header.set_data_offset(352)
    tiny = gzip.compress(header.binaryblock + bytes(4))
    save_case(tmp_path, gli(1))[0].write_bytes(tiny)
    save_case(tmp_path, gli(2))[0].write_bytes(tiny + gzip.compress(bytes(2**20)) * 4096)
    save_case(tmp_path, gli(3))
    result = run_with_memory_limit("check", tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "claims 4,294,967,296 bytes" in result.stderr
    assert "does not fit into the available memory" in result.stderr
    assert "1 sound case" in result.stdout


def test_submit_check_oversized_member_raises_before_unpacking(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"{gli(1)}.nii.gz", b"")
        archive.infolist()[0].file_size = 1_600_000_000
    with pytest.raises(InputError, match=f"{gli(1)}.nii.gz: unpacks to 1,600,000,000 bytes"):
        submit_check(tmp_path / "a.zip", TASK)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".hdr", ".Nii.Gz"])
def test_convert_directory_of_other_formats_finds_the_case(tmp_path, suffix):
    for path in save_case(tmp_path / "scans", "P1"):
        export_with_itk(path, suffix)
    segments = [("necrosis", 0, 1), ("edema", 0, 2), ("ET", 0, 3)]
    save_segmentation(path.with_name("Segmentation.seg.nrrd"), [tumour()], segments)
    result = convert(tmp_path / "scans", 1, task=TASK, workdir=tmp_path)
    assert np.array_equal(load(result.folder / "labelsTr" / "P1.nii.gz"), tumour())
