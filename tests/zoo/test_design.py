"""`new`, the carry-over of weights, `anchors` and tiling."""

import filecmp
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    engine_of,
    graph_of,
    random_network,
    samples_of,
    slow,
)

from pydarknet import Detector, Network, evaluate, train
from pydarknet.data import anchors
from pydarknet.data.samples import extents_of
from pydarknet.evaluation.mean_average_precision import MeanAveragePrecision
from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training.step import TrainStep
from pydarknet.zoo.architecture import Architecture
from pydarknet.zoo.blocks import ATTENTION
from pydarknet.zoo.loading import load_graph, load_weights
from pydarknet.zoo.new import new_cfg
from pydarknet.zoo.transfer import carry_over, counterparts
from pydarknet.zoo.writer import Output, Writer

OPTIONS = [
    *(f"yolov4-tiny --attention {kind}" for kind in ATTENTION),
    *(f"yolov4-tiny --box-loss {kind}" for kind in ("mse", "l1", "iou", "giou", "diou")),
    *(
        f"yolov4-tiny {flag}"
        for flag in ("--scales 4", "--masks 2,5", "--dense", "--dilated", "--spp")
    ),
    *(f"yolov3-tiny {flag}" for flag in ("--neck pan", "--csp", "--activation swish", "--cbn")),
    "yolov3-tiny --channels 1 --box-loss l1 --no-class-loss",
    slow("yolov3 --scales 4 --depths 1,2,1,1,1 --attention se --dense --box-loss ciou"),
    slow(
        "yolov3 --depths 1,1,1,1,1 --masks 3,3,4 --attention dam --dilated --spp --neck pan --csp"
    ),
    slow("yolov4 --depths 1,1,1,1,1 --scales 4 --attention cbam --neck fpn --no-spp --no-csp"),
]


def designed(base, **changes):
    return Graph(Cfg(new_cfg(base, Architecture(**changes))))


@pytest.mark.parametrize("options", OPTIONS)
def test_option_works_throughout(cli, options):
    base, *flags = options.split()
    cli("new", base, "a.cfg", *flags, "--classes", 1, "--size", "96x64")
    recipe = {"batch": 4, "subdivisions": 2, "burn_in": 0, "learning_rate": 1e-6, "decay": 0}
    network = random_network(Graph(Cfg.read("a.cfg").edited({-1: recipe})))
    images = torch.rand(2, *network.graph.image, generator=torch.Generator().manual_seed(0))
    truth = torch.tensor([[0, 0, 0.4, 0.5, 0.3, 0.5]])
    step = TrainStep(network, ProcessGroup(torch.device("cpu")))
    step(1, [(images, truth)] * 2)
    for key, state in step.optimizer.state()["optimizer"].items():
        gradient = state["momentum_buffer"]
        assert gradient.isfinite().all(), key
        is_gate = network.graph.layers[int(key.split(".")[0])].shape[1:] == (1, 1)
        assert gradient.any() or is_gate, key  # A gate's few ReLUs may all be shut.

    network.save("a.weights")
    cli("convert", "a.cfg", "a.weights", "a.pt")
    cli("convert", "a.pt", "b.weights")
    assert filecmp.cmp("a.weights", "b.weights", shallow=False)
    with torch.no_grad():
        for plain, fast in zip(
            network.eval()(images), engine_of(load_weights("a.pt"), "cpu")(images), strict=True
        ):
            assert (plain - fast).abs().max() <= 1e-4 * plain.abs().max()
    is_ours = any(word in options for word in ("cbam", "dam", "l1"))
    assert ("needs pydarknet" in Path("a.cfg").read_text()) == is_ours
    assert ("needs pydarknet" in cli("info", "a.cfg").out) == is_ours
    for name in ("a.weights", "b.weights", "a.pt"):
        os.remove(name)


