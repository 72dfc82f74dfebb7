"""Starting from another model's weights."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.dataset_json import DatasetJson
from nnunet_ext.errors import InputError, listing
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.nnunet.model_directory import ALL_FOLD, parse_fold

Weights = Mapping[str, Tensor]


def without_leak(path: Path, run: Path) -> Path:
    """The weights for the fold that trains in `run`. Another fold's have seen its validation cases."""
    path = path.resolve()
    is_of_this_data_set = path.parent.parent.parent == run.resolve().parent.parent
    if not is_of_this_data_set or not parse_fold(path.parent) or parse_fold(run) == ALL_FOLD:
        return path
    if not (own := path.parent.with_name(run.name) / path.name).is_file():
        cause = f"was trained on the cases that {run.name} validates on, so its scores would be too good"
        raise InputError.at(path, cause, f"Train {run.name} of that model first, and it is used instead")
    return own


def start_from(
    path: Path,
    network: nn.Module,
    dataset: DatasetJson,
    rename: Callable[[Weights], Weights],
    *,
    any_order: bool,
) -> str:
    """Copy the weights that fit, enlarge depthwise kernels by UpKern, and tell which tensors are reset.

    `any_order` is for a network that routes sequences by name.
    """
    checkpoint = read_checkpoint(path)
    # nnU-Net v2 uses the first key, and v1, which the original MedNeXt is built on, the second.
    stored = checkpoint.get("network_weights", checkpoint.get("state_dict", checkpoint))
    source = rename(
        {key.removeprefix("module."): value for key, value in stored.items() if isinstance(value, Tensor)}
    )
    described = checkpoint.get("init_args", {}).get("dataset_json")
    earlier = DatasetJson.model_validate(described) if described else None
    reordered = (
        earlier
        and earlier.sequences != dataset.sequences
        and set(earlier.sequences) == set(dataset.sequences)
    )
    if earlier and reordered and not any_order:
        cause = f"was trained on the channels {listing(earlier.sequences)}, not {listing(dataset.sequences)}"
        raise InputError.at(
            path, cause, "Convert the data set with a task that lists its sequences in that order"
        )
    # A head of the right shape may still stand for other tissues.
    same_labels = earlier is not None and list(earlier.labels.items()) == list(dataset.labels.items())

    own = network.state_dict()
    taken, enlarged = {}, 0
    for key, tensor in own.items():
        if key not in source or (".seg_layers." in key and not same_labels):
            continue
        if source[key].shape == tensor.shape:
            taken[key] = source[key]
        elif (source[key].shape, tensor.shape[1:]) == ((*tensor.shape[:1], 1, 3, 3, 3), (1, 5, 5, 5)):
            taken[key] = functional.interpolate(source[key].float(), tensor.shape[2:], mode="trilinear")
            enlarged += 1
    if sum(map(Tensor.numel, taken.values())) < sum(map(Tensor.numel, own.values())) / 2:
        cause = f"fits only {len(taken)} of this network's {len(own)} tensors"
        raise InputError.at(
            path, cause, "Give weights of the same network, size and width, or configure theirs as --base"
        )
    network.load_state_dict(taken, strict=False)
    reset = ", ".join(key for key in own if key not in taken) or "none"
    return f"Starting from {path}: {len(taken)} tensors taken, {enlarged} of them resized. Reset: {reset}."
