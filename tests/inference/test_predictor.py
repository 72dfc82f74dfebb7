"""The engine, against stock nnU-Net and against arithmetic."""

import itertools
import weakref

import nibabel
import numpy as np
import pytest
import torch
from helpers import LPS, ORIENTATIONS, gli, load, load_json, save_json
from hypothesis import given
from hypothesis import strategies as st
from nibabel import orientations
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from tiny_models import LABELS, REGIONS, SEQUENCES, agreement, head, stock_predict, write_case, write_model

from nnunet_ext.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.combination import Opinion, combined
from nnunet_ext.inference.meaning import Channels
from nnunet_ext.inference.resampling import resampled
from nnunet_ext.inference.tiling import Tiler, mirrors_by_fold
from nnunet_ext.settings import Settings

EXACT = {"precision": "float32", "device": "cpu"}
THICK = LPS @ np.diag([0.8, 1.2, 3.5, 1])


def predicted(models, affine=LPS, **options):
    images = dict(zip(SEQUENCES, head(0), strict=True))
    return Predictor(models, **EXACT | {"mirrors": 0} | options).predict_arrays(images, affine)


@pytest.mark.parametrize(
    ("kind", "mirrors", "affine"),
    [
        ({}, 8, LPS),
        ({"labels": REGIONS, "reader": "SimpleITKIOWithReorient"}, 0, LPS),
        ({"transpose": (1, 2, 0)}, 0, THICK),
        ({"reader": "SimpleITKIO", "patch": (24, 32, 8)}, 0, LPS),
        ({"patch": (16, 20)}, 8, THICK),
        ({"sigmoids": True, "trainer": "nnUNetTrainerNoMirroring"}, 0, LPS),
    ],
    ids=["all mirrors", "regions", "resampled", "padded", "2D", "sigmoids"],
)
def test_masks_equal_stock_nnunets(tmp_path, kind, mirrors, affine):
    model, files = write_model(tmp_path / "model", (0, 1), **kind), write_case(tmp_path / "in", affine=affine)
    stock = stock_predict(model, [files], tmp_path / "stock", mirroring=bool(mirrors))
    ours = Predictor(model, mirrors=mirrors, **EXACT).predict_files(tmp_path / "in")
    # nnU-Net adds tiles up in half precision, which rounds the logits in their corners away.
    assert agreement(ours.mask.data, load(stock / f"{gli(0)}.nii.gz")) > 0.997
    assert ("thick slices" in ours.flags) == (affine is THICK)


@given(
    st.sampled_from([(1, 1, 1), (4, 0.9, 1.1), (0.5, 5, 0.5), (0.3, 1.2, 1.2)]),
    st.tuples(*[st.integers(1, 25)] * 3),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([0, 1]),
    st.sampled_from([None, False, True]),
)
def test_resampling_equals_stock_nnunets(spacing, shape, order, order_z, separately):
    options = {"order": order, "order_z": order_z, "force_separate_z": separately}
    names = {"resampling_fn_data": "resample_data_or_seg_to_shape", "resampling_fn_data_kwargs": options}
    plan = ConfigurationManager({"architecture": {}} | names)
    image = head(0, (11, 13, 17))[:2].astype(np.float32)
    ours = resampled(plan, "data", torch.from_numpy(image), shape, spacing, (1, 1, 1))
    np.testing.assert_allclose(ours, plan.resampling_fn_data(image, shape, spacing, (1, 1, 1)), atol=0.01)


