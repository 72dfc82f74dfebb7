import itertools

import pytest
import torch

from nnunet_ext.networks.multi_encoder import MultiEncoderSE, group_sequences

PAPER_GROUPS = [[0], [2], [1, 3]]


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_parameter_count_is_the_papers():
    network = MultiEncoderSE(PAPER_GROUPS, 3, background=True)
    assert parameters(network) == 11_207_299
    assert [parameters(encoder) for encoder in network.encoders[:2]] == [79_244, 79_244]
    assert [parameters(level) for level in network.decoder] == [5_638_656, 352_896, 18_544]


def test_argmax_picks_the_most_probable_sigmoid_above_one_half():
    torch.manual_seed(0)
    plain = MultiEncoderSE(PAPER_GROUPS, 3, width=0.125).eval()
    torch.nn.init.zeros_(plain.head.seg_layers.bias)
    with_background = MultiEncoderSE(PAPER_GROUPS, 3, width=0.125, background=True).eval()
    with_background.load_state_dict(plain.state_dict())
    image = torch.randn(1, 4, 16, 16, 16)
    probability, channel = plain(image).sigmoid().max(dim=1)
    expected = torch.where(probability > 0.5, channel + 1, 0)
    assert expected.unique().tolist() == [0, 1, 2, 3]
    assert torch.equal(with_background(image).argmax(dim=1), expected)


def test_sequences_reach_the_same_encoders_in_any_channel_order():
    for order in itertools.permutations(["t1n", "t1c", "t2w", "t2f"]):
        named = [[order[index] for index in group] for group in group_sequences(order)]
        assert named == [["t1n"], ["t2w"], ["t1c", "t2f"]]


@pytest.mark.parametrize(
    ("sequences", "groups"),
    [
        (["t1c"], [[0]]),
        (["t2w"], [[0]]),
        (["t2w", "t1n"], [[1], [0]]),
        (["adc", "t2f", "t1n"], [[2], [1, 0]]),
    ],
)
def test_other_sets_of_sequences(sequences, groups):
    assert group_sequences(sequences) == groups
    network = MultiEncoderSE(groups, 1, width=0.125)
    assert network(torch.randn(1, len(sequences), 16, 16, 16)).shape == (1, 1, 16, 16, 16)
