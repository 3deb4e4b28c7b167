"""`detect --heatmap`: Grad-CAM against its closed form, and on the objects."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import SHAPES, SHAPES_PICTURE, graph_of, random_network, write_video

from pydarknet import DarknetError, Detector, Network, convert


def inside(found):
    mask = np.zeros(found.size[::-1], bool)
    for left, top, right, bottom in found.clipped().boxes.round().astype(int):
        mask[top:bottom, left:right] = True
    return mask


def closed_form(network, pixels, thresh):
    """Grad-CAM without autograd, for every score above `thresh`.

    The output convolution is 1x1 and linear, so the mean gradient of objectness times class
    probability is, but for a factor, a mix of two of its filters.
    """
    image = torch.from_numpy(pixels[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    heat = np.zeros(pixels.shape[:2])
    for head in network.graph.heads:
        with torch.no_grad():
            features, raw = network.outputs(image, [head.index - 2, head.index - 1])
        filters = network.blocks[head.index - 1].conv.weight.detach().double().numpy()
        filters = filters.reshape(len(head.slots), head.fields, -1)
        logits = raw.double().numpy().reshape(len(head.slots), head.fields, -1)
        chances = 1 / (1 + np.exp(-logits))
        for anchor, number, cell in np.argwhere(chances[:, 4:5] * chances[:, 5:] > thresh):
            fields = [4, 5 + number]
            weights = (1 - chances[anchor, fields, cell]) @ filters[anchor, fields]
            own = np.tensordot(weights, features[0].numpy(), 1).clip(0)
            own = cv2.resize(own, pixels.shape[1::-1])
            heat = np.maximum(heat, own / (own.max() or 1))
    return heat


def test_the_map_is_grad_cam():
    pixels = cv2.resize(cv2.imread(str(SHAPES_PICTURE)), (192, 128))
    detector = Detector(SHAPES, nms=1, brief=True)
    found = detector.with_heatmap(detector(pixels))
    assert len(found) > 4 and found.heatmap.max() == 1
    expected = closed_form(Network.load(SHAPES), pixels, 0.25)
    np.testing.assert_allclose(found.heatmap, expected, atol=1e-3)


def test_each_head_has_its_own_features_even_if_frozen():
    head = "[conv] filters=7 size=1 activation=linear {} [yolo] classes=2 anchors=8,8"
    body = "[conv] filters=8 size=3 stride=2 pad=1 activation=leaky"
    layers = f"{body} {head.format('onlyforward=1')} [route] layers=0 {body} {head.format('')}"
    network = random_network(graph_of(layers))
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    detector = Detector(network, thresh=0, nms=1, brief=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        found = detector.with_heatmap(detector(pixels))
    np.testing.assert_allclose(found.heatmap, closed_form(network, pixels, 0), atol=1e-3)


@pytest.mark.parametrize("letterbox", [False, True])
def test_the_heat_lies_on_what_was_found(letterbox):
    pixels = cv2.imread(str(SHAPES_PICTURE))
    detector = Detector(SHAPES, letterbox=letterbox, size=(192, 256) if letterbox else None)
    found = detector(pixels)
    heat = detector.with_heatmap(found).heatmap
    assert inside(found).mean() < 0.25 < 0.9 < inside(found)[heat > 0.5].mean()
    circle = found[np.array(found.names) == "circle"]
    assert inside(circle)[detector.with_heatmap(circle).heatmap > 0.9].all()
    nothing = detector.with_heatmap(found[:0])
    assert not nothing.heatmap.any() and np.array_equal(nothing.draw(), pixels)


def test_the_heat_lies_on_real_objects(tiny, shared):
    detector = Detector(*tiny, brief=True)
    (found,) = detector.stream(shared / "data/photos/person.jpg", heatmap=True)
    assert inside(found)[found.heatmap > 0.5].mean() > 0.95
    assert all(found.heatmap[inside(found[[n]])].max() > 0.9 for n in range(3))


def test_blurring_hides_the_objects_and_not_the_evidence(detector):
    (plain,) = detector.stream(SHAPES_PICTURE, heatmap=True)
    (hidden,) = detector.stream(SHAPES_PICTURE, heatmap=True, blur=True)
    assert np.array_equal(hidden.heatmap, plain.heatmap)
    assert np.array_equal(hidden.draw(), plain.draw(plain.blurred().pixels()))
    assert not np.array_equal(hidden.draw(), plain.draw())


def test_the_command_draws_on_images_and_video(cli):
    sources = SHAPES_PICTURE, write_video("clip.mp4", 2)
    cli("detect", SHAPES, *sources, "--out", "plain")
    cli("detect", SHAPES, *sources, "--out", "heated", "--heatmap")
    for name in ("shapes.jpg", "clip.mp4"):
        plain, heated = (cv2.VideoCapture(f"{x}/{name}").read()[1] for x in ("plain", "heated"))
        assert 0.02 < (cv2.absdiff(plain, heated).max(2) > 50).mean() < 0.3


def test_where_there_can_be_no_heat_map(cli):
    for option, reason in [("--tile", "takes no --tile"), ("--no-save", "saves none")]:
        assert reason in cli("detect", SHAPES, SHAPES_PICTURE, "--heatmap", option, status=1).err
    assert not Path("predictions").exists()


@pytest.mark.slow
def test_onnx_has_no_gradients():
    convert(SHAPES, "shapes.onnx")
    with pytest.raises(DarknetError, match=r"gradients, which shapes\.onnx cannot"):
        next(Detector("shapes.onnx").stream(SHAPES_PICTURE, heatmap=True))