def test_the_defaults_repeat_and_stay_near_all_mirrors_in_float32(model, scans):
    first, second = (Predictor(model).predict_files(scans).probabilities for _ in range(2))
    assert all(np.array_equal(first[tissue], second[tissue]) for tissue in first)
    reduced, exact = predicted(model, precision="auto"), predicted(model)
    assert agreement(reduced.mask.data, exact.mask.data) > 0.99


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIO"])
def test_all_orientations_give_one_mask(tmp_path, reader):
    predictor = Predictor(write_model(tmp_path / "model", reader=reader, patch=(20, 24, 20)), mirrors=0)
    masks = set()
    for orientation in ORIENTATIONS:
        images = [nibabel.Nifti1Image(data, LPS).as_reoriented(orientation) for data in head(0)]
        named = {name: image.dataobj for name, image in zip(SEQUENCES, images, strict=True)}
        mask = predictor.predict_arrays(named, images[0].affine).mask.data
        upright = orientations.apply_orientation(mask, orientations.io_orientation(images[0].affine))
        masks.add(upright.tobytes())
    assert len(masks) == 1
    assert len(set(masks.pop())) > 2


@pytest.mark.parametrize("kind", [{}, {"labels": REGIONS}, {"sigmoids": True}])
def test_a_model_with_itself_is_unchanged(tmp_path, kind):
    model = write_model(tmp_path / "model", **kind)
    alone = predicted(model).mask.data
    assert agreement(predicted([model, model]).mask.data, alone) == 1
    assert agreement(predicted([model, model], vote=True).mask.data, alone) == 1


