"""Deltas, updates and learning rates, against what Darknet computed."""

import json
import math

import numpy as np
import pytest
import torch
from conftest import RECORDS, graph_of, random_network, records

from pydarknet import DarknetError, Loss, Network
from pydarknet.model.cfg import Cfg
from pydarknet.model.layers import Net
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training.cmbn import CmBN
from pydarknet.training.schedule import Sizes, learning_rate
from pydarknet.training.step import TrainStep
from pydarknet.zoo.loading import load_graph, load_weights

ALONE = ProcessGroup(torch.device("cpu"))
HEAD = "[conv] filters=6 stride=8 activation=linear [yolo] classes=1 anchors=8,8"
DELTAS = records("loss/*.cfg") + records("other-heads/*.cfg")
TRUTH = torch.tensor([[0, 0, 0.4, 0.6, 0.3, 0.2]])


@pytest.mark.parametrize("cfg", DELTAS)
def test_delta(cfg):
    case = np.load(cfg.with_suffix(".npz"))
    network = Network.load(cfg)
    criterion = Loss(network)
    network.seen = int(case.get("seen", 0))
    assert not list(criterion.parameters())
    head = torch.tensor(case["head"], requires_grad=True)
    loss = criterion([head], torch.tensor(case["truth"]))
    loss.backward()
    np.testing.assert_allclose(-head.grad * len(head), case["delta"], atol=1e-4, rtol=1e-3)
    assert loss.item() * len(head) == pytest.approx(case["cost"], rel=1e-3)
    assert (criterion.box + criterion.objectness + criterion.classes).item() == pytest.approx(
        loss.item()
    )


