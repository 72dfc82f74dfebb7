"""Made-up predictions, for the tests of rules."""

from helpers import gli, save

TASK = "brats2023-gli"


def with_speck(mask, label=2):
    mask = mask.copy()
    mask[16:18, 20:22, 12:14] = label
    return mask


def cohort(folder, pairs, names=None):
    for number, (prediction, reference) in enumerate(pairs):
        name = names[number] if names else gli(number)
        save(folder / "pred" / f"{name}.nii.gz", prediction)
        save(folder / "ref" / f"{name}.nii.gz", reference)
    return folder / "pred", folder / "ref"