def test_channels_and_labels_are_matched_by_name(tmp_path):
    plain = write_model(tmp_path / "plain")
    swapped = {"labels": {"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}}
    other = write_model(tmp_path / "other", labels=swapped, channels=(3, 0, 2, 1), outputs=[0, 2, 1, 3])
    for models in (other, [other, plain]):
        assert agreement(predicted(models).mask.data, predicted(plain).mask.data) > 0.9999


def test_tissues_add_up_to_regions_in_a_weighted_mean(tmp_path):
    labels, regions = write_model(tmp_path / "labels"), write_model(tmp_path / "regions", [1], labels=REGIONS)
    tissues, nested = predicted(labels).probabilities, predicted(regions).probabilities
    mixed = predicted([labels, regions], weights=[2, 1])
    summed = {"WT": sum(tissues.values()), "TC": tissues["NETC"] + tissues["ET"], "ET": tissues["ET"]}
    expected = {region: (2 * summed[region] + nested[region]) / 3 for region in summed}
    for region, values in mixed.probabilities.items():
        np.testing.assert_allclose(values, expected[region], atol=1e-6)
    painted = np.select([expected[region] > 0.5 for region in ("ET", "TC", "WT")], [3, 1, 2])
    assert agreement(mixed.mask.data, painted) > 0.9999
    assert agreement(predicted([labels, regions], weights=[1, 0]).mask.data, predicted(labels).mask.data) == 1


def test_combining_holds_one_member_at_a_time():
    channels, alive, most = Channels.of_tissues([1, 2]), weakref.WeakSet(), []

    def opinion():
        alive.add(values := torch.full((2, 4), 0.3))
        most.append(len(alive))
        return Opinion(values, channels, 1 / 15)

    torch.testing.assert_close(combined((opinion() for _ in range(15)), channels), torch.full((2, 4), 0.3))
    assert most == [1] * 15


def test_a_vote_gives_every_majority_of_folds_its_label(tmp_path):
    model = write_model(tmp_path / "model", (0, 1, 2), sigmoids=True)
    first, second, third = (predicted(model, folds=[fold]).mask.data for fold in range(3))
    majority, decided = (
        np.where(second == third, second, first),
        (first == second) | (first == third) | (second == third),
    )
    assert not decided.all()
    assert agreement(predicted(model, vote=True).mask.data[decided], majority[decided]) == 1


def test_a_model_of_no_known_task_keeps_its_own_names(tmp_path):
    lesions = {"labels": {"background": 0, "plaque": 1, "lacune": 2}}
    result = predicted(write_model(tmp_path / "model", labels=lesions), LPS @ np.diag([2, 1, 1, 1]))
    counts = {name: np.sum(result.mask.data == number) for name, number in (("plaque", 1), ("lacune", 2))}
    assert result.volumes_ml == pytest.approx({name: count * 0.002 for name, count in counts.items()})


@pytest.mark.parametrize(
    "labels",
    [
        {"labels": {"background": 0, "NCR": 1, "ED": 2}},
        {"labels": LABELS["labels"] | {"RC": 4}},
        {
            "labels": {"background": 0, "WT": [1, 2, 3], "TC": [1, 3], "NETC": 1},
            "regions_class_order": [2, 3, 1],
        },
    ],
)
def test_members_that_cannot_be_matched_are_refused(tmp_path, labels):
    models = write_model(tmp_path / "first", labels=REGIONS), write_model(tmp_path / "second", labels=labels)
    with pytest.raises(InputError, match="second"):
        Predictor(models)


@pytest.mark.parametrize("weights", [(-1, 2), (0, 0), (1,), (float("nan"), 1), (float("inf"), 1)])
def test_invalid_weights_are_refused(model, weights):
    with pytest.raises(InputError, match="--weights"):
        Predictor([model, model], weights=weights)


def test_unusable_arrays_are_refused(model):
    predictor, images = Predictor(model, allow_skull=True), dict(zip(SEQUENCES, head(0), strict=True))
    for given_images, affine, message in [
        ({"T1": images["T1"]}, LPS, "t1c"),
        (images | {"T2": images["T2"] * np.nan}, LPS, "NaN"),
        (images | {"T2": images["T2"][1:]}, LPS, "21x27x19"),
        (images | {"T2": images["T2"][0]}, LPS, "3D"),
        (images, np.zeros((4, 4)), "orientation"),
        (images, np.eye(3), "4x4"),
        (images, np.diag([0.002] * 3 + [1]), "impossible field of view"),
        (images, np.diag([1000] * 3 + [1]), "impossible field of view"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.predict_arrays(given_images, affine)


def test_a_skull_is_caught_only_for_a_model_of_stripped_brains(tmp_path):
    affine = LPS @ np.diag([10, 10, 10, 1])  # the head then has 3.8 litres
    with pytest.raises(InputError, match=r"skull.*HD-BET"):
        predicted(write_model(tmp_path / "brains"), affine)
    for model, options in (("brains", {"allow_skull": True}), ("heads", {})):
        folder = write_model(
            tmp_path / f"{model}2", median_shape=(139, 168, 138) if options else (180, 220, 180)
        )
        plans = load_json(folder / "plans.json")
        plans["configurations"]["tiny"]["spacing"] = [10] * 3  # which keeps it small
        save_json(folder / "plans.json", plans)
        assert predicted(folder, affine, **options).mask.data.any()


@given(st.sampled_from([1, 2, 8]), st.integers(1, 30), st.integers(1, 5))
def test_every_case_gets_all_eight_mirrors_in_the_fewest_passes(wanted, tiles, folds):
    of_tiles = list(itertools.chain(*mirrors_by_fold((-3, -2, -1), wanted, tiles, folds)))
    assert len({frozenset(mirror) for mirrors in of_tiles for mirror in mirrors}) == 8
    fewest = next(count for count in (1, 2, 4, 8) if count >= wanted and count * tiles * folds >= 8)
    assert {len(set(mirrors)) for mirrors in of_tiles} == {fewest}


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_out_of_memory_lowers_the_batch_then_moves_to_the_host_then_explains(caplog, error):
    def network_for(most):
        def doubled(tiles):
            if len(tiles) > most:
                raise error
            return 2 * tiles

        return [lambda: doubled]

    image, tiler = (
        torch.rand(2, 9, 20, 14),
        Tiler("model", (8, 8, 8), (0, 1, 2), Settings(), torch.device("cpu")),
    )
    torch.testing.assert_close(tiler.logits(image, network_for(1)), 2 * image)
    assert tiler.batch == 1
    tiler.device = tiler.home = torch.device("meta")
    with pytest.raises(InputError, match="--device cpu"):
        tiler.logits(image, network_for(0))
    assert "on the host" in caplog.text
