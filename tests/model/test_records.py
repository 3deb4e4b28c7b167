"""Every layer of every reference cfg, against what Darknet computed."""

import filecmp
from dataclasses import replace

import noise
import numpy as np
import pytest
import torch
from conftest import REFERENCE, ROOT, engine_of, records, references

from pydarknet import Network
from pydarknet.model.graph import Graph
from pydarknet.zoo.loading import load_graph
from pydarknet.zoo.stock import COCO_NAMES, STOCK, stock_cfg

SHIPPED = ["yolov3", "yolov3-tiny", "yolov3-spp", "yolov4", "yolov4-tiny"]


def assert_matches(output, expected, index):
    if expected is not None:
        assert output[0].numel() == np.prod(expected["shape"]), f"layer {index}"
        assert output.ndim != 4 or list(output.shape[1:]) == expected["shape"], f"layer {index}"
        values = output[0].cpu().numpy().ravel()
        samples = values[noise.sampled_positions(len(expected["samples"]), values.size)]
        error = np.abs(samples - expected["samples"]).max()
        assert error <= 1e-3 * expected["rms"], f"layer {index}"


LARGE_VARIANTS = (
    "yolov4-p5 yolov4-p6 yolov4-csp-x-mish yolov4x-mish yolov4-csp-swish yolov4_new yolov4-custom "
    "cd53paspp-gamma yolov3-openimages yolov3-voc densenet201 csdarknet53-omega resnet152_trident "
    "Gaussian_yolov3_BDD yolov7"
).split()


@pytest.mark.parametrize(
    "cfg", references("official/*.cfg", LARGE_VARIANTS) + records("layers/*.cfg")
)
def test_record(cfg, recorded, caplog, cli, tmp_path, request):
    if cfg.is_relative_to(REFERENCE):
        request.getfixturevalue("shared")
    record, weights = recorded(cfg)
    images = torch.from_numpy(noise.picture(record["input"]))[None]
    network = Network.load(cfg, weights)
    assert not caplog.records or cfg.parent.name == "layers"
    with torch.no_grad():
        outputs = network.outputs(images)
    for index, (output, expected) in enumerate(zip(outputs, record["layers"], strict=True)):
        assert_matches(output, expected, index)

    model = replace(network.weights(), graph=network.graph.resized(record["input"][:0:-1]))
    for index, output in zip(network.results, engine_of(model, "cpu")(images), strict=True):
        assert_matches(output, record["layers"][index], index)

    copy = tmp_path / "copy.weights"
    network.save(copy)
    is_same = filecmp.cmp(weights, copy, shallow=False)
    copy.unlink()
    assert is_same
    assert f"{record['weights_bytes']:,} bytes" in cli("info", cfg).out
    assert network.graph.flops / 1e9 == pytest.approx(record["bflops_at_cfg_size"], abs=2e-3)


@pytest.mark.parametrize("cfg", references("unrecorded/*.cfg"))
def test_cfgs_that_darknet_gets_wrong_run(cfg, shared):
    network = Network.load(cfg, size=64)
    with torch.no_grad():
        images = torch.rand(1, 3, 64, 64)
        outputs = network.outputs(images)
    assert [x.numel() for x in outputs] == [x.shape.volume for x in network.graph.layers]
    assert outputs[network.results[0]].sum().item() == pytest.approx(1)
    (fast,) = engine_of(network.weights(), "cpu")(images)
    torch.testing.assert_close(fast, outputs[network.results[0]], rtol=1e-3, atol=1e-6)


def meaning(layer):
    """Everything that a layer's keys decide, with references made absolute."""
    spelled_otherwise = {"layers", "from", "pad", "padding"}
    values = {key: getattr(layer, key) for key in layer.declared().keys() - spelled_otherwise}
    return layer.kind, layer.sources, layer.shape, getattr(layer, "margin", None), values


@pytest.mark.parametrize("name", STOCK)
def test_builder_equals_official_cfg(name, shared):
    ours = Graph(stock_cfg(name))
    official = load_graph(REFERENCE / f"official/{name}.cfg")
    for a, b in zip(ours.layers, official.layers, strict=True):
        assert meaning(a) == meaning(b), f"layer {a.index}"
    for key in ours.net.declared().keys() - {"batch", "subdivisions"}:
        assert getattr(ours.net, key) == getattr(official.net, key), key
    assert ours.net.batch == 64


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_cfg_is_what_new_writes(name, cli, tmp_path):
    cli("new", name, "made.cfg")
    assert (tmp_path / "made.cfg").read_text() == (ROOT / f"cfg/{name}.cfg").read_text()


def test_coco_names(shared):
    official = (shared / "data/coco/coco.names").read_text().splitlines()
    assert list(COCO_NAMES) == (ROOT / "cfg/coco.names").read_text().splitlines() == official