@pytest.mark.parametrize("cfg", records("loss/yolov*.cfg") + records("other-heads/*.cfg"))
def test_each_part_of_the_loss(cfg):
    """Objectness and classes cost the squares of Darknet's deltas, and boxes cost the rest."""
    case = np.load(cfg.with_suffix(".npz"))
    network = Network.load(cfg)
    criterion = Loss(network)
    network.seen = int(case.get("seen", 0))
    criterion([torch.tensor(case["head"])], torch.tensor(case["truth"]))
    (head,) = network.graph.heads
    images, _, rows, columns = case["delta"].shape
    by_field = np.square(case["delta"]).reshape(-1, head.fields, rows * columns).sum((0, 2))
    objectness, classes = by_field[-head.classes - 1], by_field[-head.classes :].sum()
    parts = [images * x.item() for x in (criterion.box, criterion.objectness, criterion.classes)]
    expected = [case["cost"] - objectness - classes, objectness, classes]
    np.testing.assert_allclose(parts, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cfg", DELTAS)
def test_loss_never_reads_a_value(cfg):
    """Meta tensors have none, so anything that would wait for a device raises."""
    case = np.load(cfg.with_suffix(".npz"))
    head, truth = (torch.tensor(case[key], device="meta") for key in ("head", "truth"))
    assert Loss(load_graph(cfg))([head], truth).shape == ()


@pytest.mark.parametrize("cfg", records("steps/*.cfg"))
@pytest.mark.parametrize("least_work", [0, math.inf], ids=["kernels", "torch"])
def test_eight_updates(cfg, least_work, monkeypatch):
    monkeypatch.setattr("pydarknet.runtime.cpu.autograd.network.LEAST_WORK", least_work)
    case = np.load(cfg.with_suffix(".npz"))
    network = Network.load(cfg, cfg.with_suffix(".before.weights"))
    images = torch.tensor(case["pixels"]) / 255
    truth = torch.tensor(case["truth"])
    images = images.permute(0, 3, 1, 2) if images.shape[3] == 3 else images
    batches = [
        (images[i : i + 2], truth[truth[:, 0] // 2 == i // 2] - torch.eye(6)[0] * i) for i in (0, 2)
    ]
    step = TrainStep(network, ALONE)
    for n in range(1, 9):
        step(n, batches)
    for key, expected in load_weights(cfg, cfg.with_suffix(".after.weights")).tensors.items():
        np.testing.assert_allclose(network.weights().tensors[key], expected, atol=1e-4, rtol=0)


def test_rates():
    for case in json.loads((RECORDS / "rates.json").read_text()):
        net = Net(Cfg(case["net"]).sections[0])
        rates = {n: learning_rate(net, int(n)) for n in case["rates"]}
        assert rates == pytest.approx(case["rates"], rel=1e-4, abs=1e-9), net.policy


def delta_of(keys, truth=TRUTH, shape=(4, 4)):
    head = torch.zeros(1, 6, *shape, requires_grad=True)
    Loss(graph_of(f"{HEAD} {keys}"))([head], truth).backward()
    return -head.grad[0]


def test_background_image():
    delta = delta_of("", torch.zeros(0, 6))
    assert (delta[4] == -0.5).all() and delta.count_nonzero() == 16


def test_input_size_follows_from_the_heads():
    delta = delta_of("iou_normalizer=1", shape=(8, 16))  # The input was 128 by 64.
    expected = 1.94 * np.array([6.4 - 6.5, 4.8 - 4.5, np.log(0.3 * 128 / 8), np.log(0.2 * 64 / 8)])
    np.testing.assert_allclose(delta[:4, 4, 6], expected, rtol=1e-4)


def test_absolute_error_without_a_class_term():
    delta = delta_of("iou_loss=l1 class_loss=0 iou_normalizer=1")
    assert delta[:, 2, 1].tolist() == pytest.approx([1.94, -1.94, 1.94, -1.94, 0.5, 0])


def test_what_cannot_be_learned_is_refused():
    with pytest.raises(DarknetError, match="nothing to learn from"):
        Loss(graph_of("[conv] filters=8 [maxpool]"))
    with pytest.raises(DarknetError, match="as fractions"):
        delta_of("", TRUTH * 100)


def trained(layers, iterations, net="", mini_batches=1):
    """A network's tensors at the start, and after each iteration."""
    recipe = f"batch={2 * mini_batches} subdivisions={mini_batches} {net} max_batches=9 decay=0.1"
    network = random_network(
        graph_of(f"{layers} {HEAD}", f"width=32 height=32 channels=3 {recipe}")
    )
    step = TrainStep(network, ALONE)
    states = [network.copy().weights().tensors]
    images = torch.rand(mini_batches, 2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for n in range(1, iterations + 1):
        step(n, [(batch, TRUTH) for batch in images])
        states.append(network.copy().weights().tensors)
    return states


def moved(before, after):
    return {key for key in before if not np.array_equal(before[key], after[key]) and key[0] in "01"}


CONV = "[conv] filters=4 batch_normalize=1 activation=leaky"
STATISTICS = {
    "0.norm.running_mean",
    "0.norm.running_var",
    "1.norm.running_mean",
    "1.norm.running_var",
}
LEARNED = [{f"{i}.conv.weight", f"{i}.norm.weight", f"{i}.norm.bias"} for i in range(2)]
EVERYTHING = STATISTICS | LEARNED[0] | LEARNED[1]


@pytest.mark.parametrize(
    ("key", "at_first", "later"),
    [
        ("stopbackward=1", {"1.conv.weight", "1.norm.running_mean", "1.norm.running_var"}, None),
        ("stopbackward=2", STATISTICS | {"0.conv.weight", "1.conv.weight"}, EVERYTHING),
        ("onlyforward=1", STATISTICS | {"0.conv.weight", "1.conv.weight"}, None),
        ("train_only_bn=1", STATISTICS, None),
        ("learning_rate=0", STATISTICS | LEARNED[0], None),
        ("dont_update=2", STATISTICS | LEARNED[0], EVERYTHING),
        ("burnin_update=3", STATISTICS | LEARNED[0], EVERYTHING),
    ],
)
def test_freezing(key, at_first, later):
    states = trained(f"{CONV} {CONV} {key}", 3, "burn_in=1")
    assert moved(states[0], states[2]) == at_first
    assert moved(states[2], states[3]) == (later or at_first)


def test_adam_takes_a_first_step_of_the_rate():
    before, after = trained(CONV, 1, "adam=1 learning_rate=0.01 eps=1e-12")
    for key in ("0.conv.weight", "0.norm.bias"):
        np.testing.assert_allclose(abs(after[key] - before[key]), 0.01, rtol=1e-3)


def test_moving_average_replaces_the_weights():
    key = "0.conv.bias"
    network = random_network(
        graph_of(
            HEAD,
            "width=32 height=32 channels=3 max_batches=2004 ema_alpha=0.75 learning_rate=0",
        )
    )
    updater = TrainStep(network, ALONE).optimizer
    for n, value in {1001: 100, 1002: 4, 1003: 8, 1004: 50}.items():
        updater.parameters[key].data.fill_(value)
        updater.step(n)
    assert (updater.parameters[key] == 0.75 * 4 + 0.25 * 8).all()


def test_cmbn_follows_its_formula():
    torch.manual_seed(0)
    norm = CmBN(torch.nn.BatchNorm2d(3, momentum=0.01))
    means = []
    squares = []
    rolling = 0
    norm.weight.data.uniform_(0.5, 2)
    for k in range(3):
        x = (k + torch.randn(2, 3, 4, 4)).requires_grad_()
        gradient = torch.randn(2, 3, 4, 4)
        means.append(x.detach().mean((0, 2, 3)))
        squares.append(x.detach().square().sum((0, 2, 3)) / 31)
        mean = torch.stack(means).mean(0)
        inverse = (torch.stack(squares).mean(0) - mean**2 + 1e-5).rsqrt()
        rolling = 0.99 * rolling + 0.01 * mean
        out = norm(x)
        torch.testing.assert_close(
            out, (x - mean[:, None, None]) * (inverse * norm.weight)[:, None, None]
        )
        ours = torch.autograd.grad(out, [x, norm.weight, norm.bias], gradient)
        theirs = torch.ops.aten.native_batch_norm_backward(
            gradient, x, norm.weight, None, None, mean, inverse, True, 1e-5, [True] * 3
        )
        torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(norm.running_mean, rolling)


@pytest.mark.parametrize("mini_batches", [1, 2])
def test_cmbn_differs_from_batch_norm_only_across_mini_batches(mini_batches):
    plain, crossed = (
        trained(CONV + key, 2, mini_batches=mini_batches)[-1] for key in ("", " cbn=1")
    )
    assert bool(moved(plain, crossed)) == (mini_batches > 1)


def test_random_sizes_span_darknets_range():
    sizes = Sizes(load_graph("yolov3"), seed=0)
    assert {sizes.at(n) for n in range(1, 9000, 10)} == {
        (side, side) for side in range(320, 609, 32)
    }
    assert sizes.at(1) == sizes.at(500_200) == (608, 608) and sizes.at(11) == sizes.at(20)
