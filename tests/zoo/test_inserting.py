"""`new --insert`."""

import os
import random
from pathlib import Path

import pytest
import torch
from conftest import SHAPES, SMALL, cfg_text, random_network

from pydarknet import DarknetError, Layer, Network
from pydarknet.model import keys
from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph
from pydarknet.model.layers import SECTIONS
from pydarknet.zoo.architecture import Architecture
from pydarknet.zoo.inserting import inserted_layers
from pydarknet.zoo.loading import load_graph
from pydarknet.zoo.new import new_cfg
from pydarknet.zoo.transfer import carry_over, counterparts

NOTHING = "[activation]\nactivation=linear\n[route]\nlayers=-1"


def part(text, name="part.cfg"):
    Path(name).write_text(text)
    return name


def grown(base, *insertions):
    return Graph(Cfg(new_cfg(base, insert=insertions)))


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_sections_that_do_nothing_change_nothing(seed):
    base = part(new_cfg("yolov4-tiny", Architecture(attention="dam"), size=64), "base.cfg")
    source = random_network(load_graph(base))
    places = [x.index for x in source.graph.layers if x not in source.graph.heads]
    places = [i for i in places if i not in source.graph.results]
    chosen = random.Random(seed).choices(places, k=8)
    graph = grown(base, *[(after, part(NOTHING)) for after in chosen])
    assert len(inserted_layers(graph)) == 16
    network = Network(carry_over(source.weights(), graph, list(map(str, range(80)))).weights)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(network.eval()(images), source(images))
    lines = graph.cfg.text.splitlines()
    assert all(lines[x.section.line - 2].split(",")[0] == f"# {x.index}" for x in graph.layers)


def test_every_reader_gets_the_new_output(cli):
    first = part("[activation]\nactivation=relu", "first.cfg")
    inserts = "--insert", 23, first, "--insert", 2, first, "--insert", 23, part(NOTHING)
    cli("new", "yolov4-tiny", "a.cfg", *inserts)
    graph = load_graph("a.cfg")
    assert sorted(inserted_layers(graph)) == [3, 25, 26, 27]
    assert graph.layers[25].activation == "relu"
    assert graph.layers[28].sources == (19, 27) and graph.layers[38].sources == (37, 27)


@torch.no_grad()
def test_a_lookalike_does_not_take_its_neighbours_weights():
    twin = "[conv]\nbatch_normalize=1\nfilters=64\nsize=3\npad=1\nactivation=linear"
    source = random_network(load_graph("yolov4-tiny"))
    graph = grown("yolov4-tiny", (1, part(twin)))
    assert counterparts(source.graph, graph)[3] == 2
    assert counterparts(graph, graph)[2] == 2
    network = Network(carry_over(source.weights(), graph, list(map(str, range(80)))).weights)
    images = torch.rand(1, 3, 64, 64)
    for ours, theirs in zip(network.eval()(images), source(images), strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


def test_weights_carry_over_beneath_a_long_shortcut():
    graph = grown("yolov4-tiny", (7, part("[shortcut]\nfrom=2")))
    assert len(counterparts(load_graph("yolov4-tiny"), graph)) == 21


def test_a_users_own_references(monkeypatch):
    class Mix(Layer):
        kind = "mix"
        other = keys.references()

        def connect(self):
            return self.resolve("other", self.other) if self.other else [self.index - 2]

    monkeypatch.setitem(SECTIONS, "mix", Mix)
    layers = "[maxpool] [maxpool] [mix] {} [shortcut] from=1"
    base = part(cfg_text(layers.format("other=-2")), "base.cfg")
    assert grown(base, (1, part(NOTHING))).layers[4].other == (-4,)
    part(cfg_text(layers.format("")), "base.cfg")
    with pytest.raises(DarknetError, match="without a key"):
        grown(base, (1, part(NOTHING)))


@pytest.mark.parametrize(
    ("after", "text", "message"),
    [
        (38, NOTHING, "layers 0 to 37"),
        (-1, NOTHING, "layers 0 to 37"),
        (30, NOTHING, "Nothing reads that [yolo]"),
        (3, "\n[maxpol]", "part.cfg:2: unknown section"),
        (3, "size=3", "part.cfg:1: expected [section]"),
        (3, "", "part.cfg is empty"),
        (4, "[maxpool]\nstride=2", "Cannot insert part.cfg after layer 4"),
    ],
)
def test_impossible_insertion(cli, after, text, message):
    arguments = "yolov4-tiny", "a.cfg", "--insert", after, part(text)
    assert message in cli("new", *arguments, status=1).err
    assert not os.path.exists("a.cfg")


def test_the_base_keeps_its_lines_and_their_endings():
    lines = SMALL.read_text().splitlines()
    Path("base.cfg").write_bytes("\r\n".join(lines).encode())
    text = grown("base.cfg", (0, part(NOTHING))).cfg.text
    assert "\r\n[activation]\r\n" in text
    remaining = iter(text.splitlines())
    assert all(line in remaining for line in lines if not line.startswith(("layers", "from", "#")))


def test_a_network_for_your_own_loop_starts_as_train_would(cli):
    Path("more.cfg").write_text("[conv]\nfilters=64\nsize=3\npad=1\nactivation=linear\n")
    cli("new", SHAPES, "mine.cfg", "--insert", 4, "more.cfg")
    images = torch.rand(1, 3, 128, 192)
    original = Network.load(SHAPES)
    network = Network.load("mine.cfg", SHAPES, transfer=True)
    assert network.names == original.names and len(network.blocks) == len(original.blocks) + 1
    torch.testing.assert_close(network(images), original(images), atol=1e-4, rtol=1e-4)

    adapted = Network.load("mine.cfg", SHAPES, transfer=True, names=[original.names[2], "star"])
    ours = adapted(images)[0].unflatten(1, (-1, 7))
    theirs = original(images)[0].unflatten(1, (-1, 8))
    torch.testing.assert_close(ours[:, :, :6], theirs[:, :, [0, 1, 2, 3, 4, 7]], atol=1e-4, rtol=0)
    with pytest.raises(DarknetError, match="needs the weights"):
        Network.load("mine.cfg", transfer=True)
