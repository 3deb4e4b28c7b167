"""Training on our kernels, against torch in float64."""

import numpy as np
import pytest
import torch
from conftest import graph_of, random_network, same, slow, variant

from pydarknet import train
from pydarknet.runtime.cpu import costs
from pydarknet.runtime.cpu.autograd import network as stand_ins
from pydarknet.runtime.cpu.autograd.network import with_kernels
from pydarknet.runtime.cpu.kernels import kernel, target
from pydarknet.runtime.cpu.kernels.activations import ACTIVATIONS
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.memory import dense
from pydarknet.runtime.cpu.threads import Team, exactly
from pydarknet.training import cmbn

CONV = "[conv] pad=1 batch_normalize=1 activation=mish "
MIXED = (
    f"{CONV} filters=16 size=3 {CONV} filters=16 size=3 {CONV} filters=16 size=3 groups=16 stride=2"
    " [maxpool] size=3 stride=1 [avgpool] [scale_channels] from=-2 activation=logistic"
)
"""Each kind of our convolutions, a pool, and layers that are left to torch."""


@pytest.fixture(autouse=True)
def for_layers_of_any_size(kernels, monkeypatch):
    monkeypatch.setattr(stand_ins, "LEAST_WORK", 0)


def results(module, network, images, dtype=torch.float32):
    """The output, all gradients and the running statistics, after one pass each way."""
    images = images.clone().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        (output,) = module(images)
    pull = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output * pull).sum().backward()
    gradients = {name: x.grad for name, x in network.named_parameters() if x.requires_grad}
    statistics = {name: x for name, x in network.named_buffers() if "running" in name}
    return {"output": output.detach(), "input": images.grad, **gradients, **statistics}


def crosses_a_kink(graph, images):
    """Whether rounding moves a value across zero, where a leaky activation's slope jumps."""
    ours = with_kernels(random_network(graph).train(), torch.float32, len(images)).outputs(images)
    exact = random_network(graph).train().double().outputs(images.double())
    return any(((a > 0) != (b > 0)).any() for a, b in zip(ours, exact, strict=True))


def assert_matches_float64(graph, images, dtype=torch.float32, prepare=lambda network: None):
    network, plain = (random_network(graph).train() for _ in range(2))
    for each in (network, plain):
        prepare(each)
    ours = results(with_kernels(network, dtype, len(images)), network, images, dtype)
    expected = results(plain.double(), plain, images.double())
    tolerance = 5e-5 if dtype == torch.float32 else 0.03
    # A gradient that a later norm cancels is rounding alone, so it is held to the others' scale.
    floor = np.median([x.norm() for x in expected.values()])
    for name, values in expected.items():
        assert (ours[name] - values).norm() <= tolerance * max(values.norm(), floor), name


def random_cfg(random):
    channels = int(random.integers(1, 20))
    net = f"width={random.integers(9, 24)} height={random.integers(9, 24)} channels={channels}"
    sections = []

    def convolution(keys):
        activation = random.choice(sorted(ACTIVATIONS))
        normalized = int(random.random() < 0.8)
        return f"[conv] pad=1 batch_normalize={normalized} activation={activation} {keys}"

    for _ in range(3):
        filters = int(random.choice([16, 32, 80, 2 * random.integers(1, 40)]))
        size = random.choice([1, 3, 3, 5])
        stride = random.choice([1, 1, 2])
        sections.append(convolution(f"filters={filters} size={size} stride={stride}"))
        alike = f"filters={filters} size=3"
        sections.append(
            random.choice(
                [
                    convolution(f"{alike} groups={filters} stride={random.integers(1, 4)}"),
                    convolution(f"filters={filters} size=5 groups={filters}"),
                    convolution(f"{alike} groups=2"),
                    convolution(f"{alike} dilation=2") + " [shortcut] from=-2",
                    convolution(alike) + " [route] layers=-1,-2",
                    "[route] layers=-1 groups=2 group_id=1",
                    f"[maxpool] size={random.integers(2, 6)} stride={random.integers(1, 3)}",
                    "[upsample]",
                ]
            )
        )
    return graph_of(" ".join(sections), net)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 40))])
@pytest.mark.parametrize("threads", [3], indirect=True)
def test_random_networks(seed, threads):
    random = np.random.default_rng(seed)
    graph = random_cfg(random)
    count = int(random.integers(3, 6))
    draws = [dense(torch.randn(count, *graph.image)) for _ in range(5)]
    assert_matches_float64(graph, next(x for x in draws if not crosses_a_kink(graph, x)))


QUICK = [("direct", "", "bf16"), ("streamed", "3", "bf16"), ("fused", "polyphase 4", "fp32")]
WAYS = [("direct", ""), *((way, scheme) for way in ("fused", "streamed") for scheme in SCHEMES)]
CASES = [(*way, precision) for way in WAYS for precision in ("fp32", "bf16")]


@pytest.mark.parametrize(
    ("algorithm", "scheme", "precision"), [x if x in QUICK else slow(*x) for x in CASES]
)
def test_each_way_to_convolve(algorithm, scheme, precision, monkeypatch):
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    if precision == "bf16" and not target.multiplies(dtype):
        pytest.skip("needs bf16 products")

    def seconds(layer, method, images):
        return (method.algorithm, method.scheme) != (algorithm, scheme), method.operand != dtype

    monkeypatch.setattr(costs, "training_seconds", seconds)
    stride = SCHEMES[scheme].stride if scheme else 1
    # An odd number of tiles, in several groups, and more filters than go through at once.
    layer = f"{CONV} filters=80 size=3 stride={stride}"
    graph = graph_of(layer, "width=39 height=27 channels=48")
    assert_matches_float64(graph, dense(torch.randn(5, *graph.image)), dtype)


