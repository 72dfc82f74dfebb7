"""Our loader beside stock nnU-Net's, on cases in memory."""

from itertools import islice

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import blur_dimension
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform, create_affine_matrix_3d
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy import ndimage, stats
from training_helpers import CPU

from nnunet_ext.settings import Settings
from nnunet_ext.trainers import augmentation
from nnunet_ext.trainers.case_store import GIB, CaseStore, Scan
from nnunet_ext.trainers.geometry import Placement
from nnunet_ext.trainers.loading import Loader, targets
from nnunet_ext.trainers.sampling import Sampler

NAMES = {"background": 0, "a": 1, "b": 2}
LABELS = LabelManager(NAMES, None)
SHAPES = {"large": (22, 26, 24), "short": (9, 25, 20), "healthy": (16, 15, 22)}
MASKED = [True, False]
PATCH, THICK_PATCH = (12, 14, 11), (4, 14, 14)


class Cases:
    """Stands in for nnU-Net's data set. The first channel is brightest where the label is highest."""

    def __init__(self, labels=LABELS):
        self.identifiers, self.cases, self.reads = sorted(SHAPES), {}, 0
        for case, shape in SHAPES.items():
            z, y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
            mask = np.where(z**2 + y**2 + x**2 < 1.4, 0, -1).astype(np.int8)
            for label, radius in [(1, 0.6), (2, 0.35)] if case != "healthy" else []:
                mask[(z - 0.2) ** 2 + (y + 0.3) ** 2 + (x - 0.4) ** 2 < radius**2] = label
            image = np.stack([mask + 1, (2 + z + y / 2 + np.sin(5 * x)) * (mask >= 0)]).astype(np.float32)
            wanted = list(labels.foreground_labels)
            if labels.has_ignore_label:
                mask[y > 0.1] = labels.ignore_label
                wanted.append([-1, *labels.all_labels])
            locations = DefaultPreprocessor._sample_foreground_locations(mask[None], wanted)
            self.cases[case] = image, mask[None], None, {"class_locations": locations}

    def load_case(self, case):
        self.reads += 1
        image, *others = self.cases[case]
        return image.copy(), *others  # stock's transforms write to what they are given


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


def geometry(patch):
    in_plane = patch == THICK_PATCH
    angles = (-np.pi, np.pi) if in_plane else (-np.pi / 6, np.pi / 6)
    window = get_patch_size(patch, angles, angles, angles, (0.85, 1.25))
    window[0] = patch[0] if in_plane else window[0]
    return window, angles, in_plane


def our_loader(patch=PATCH, labels=LABELS, batch=3, threads=0):
    cases = Cases(labels)
    store = CaseStore(cases, cases.identifiers, CPU, torch.float32)
    augment = augmentation.StockAugmentation(np.array(patch), *geometry(patch), MASKED)
    return Loader(store, Sampler(cases.identifiers, Settings(), batch, 0.33), augment, labels, None, threads)


def stock_loader(patch, labels, batch):
    window, angles, in_plane = geometry(patch)
    transforms = nnUNetTrainer.get_training_transforms(patch, angles, None, (0, 1, 2), in_plane, MASKED)
    return nnUNetDataLoader(Cases(labels), batch, window, patch, labels, 0.33, transforms=transforms)


def features(loader, batches):
    """For each patch, figures that between them respond to every transform and to where it was cut."""
    drawn = list(islice(loader, batches))
    data, target = (torch.cat([batch[key] for batch in drawn]).double() for key in ("data", "target"))
    found = {f"label {label}": (target == label).flatten(1).double().mean(1) for label in (1, 2, 3)}
    for channel, image in enumerate(data.unbind(1)):
        values = image.flatten(1)
        found |= {f"{f.__name__} {channel}": f(values, 1) for f in (torch.mean, torch.std, torch.amax)}
        found[f"least {channel}"] = values.amin(1)
        found[f"zeros {channel}"] = (values == 0).double().mean(1)
        found[f"whole numbers {channel}"] = (values == values.round()).double().mean(1)
        for axis in (1, 2, 3):
            steps = image.diff(dim=axis).flatten(1)
            found[f"slope {channel} {axis}"] = steps.mean(1)
            found[f"sharpest edge {channel} {axis}"] = steps.abs().amax(1) / values.amax(1)
    # Rounding keeps the last bit from splitting a value that many patches share.
    return {name: values.round(decimals=3).numpy() for name, values in found.items()}


@pytest.mark.parametrize(
    ("patch", "names", "batches"),
    [
        (PATCH, NAMES, 100),  # enough to notice the lack of any one transform
        (THICK_PATCH, NAMES | {"ignore": 3}, 25),
        pytest.param(THICK_PATCH, NAMES | {"ignore": 3}, 300, marks=pytest.mark.slow),
    ],
)
def test_batches_match_stocks_in_distribution(patch, names, batches):
    labels = LabelManager(names, None)
    ours, stock = (features(make(patch, labels, 60), batches) for make in (our_loader, stock_loader))
    chances = {name: stats.ks_2samp(ours[name], stock[name], method="asymp").pvalue for name in ours}
    assert {name: chance for name, chance in chances.items() if chance < 0.01 / len(chances)} == {}


def test_each_change_of_intensity_is_stocks():
    image = torch.randn(1, 9, 12, 11).exp()
    sigmas = [0.55, 0.8, 0.95]
    blurred = image
    for axis, sigma in enumerate(sigmas):
        blurred = blur_dimension(blurred, sigma, axis)

    def stock(transform):
        return transform(image=image.clone())["image"]

    for change, amount, expected in [
        (augmentation.blur, sigmas, blurred),
        (augmentation.stretch_contrast, 1.2, stock(ContrastTransform(1.2, True, False))),
        (augmentation.coarsen, [1, 0.6, 0.6], stock(SimulateLowResolutionTransform(0.6, False, True, (0,)))),
        (augmentation.bend, 0.7, stock(GammaTransform(0.7, 0, False, 1, 1))),
    ]:
        actual = image[0].clone()
        change(actual, amount)
        assert torch.allclose(actual, expected[0], atol=1e-4), change