def test_structure():
    four = designed("yolov3", scales=4, depths=[1, 4, 8, 8, 4])
    assert [head.shape.width for head in four.heads] == [13, 26, 52, 104] and len(
        four.anchors
    ) == 12
    assert sum(layer.kind == "shortcut" for layer in four.layers) == 25
    assert sum(x.kind == "scale_channels" for x in designed("yolov3", attention="se").layers) == 23
    uneven = Graph(Cfg(new_cfg("yolov3", masks=[3, 3, 4], classes=2)))
    assert [head.mask for head in uneven.heads] == [(6, 7, 8, 9), (3, 4, 5), (0, 1, 2)]
    assert (uneven.net.max_batches, uneven.net.steps) == (6000, (4800, 5400))
    assert (
        designed("yolov3", csp=True, spp=True, neck="pan").stored() == load_graph("yolov4").stored()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yolov4-tiny", "--depths", "1,2,3,4,5"], "tiny networks have none"),
        (["yolov4", "--depths", "1,2"], "five counts"),
        (["yolov4", "--scales", 5], "1 to 4"),
        (["yolov4", "--masks", "3,3"], "3 heads"),
        (["yolov4", "--masks", "3,3,4", "--anchors", 9], "add up"),
        (["yolov4", "--no-class-loss"], "--classes 1"),
        (["yolov4", "--size", 500], "480x480 and 512x512"),
        ([ROOT / "cfg/yolov4.cfg", "--spp"], "BASE must be one of"),
    ],
)
def test_impossible_combination(cli, arguments, message):
    assert message in cli("new", arguments[0], "a.cfg", *arguments[1:], status=1).err
    assert not os.listdir()


@pytest.mark.parametrize("kind", ATTENTION)
@torch.no_grad()
def test_attention_follows_its_formula(kind):
    writer = Writer()
    ATTENTION[kind](writer, writer.add("empty", Output(-1, 32)))
    text = " ".join(line for p in writer.paragraphs for line in p.splitlines() if line[0] != "#")
    network = random_network(graph_of(text, "width=9 height=7 channels=32"))
    x = torch.randn(2, 32, 7, 9)
    convs = [(b.conv.weight, b.conv.bias) for b in network.blocks if b.layer.stored()]

    def mlp(pooled):
        assert len(convs[0][0]) == 32 // 16
        return F.conv2d(F.conv2d(pooled, *convs[0]).relu(), *convs[1])

    if kind == "sam":
        expected = x * F.conv2d(x, *convs[0]).sigmoid()
    elif kind == "se":
        expected = x * mlp(F.adaptive_avg_pool2d(x, 1)).sigmoid()
    else:
        y = x * (mlp(F.adaptive_avg_pool2d(x, 1)) + mlp(F.adaptive_max_pool2d(x, 1))).sigmoid()
        pooled = torch.stack([y.mean(1), y.max(1).values], 1)
        shapes = [(3, 1)] if kind == "cbam" else [(1, 1), (2, 2), (4, 4)]
        terms = [
            F.conv2d(pooled, *conv, 1, *shape)
            for conv, shape in zip(convs[2:], shapes, strict=True)
        ]
        expected = y * sum(terms).sigmoid()
    torch.testing.assert_close(network(x)[0], expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention": "cbam", "dense": True, "dilated": True},
        slow({"dense": True, "dilated": True}),
        *(slow({"attention": kind}) for kind in ATTENTION),
    ],
    ids=str,
)
def test_carry_over_keeps_accuracy(changes, shared, tiny):
    source = load_weights(*tiny)
    network = Network(carry_over(source, designed("yolov4-tiny", **changes), source.names).weights)
    assert evaluate(shared / "data/coco/coco.data", network).map > 0.9 * 0.4424


@pytest.mark.parametrize("base", ["yolov3", "yolov4", "yolov3-tiny"])
def test_every_layer_finds_its_counterpart(base):
    source = load_graph(base)
    depths = None if "tiny" in base else [1, 4, 8, 8, 4]
    target = designed(base, attention="dam", dense=True, dilated=True, depths=depths)
    assert len(counterparts(source, target)) == sum(bool(layer.stored()) for layer in source.layers)


@torch.no_grad()
def test_inserted_residual_blocks_start_as_the_identity():
    source = random_network(load_graph("yolov3"))
    images = torch.rand(1, 3, 64, 64)
    target = designed("yolov3", depths=[2, 4, 8, 9, 4], dense=True, dilated=True)
    carried = Network(
        carry_over(source.weights(), target, list(map(str, range(80)))).weights
    ).eval()
    torch.testing.assert_close(carried(images), source(images))