JOINS = {
    "nested routes": "[route] layers=-1,-2 {pointwise} [route] layers=-1,-2,-4,-1",
    "a group that is read twice": "[route] layers=-1 groups=2 group_id=0 [route] layers=-1,-2,-3",
    "a shared gradient": "[shortcut] from=-2 {pointwise} [shortcut] from=-2 [shortcut] from=-5",
    "shared weights": "{pointwise} share_index=1",
    "another stage": "{pointwise} size=3 stride=2 [route] layers=0 [maxpool] size=2 stride=2"
    " [route] layers=-1,-3",
}


@pytest.mark.parametrize("joins", JOINS)
def test_maps_and_weights_with_several_readers(joins):
    pointwise = f"{CONV} filters=16"
    layers = f"{pointwise} {pointwise} {JOINS[joins].format(pointwise=pointwise)}"
    graph = graph_of(layers, "width=12 height=10 channels=16")
    assert_matches_float64(graph, dense(torch.randn(3, *graph.image)))


@pytest.mark.parametrize("window", ["size=5 stride=3", slow("size=3 stride=2 dilation=2")])
def test_a_strided_input_gradient_is_added_to_another(window):
    pool = f"[maxpool] size=3 {window.split()[1]}"
    layers = f"[empty] {CONV} filters=6 {window} [route] layers=0 {pool} [route] layers=-1,-3"
    graph = graph_of(layers, "width=13 height=11 channels=21")
    assert_matches_float64(graph, dense(torch.randn(3, *graph.image)))


def test_a_second_backward_pass_is_refused():
    network = random_network(graph_of(f"{CONV} filters=16 size=3")).train()
    (output,) = with_kernels(network, torch.float32, 2)(torch.rand(2, 3, 32, 32))
    output.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="once for each forward pass"):
        output.sum().backward()


def test_frozen_layers_and_cross_mini_batch_norm():
    def prepare(network):
        network.blocks[0].eval().requires_grad_(False)
        (norm,) = cmbn.install(network)
        norm.gather(torch.full((16,), 0.3), torch.full((16,), 2.0), count=100)

    layers = f"{CONV} filters=16 size=3 {CONV} filters=16 size=3 cbn=1"
    assert_matches_float64(graph_of(layers), dense(torch.randn(2, 3, 32, 32)), prepare=prepare)


def test_a_small_variance_beside_a_large_mean():
    network = random_network(graph_of(f"{CONV} filters=16 size=1")).train()
    images = dense(1000 + torch.randn(4, 3, 32, 32))
    (ours,) = with_kernels(network, torch.float32, 4)(images)
    (expected,) = network.double()(images.double())
    torch.testing.assert_close(ours.double(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("threads", [7], indirect=True)
def test_the_same_bytes_on_a_team_of_any_size(threads):
    graph = graph_of(MIXED, "width=70 height=50 channels=3")
    images = dense(torch.randn(6, *graph.image))
    outcomes = []
    for most, team in [(7, 7), (7, 2), (1, 1)]:
        network = random_network(graph).train()
        with exactly(most):
            module = with_kernels(network, torch.float32, 6)
        with exactly(team):
            outcomes.append(results(module, network, images))
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], atol=0, rtol=0)


def test_another_size_compiles_nothing(monkeypatch):
    network = random_network(graph_of(MIXED, "width=70 height=50 channels=3")).train()
    module = with_kernels(network, torch.float32, 6)
    results(module, network, dense(torch.randn(6, 3, 50, 70)))
    monkeypatch.setattr(kernel, "compiled", lambda *_: pytest.fail("compiled a kernel"))
    for size in [(32, 32), (96, 160)]:
        images = dense(torch.randn(6, 3, *size))
        torch.testing.assert_close(module(images), network(images), atol=1e-4, rtol=1e-4)
        results(module, network, images)


def test_dropout():
    network = random_network(graph_of("[dropout] probability=0.3")).train()
    module = with_kernels(network, torch.float32, 7)
    images = torch.ones(7, 3, 99, 101, requires_grad=True)
    first, second = (module(images)[0] for _ in range(2))
    first.sum().backward()
    assert torch.equal(images.grad, first)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    kept = dense(first).permute(0, 2, 3, 1).flatten() > 0
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.005)
    again = second.permute(0, 2, 3, 1).flatten() > 0
    for other in (again, kept.roll(1), kept.roll(16), kept.roll(4096)):
        assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.005)
    assert network.eval() and torch.equal(module(images)[0], images)


def test_a_users_hook_sees_its_layer():
    network = random_network(graph_of(f"{CONV} filters=16 size=3")).train()
    module = with_kernels(network, torch.float32, 2)
    module(torch.rand(2, 3, 32, 32))
    shapes = []
    network.blocks[0].conv.register_forward_hook(lambda _, x, y: shapes.append(y.shape))
    module(torch.rand(2, 3, 32, 32))
    assert shapes == [(2, 16, 32, 32)]


@pytest.mark.parametrize("recipe", ["darknet", slow("fast")])
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_run_that_resumes_on_a_busy_machine_ends_with_the_same_bytes(
    recipe, threads, shapes_data, monkeypatch
):
    cfg = variant()
    whole = train(shapes_data, cfg, recipe=recipe, iterations=6, backup="whole")
    train(shapes_data, cfg, recipe=recipe, iterations=6, callback=lambda x: x.iteration == 3)
    monkeypatch.setattr(Team, "add", lambda team, _: setattr(team, "size", 1))
    assert same(train(shapes_data, cfg, resume=True).weights, whole.weights)