def cut(scan, corner, warp, labels=(0, 1, 2)):
    shape = np.array(scan.mask.shape[1:])
    placement = Placement(shape, np.array(PATCH), geometry(PATCH)[0], np.array(corner), warp)
    return placement.cut(Scan(*(part[(slice(None), *placement.box)] for part in scan)), labels)


@pytest.mark.parametrize("corner", [(-4, -3, -2), (1, 2, 3), (9, 10, 11)])
@pytest.mark.parametrize(("angle", "scale"), [(0, 1), (0.5, 1), (0, 0.73), (-0.4, 1.39)])
def test_a_turned_and_scaled_patch_is_stocks(corner, angle, scale):
    image, mask = (torch.tensor(part) for part in Cases().cases["large"][:2])
    mask[0, 8:14, 8:20] = torch.arange(12)[:, None]  # more labels than are resampled at once
    window = (
        slice(None),
        *(slice(20 + at, 20 + at + side) for at, side in zip(corner, geometry(PATCH)[0], strict=True)),
    )
    is_straight = (angle, scale) == (0, 1)
    odds = {"p_rotation": not is_straight, "p_scaling": not is_straight}
    outside = {"border_mode_seg": "constant", "padding_value_seg": -1}
    expected = SpatialTransform(PATCH, 0, False, rotation=angle, scaling=scale, **odds, **outside)(
        image=torch.nn.functional.pad(image, [20] * 6)[window],
        segmentation=torch.nn.functional.pad(mask, [20] * 6, value=-1)[window].short(),
    )
    warp = None if is_straight else create_affine_matrix_3d([angle] * 3, [scale] * 3)
    actual = cut(Scan(image, mask), corner, warp, range(12))
    assert torch.allclose(actual.image, expected["image"], atol=1e-4)
    # They may differ where two labels tie, as they do along a plane that falls midway between voxels.
    assert (actual.mask != expected["segmentation"]).float().mean() < 0.02


@pytest.mark.parametrize("patch", [PATCH, THICK_PATCH])
def test_images_and_labels_stay_aligned(patch):
    """Through every warp, mirror and change of intensity, no shift of a mask fits its image better."""
    shifts = [sign * step for step in np.eye(3, dtype=int) for sign in (1, -1)]
    checked = 0
    for batch in islice(our_loader(patch, batch=30), 10):
        for image, mask in zip(batch["data"][:, 0].numpy(), batch["target"][:, 0].numpy(), strict=True):
            if (mask == 2).sum() < 40:
                continue
            moved = [mask, *(ndimage.shift(mask, shift, order=0, mode="nearest") for shift in shifts)]
            fits = [np.corrcoef(image[image > 0.9], each[image > 0.9])[0, 1] for each in moved]
            assert fits[0] > max(0.75, max(fits) - 0.02)
            checked += 1
    assert checked > 60


@pytest.mark.parametrize("names", [NAMES, NAMES | {"a": [1, 2]}, NAMES | {"a": [1, 2], "ignore": 3}])
@pytest.mark.parametrize("scales", [None, [[1, 1, 1], [1, 0.5, 0.5], [0.5, 0.25, 0.25]]])
def test_targets_are_stocks(names, scales):
    labels, mask = LabelManager(names, [1, 2]), torch.randint(-1, len(names), (1, 6, 12, 8)).short()
    regions = labels.foreground_regions if labels.has_regions else None
    stock = nnUNetTrainer.get_validation_transforms(scales, regions=regions, ignore_label=labels.ignore_label)
    actual, expected = targets(mask[None], labels, scales), stock(segmentation=mask.clone())["segmentation"]
    torch.testing.assert_close(actual, [level[None] for level in expected] if scales else expected[None])


@pytest.mark.parametrize(("kept", "threads"), [(0, 3), (2, 0), (3, 3)])
def test_batches_are_the_same_whether_cases_stay_or_stream(kept, threads):
    expected = list(islice(our_loader(), 20))
    np.random.seed(0)
    torch.manual_seed(0)
    loader = our_loader(threads=threads)
    needed = sum(np.prod(SHAPES[case]) * 10 for case in loader.store.cases[:kept])
    assert loader.store.make_room(2, (needed + 1) / GIB) == kept
    for batch in expected:
        actual = next(loader)
        assert all(torch.equal(actual[key], batch[key]) for key in ("data", "target"))
    before = loader.store.dataset.reads
    list(islice(loader, 10))
    assert (loader.store.dataset.reads == before) == (kept == len(SHAPES))
    loader._finish()


def test_ranks_share_out_a_pass_and_a_resumed_run_takes_it_up():
    cases, settings = list("abcdef"), Settings(sampling="passes")

    def drawn(count, **place):
        return [draw.case for draw in islice(Sampler(cases, settings, 3, 0.33, **place).draws(), count)]

    assert sorted(drawn(4, rank=0, ranks=2) + drawn(2, rank=1, ranks=2)) == cases
    assert drawn(9, first_batch=1) == drawn(12)[3:]


def test_a_batch_of_one_is_still_centred_on_tumour_a_third_of_the_time():
    draws = islice(Sampler(["a"], Settings(), 1, 0.33).draws(), 1000)
    assert np.mean([draw.on_tumour for draw in draws]) == pytest.approx(0.33, abs=0.04)