def test_base_is_implied_or_given(cli, tiny, shapes_data):
    cli("new", "yolov4-tiny", "a.cfg", "--attention", "se", "--classes", 3, "--size", 64)
    flags = "--iterations", 1, "--batch", 2
    assert "Carried over 21 of 29" in cli("train", shapes_data, "a.cfg", tiny[1], *flags).err
    Path("b.cfg").write_text(Path("a.cfg").read_text().partition("\n")[2])
    assert "--from" in cli("train", shapes_data, "b.cfg", tiny[1], *flags, status=1).err
    assert train(
        shapes_data, "b.cfg", tiny[1], origin=tiny[0], iterations=1, batch=2
    ).weights.exists()


@pytest.mark.parametrize("plus_plus", [True, False])
def test_clustering_finds_planted_sizes(plus_plus):
    planted = [(10, 30), (60, 20), (200, 180)]
    random = np.random.default_rng(0)
    extents = np.repeat(planted, 400, 0) * random.uniform(0.95, 1.05, (1200, 2))
    assert anchors.cluster(extents, 3, plus_plus=plus_plus) == anchors.rounded(
        extents.reshape(3, -1, 2).mean(1)
    )
    assert anchors.quality(np.array([[10, 10], [10, 40]]), [(10, 10)]) == (0.625, 0.5)


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        ("linear", [(9, 10), (20, 25), (43, 58), (55, 45), (84, 63), (108, 87)]),
        ("smooth", [(9, 10), (19, 24), (38, 50), (46, 37), (61, 46), (71, 57)]),
    ],
)
def test_stretch(kind, published):
    stretched = anchors.stretch([(19, 20), (21, 26), (25, 33), (27, 22), (32, 24), (36, 29)], kind)
    assert np.abs(np.subtract(sorted(stretched), published)).max() <= 2


def test_fitted_anchors_keep_small_boxes_off_coarse_heads():
    small = np.random.default_rng(0).uniform(5, 25, (500, 2))
    graph = load_graph("yolov3")
    fitted = anchors.fit_by_head(graph, small, [3, 3, 3])
    assert np.max(fitted[:3]) <= 25 and anchors.quality(small, fitted[:3]).recall > 0.8
    assert fitted[3:] == list(graph.anchors[3:])


def test_anchors_command(cli, shapes, shapes_data):
    before = shapes[0].read_text().splitlines()
    assert "current" in cli("anchors", shapes_data, shapes[0], "--write", "--plot", "a.png").out
    (changed,) = [
        a for a, b in zip(shapes[0].read_text().splitlines(), before, strict=True) if a != b
    ]
    assert changed.startswith("anchors=") and os.path.exists("a.png")
    samples = samples_of(shapes_data, "train")
    stretched, boxed = (extents_of(samples, (96, 96), letterbox) for letterbox in (False, True))
    np.testing.assert_allclose(boxed, stretched * [1, 2 / 3])


def test_tiles_recover_a_montage(shared, tiny):
    samples = samples_of(shared / "data/coco/coco.data", "valid")
    detector = Detector.load(*tiny, thresh=0.005, tile=True)
    metric = MeanAveragePrecision(detector.names)
    for first in range(0, 128, 16):
        group = samples[first : first + 16]
        cells = np.array([cv2.resize(cv2.imread(str(sample.path)), (416, 416)) for sample in group])
        montage = cells.reshape(4, 4, 416, 416, 3).swapaxes(1, 2).reshape(1664, 1664, 3)
        labels = [
            (s.labels + np.array([0, n % 4, n // 4, 0, 0])) / [1, 4, 4, 4, 4]
            for n, s in enumerate(group)
        ]
        metric.add(detector(montage), np.float32(np.vstack(labels)))
    assert metric.report().map > 0.8 * 0.4424


@pytest.mark.parametrize("x", range(300, 560, 20))
def test_object_on_a_seam_is_found_once(x):
    scene = np.full((560, 840, 3), 60, np.uint8)  # Four tiles, which meet at 360..480, 240..320.
    cv2.circle(scene, (x, 280), 55, (255, 200, 80), -1)
    found = Detector.load(SHAPES, tile=(480, 320), classes=["circle"])(scene)
    np.testing.assert_allclose(found.boxes, [[x - 55, 225, x + 55, 335]], atol=14)


def test_tile_options(cli, shapes_data):
    assert (
        "circle" in cli("detect", SHAPES, SHAPES_PICTURE, "--tile-size", "400x280", "--no-save").out
    )
    assert "mAP at" in cli("map", shapes_data, SHAPES, "--tile").out
