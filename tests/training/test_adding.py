"""`train --add-classes`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    assert_same,
    every,
    graph_of,
    random_network,
    same,
    slow,
    write_shapes,
)

from pydarknet import DarknetError, Decoder, Detector, Network, evaluate, train
from pydarknet.model.weights import Weights
from pydarknet.training.adding import added
from pydarknet.zoo.loading import load_graph, load_weights

KNOWN = load_weights(SHAPES).names
SHORT = {"add_classes": True, "iterations": 3, "batch": 2}
CONV = "[conv] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky"
TRUNK = f"{CONV} {CONV} [maxpool] stride=2 {CONV} {CONV} [shortcut] from=-2 {CONV}"
ANCHORS = "classes=2 num=2 anchors=4,6,12,9"
HEADS = {
    "yolo": f"[conv] filters=7 activation=linear [yolo] {ANCHORS} mask=1 [route] layers=-3 "
    f"[upsample] [route] layers=-1,1 {CONV} [conv] filters=7 activation=linear [yolo] {ANCHORS} "
    "mask=0",
    "new_coords": f"[conv] filters=14 activation=logistic [yolo] {ANCHORS} new_coords=1",
    "gaussian": f"[conv] filters=22 activation=linear [Gaussian_yolo] {ANCHORS}",
    "region": f"[conv] filters=14 activation=linear [region] {ANCHORS} softmax=1",
}


def named(*names, folder="set"):
    """The shapes, under other class names."""
    data = write_shapes(Path(folder), train=12, valid=6)
    (listed,) = Path(folder).glob("*.names")
    listed.write_text("\n".join(names))
    return data


def assert_keeps(before, after):
    old, new = (Detector(*model, thresh=0.01)(SHAPES_PICTURE) for model in (before, after))
    assert len(old) > 0
    assert_same(old, new[new.class_ids < len(old.class_names)])


@pytest.mark.parametrize("kind", HEADS)
def test_each_head_scores_only_its_own_classes(kind):
    images = torch.rand(2, 3, 32, 32)

    def decoded(weights):
        network = Network(weights).eval()
        return Decoder(network)(network(images), (32, 32))

    model = random_network(graph_of(f"{TRUNK} {HEADS[kind]}")).weights()
    heads = len(model.graph.heads)
    for number, names in enumerate([["a", "b", "c"], ["d"]], 2):
        addition = added(model, names)
        graph = addition.graph_to_train(model.graph)
        part = addition.part_of(addition.model, graph)
        start = decoded(part)  # The branch starts as a copy, so it finds the original's boxes.
        torch.testing.assert_close(start.boxes, decoded(model).boxes[:, : start.boxes.shape[1]])

        others = random_network(graph, seed=number).weights().tensors
        branch = {key: others[key] for key in others.keys() - model.tensors.keys()}
        part = replace(part, tensors=part.tensors | branch)
        old, new = decoded(model), decoded(part)
        model = addition.whole(part)
        whole = decoded(model)
        assert len(model.graph.heads) == number * heads and not model.graph.needs_pydarknet
        torch.testing.assert_close(whole.boxes, torch.cat([old.boxes, new.boxes], 1))
        torch.testing.assert_close(whole.scores[1], torch.block_diag(old.scores[1], new.scores[1]))


@pytest.mark.parametrize("name", ["yolov4-tiny", slow("yolov3"), slow("yolov4")])
def test_the_cost_of_stock_networks(name):
    graph = load_graph(ROOT / f"cfg/{name}.cfg")
    zeros = {key: np.zeros(x.shape, np.float32) for key, x in graph.stored().items()}
    model = added(Weights(graph, zeros), ["a", "b", "c"]).model
    assert 1.2 < model.graph.flops / graph.flops <= 1.3


def test_learns_new_classes_keeps_the_old_and_repeats(cli):
    data = named(KNOWN[0].upper(), "b", "c")
    options = "--add-classes --recipe fast --iterations 30 --batch 4 --lr 0.005".split()
    output = cli("train", data, SHAPES, *options)
    assert "know these classes already" in output.err
    assert load_weights("backup").names == [*KNOWN, "b", "c"]
    assert_keeps([SHAPES], ["backup"])
    report = evaluate(data, "backup")
    assert min(each.ap for each in report.classes) > 0.6
    assert f"mAP50 {np.mean([each.ap for each in report.classes[1:]]):.2%}" in output.out

    again = train(named("d", "e", "f", folder="more"), "backup", backup="again", **SHORT)
    assert again.network.names == [*KNOWN, "b", "c", "d", "e", "f"]
    assert_keeps(["backup"], [again.cfg, again.weights])


def test_resumes_with_darknets_decay_and_random_sizes(shapes):
    cfg, weights = shapes
    cfg.write_text(
        load_graph(cfg).edited({load_graph(cfg).heads[-1].index: {"random": 1}}).cfg.text
    )
    data = named("a", "b", "c")
    every(data, saveweights=2)
    whole = train(data, cfg, weights, backup="whole", **SHORT)
    assert_keeps([SHAPES], [whole.network])
    train(data, cfg, weights, callback=lambda _: True, **SHORT)
    with pytest.raises(DarknetError, match="adds other classes"):
        train(named("d", "e", "f", folder="more"), cfg, resume=True)
    assert same(train(data, cfg, resume=True).weights, whole.weights)
    assert_keeps([SHAPES], ["backup/shapes_last.pt"])
    assert_keeps([SHAPES], [train(data, cfg, "backup/shapes_2.weights").network])


def test_what_is_refused(shapes):
    cfg, weights = shapes
    data = named("a", "b", "c")
    Network.load(cfg, weights).save("backbone.weights", layers=3)
    Path("other.cfg").write_text(cfg.read_text().replace("activation=linear", "activation=leaky"))
    train(data, cfg, weights, iterations=1, batch=2, backup="plain")
    for arguments, options, message in [
        ((data, cfg), {}, "needs the WEIGHTS"),
        ((data, cfg, "backbone.weights"), {}, "only its first"),
        ((data, "other.cfg", weights), {}, "needs a linear convolution"),
        ((data, ROOT / "cfg/yolov4-tiny.cfg", SHAPES), {}, "weights' own cfg"),
        ((data, cfg, weights), {"freeze": 2}, "neither --freeze"),
        ((data, cfg, weights), {"prune": 0.5}, "neither --freeze"),
        ((data, cfg), {"resume": True, "backup": "plain"}, "without --add-classes"),
        ((named(*KNOWN, folder="old"), cfg, weights), {}, "none to add"),
    ]:
        with pytest.raises(DarknetError, match=message):
            train(*arguments, **SHORT, **options)
