"""Cases worked out by hand, for what no record covers."""

import os
from pathlib import Path

import pytest
import torch
from conftest import cfg_text, graph_of, random_network, run_python

from pydarknet import DarknetError, Network
from pydarknet.model.weights import Weights

RAMP = torch.arange(16.0).view(1, 1, 4, 4)


def last_output(layers, x):
    channels, height, width = x.shape[1:]
    graph = graph_of(layers, f"width={width} height={height} channels={channels}")
    return Network(Weights(graph)).eval().outputs(x)[-1]


def test_shortcut_samples_a_larger_source():
    out = last_output("[empty] [maxpool] size=2 stride=2 [shortcut] from=0", RAMP)
    assert out.flatten().tolist() == [5 + 0, 7 + 2, 13 + 8, 15 + 10]


def test_shortcut_scatters_a_smaller_source():
    out = last_output("[empty] [maxpool] size=2 stride=2 [route] layers=0 [shortcut] from=1", RAMP)
    added = [[5, 0, 7, 0], [0, 0, 0, 0], [13, 0, 15, 0], [0, 0, 0, 0]]
    assert (out - RAMP)[0, 0].tolist() == added


def test_shortcut_adds_over_the_leading_channels():
    x = torch.tensor([1.0, 10.0]).view(1, 2, 1, 1)
    half = "[empty] [route] layers=0 groups=2 group_id=1"
    assert last_output(f"{half} [shortcut] from=0", x).flatten().tolist() == [11]
    assert last_output(f"{half} [route] layers=0 [shortcut] from=1", x).flatten().tolist() == [
        11,
        10,
    ]


def test_shortcut_weights_need_no_normalisation():
    graph = graph_of(
        "[empty] [shortcut] from=0 weights_type=per_feature", "width=4 height=4 channels=1"
    )
    network = Network(Weights(graph, {"1.weight": torch.tensor([[2.0], [3.0]]).numpy()}))
    assert torch.equal(network(RAMP)[0], 5 * RAMP)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu6", [0, 3, 6]),
        ("swish", [-0.268941, 2.857722, 6.993623]),
        ("mish", [-0.303401, 2.986535, 6.999988]),
    ],
)
def test_activations_that_darknet_zeroes(activation, expected):
    out = last_output(f"[activation] activation={activation}", torch.tensor([[[[-1.0, 3, 7]]]]))
    assert out.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_stride_one_pool_does_not_pad_with_zeros():
    assert last_output("[maxpool] size=2 stride=1", -1 - RAMP).max() == -1


def test_dropblock_ramps_up_and_keeps_the_mean():
    graph = graph_of(
        "[dropout] dropblock=1 probability=0.5 dropblock_size_abs=4",
        "width=16 height=16 channels=64",
    )
    network = Network(Weights(graph))
    x = torch.ones(4, 64, 16, 16)
    torch.manual_seed(0)
    for progress, side in [(0.425, 2), (1, 4)]:
        network.blocks[0].progress = progress
        (out,) = network(x)
        assert set((out == 0).sum((2, 3)).unique().tolist()) <= {0, side**2}
        assert out.min() == 0
        torch.testing.assert_close(out.mean((1, 2, 3)), torch.ones(4))
    assert torch.equal(network.eval()(x)[0], x)


def test_a_map_is_freed_after_its_last_reader():
    network = random_network(graph_of("[conv] [conv] [conv] [shortcut] from=0 [conv]"))
    assert [sorted(spent) for _, _, spent in network.plan([4])] == [[-1], [], [1], [0, 2], [3]]


@pytest.mark.parametrize("images", [torch.zeros(3, 32, 32), torch.zeros(1, 3, 32, 32).byte()])
def test_network_names_the_layout_that_it_takes(images):
    with pytest.raises(DarknetError, match=r"\(images, 3, height, width\)"):
        random_network(graph_of("[conv]"))(images)


def test_strided_pointwise_layers_train_on_one_avx2_thread():
    """torch 2.13's own backward pass corrupts the heap here. float64 takes another path."""
    script = """
import torch
from pydarknet import Network

images = torch.rand(2, 3, 32, 32).contiguous(memory_format=torch.channels_last)
network = Network.load("a.cfg").to(memory_format=torch.channels_last)
for _ in range(4):
    network.zero_grad()
    network(images)[0].square().sum().backward()
conv = network.blocks[0].conv
weight = conv.weight.detach().double().requires_grad_()
torch.nn.functional.conv2d(images.double(), weight, None, (4, 2)).square().sum().backward()
torch.testing.assert_close(conv.weight.grad, weight.grad.float(), rtol=1e-4, atol=1e-3)
"""
    Path("a.cfg").write_text(cfg_text("[conv] filters=16 stride_x=2 stride_y=4 activation=linear"))
    avx2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "OMP_NUM_THREADS": "1"}
    run_python("-c", script, env=os.environ | avx2)
