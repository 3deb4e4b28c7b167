"""`new --data`, finer scales, and how their heads start."""

import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import ROOT, random_network, run_python

from pydarknet import Network
from pydarknet.data.design import Boxes
from pydarknet.data.samples import Sample
from pydarknet.zoo import scales
from pydarknet.zoo.loading import load_graph, load_weights
from pydarknet.zoo.transfer import carry_over, counterparts


def write_boxes(width, height, picture=64):
    """A data set whose boxes are about this large at 128x128."""
    random = np.random.default_rng(0)
    Path("data").mkdir()
    Path("data/classes.txt").write_text("thing\n")
    for number in range(10):
        cv2.imwrite(f"data/{number}.png", random.integers(0, 255, (picture, picture, 3), np.uint8))
        sides = random.uniform(0.9, 1.1, (20, 2)) * [width / 128, height / 128]
        Path(f"data/{number}.txt").write_text("".join(f"0 0.5 0.5 {w} {h}\n" for w, h in sides))
    return "data"


def design(cli, base, *flags):
    said = cli("new", base, "a.cfg", "--size", 128, "--data", *flags).err
    return load_graph("a.cfg"), said


@pytest.mark.parametrize(("side", "heads"), [(8, 4), (16, 3), (40, 2)])
@pytest.mark.parametrize(
    "base", ["yolov4-tiny", ROOT / "cfg/yolov4-tiny.cfg"], ids=["name", "file"]
)
def test_scales_follow_the_boxes(cli, base, side, heads):
    graph, said = design(cli, base, write_boxes(side, side))
    by_head = scales.anchors_by_head(graph)
    assert len(by_head) == heads and "BFLOPs" in said
    assert by_head[-2:] == scales.anchors_by_head(load_graph(base))
    if heads > 2:
        np.testing.assert_allclose(by_head[0], side, rtol=0.15)


def test_given_scales_stay_and_anchors_that_do_not_serve_go(cli):
    graph, said = design(cli, "yolov4-tiny", write_boxes(8, 8), "--scales", 2)
    fine, coarse = scales.anchors_by_head(graph)
    assert np.max(fine) <= 9 and coarse == [(81, 82), (135, 169), (344, 319)]
    assert "still too small" in said


def test_no_box_is_left_to_an_anchor_that_no_head_has(cli):
    graph, _ = design(cli, "yolov4-tiny", write_boxes(15, 16), "--scales", 2)
    assert graph.heads[0].all_anchors == load_graph("yolov4-tiny").anchors


def test_a_rare_class_counts_once_it_is_smaller_than_a_cell():
    def boxes(side):
        rows = [[0, 0, 0, 60, 60]] * 97 + [[1, 0, 0, side, side]] * 3
        labels = np.array(rows) / [1, 1, 1, 416, 416]
        return Boxes([Sample(Path(), labels)], load_graph("yolov4-tiny"))

    assert boxes(12).too_small_for(16) and not boxes(20).too_small_for(16)


def test_the_command_that_check_gives_mends_it(cli):
    data = write_boxes(16, 16)
    cli("new", "yolov4-tiny", "my net.cfg", "--size", 128)
    (note,) = [x for x in cli("check", data, "my net.cfg").out.splitlines() if "too small" in x]
    cli(*shlex.split(note.partition("run: pydarknet ")[2]))
    assert "too small" not in cli("check", data, "finer.cfg").out


@pytest.mark.parametrize("base", ["yolov3", "yolov3-tiny", "yolov4", "yolov7-tiny"])
def test_a_finer_scale_leaves_every_pretrained_layer_in_place(base):
    source = load_graph(base)
    graph = scales.with_scales(source, 4)
    assert sorted(scales.stride_of(graph, head) for head in graph.heads) == [4, 8, 16, 32]
    assert counterparts(source, graph) == {x.index: x.index for x in source.layers if x.stored()}
    assert not graph.needs_pydarknet and not graph.warnings()


@torch.no_grad()
def test_old_heads_predict_as_before():
    source = random_network(load_graph("yolov4-tiny"))
    graph = scales.with_scales(source.graph, 4)
    network = Network(carry_over(source.weights(), graph, list(map(str, range(80)))).weights)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(network.eval()(images)[:2], source(images))


@torch.no_grad()
def test_a_new_head_looks_where_its_neighbour_does(tiny, shared):
    source = load_weights(*tiny)
    graph = scales.with_scales(source.graph, 3)
    network = Network(carry_over(source, graph, source.names).weights).eval()
    picture = cv2.resize(cv2.imread(str(shared / "data/photos/horses.jpg")), (256, 256))
    _, old, new = network(torch.from_numpy(picture).flip(2).permute(2, 0, 1)[None] / 255)
    objectness = old[0, 4].numpy().repeat(2, 0).repeat(2, 1), new[0, 4].numpy()
    assert np.corrcoef(*map(np.ravel, objectness))[0, 1] > 0.5


def test_a_cfg_file_cannot_lose_scales(cli):
    base = ROOT / "cfg/yolov4-tiny.cfg"
    assert "cannot have 1 scales" in cli("new", base, "a.cfg", "--scales", 1, status=1).err


def test_advice_needs_no_torch():
    run_python("-c", "import sys, pydarknet.data.design; assert 'torch' not in sys.modules")
