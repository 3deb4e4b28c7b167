"""The stand-ins for OpenCV 4's importer, darknet.py and Darknet's command lines."""

import io
import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import REFERENCE, SHAPES, SHAPES_PICTURE, copy_folder

from pydarknet import DarknetError, darknet, dnn


@pytest.fixture(scope="module")
def opencv(shared):
    return np.load(REFERENCE / "opencv/yolov4-tiny.npz")


def test_layer_names(tiny):
    net = dnn.readNetFromDarknet(*tiny)
    expected = json.loads((REFERENCE / "opencv/yolov4-tiny.json").read_text())
    assert net.getLayerNames() == tuple(expected["layer_names"])
    assert net.getUnconnectedOutLayersNames() == tuple(expected["unconnected_out_layers_names"])
    assert net.getUnconnectedOutLayers().tolist() == expected["unconnected_out_layers"]
    assert (net.getLayerId("yolo_30"), net.getLayerId("none"), net.getLayer(78).type) == (
        66,
        -1,
        "Region",
    )


def test_forward(tiny, dog, opencv):
    net = dnn.readNetFromDarknet(*tiny)
    photos = [cv2.imread(str(dog.with_stem(n))) for n in ("dog", "person")]
    for kind, images, size in [("single", photos[:1], (416, 416)), ("batch", photos, (320, 256))]:
        net.setInput(dnn.blobFromImages(images, 1 / 255, size, swapRB=True))
        names = net.getUnconnectedOutLayersNames()
        outputs = net.forward(names)
        for name, output in zip(names, outputs, strict=True):
            np.testing.assert_allclose(
                output, opencv[f"{kind}_{name}"], atol=1e-4, rtol=0, strict=True
            )
    assert isinstance(outputs, tuple) and net.getPerfProfile()[0] > 0
    # Both are asked anew, since a set of outputs is tuned for the first size that it meets.
    np.testing.assert_array_equal(net.forward(), net.forward(names)[-1])
    assert net.forward("leaky_1").shape == (2, 32, 128, 160)


def test_detection_model(tiny, dog, opencv):
    model = dnn.DetectionModel(*tiny[::-1])
    model.setInputSize(416, 416).setInputScale(1 / 255).setInputSwapRB(True)
    found = model.detect(cv2.imread(str(dog)), 0.25, 0.45)
    for ours, key in zip(found, ["class_ids", "scores", "boxes"], strict=True):
        np.testing.assert_allclose(ours, opencv[f"model_{key}"], atol=1e-4, strict=True)
    assert model.detect(cv2.imread(str(dog)), 0.999) == ((), (), ())


def test_ways_to_read(shapes):
    cfg, weights = map(str, shapes)
    text = np.fromfile(cfg, np.uint8)
    data = Path(weights).read_bytes()
    nets = [
        dnn.readNet(cfg, weights),
        dnn.readNet(weights, config=cfg),
        dnn.readNet("darknet", data, text),
        dnn.readNet(framework="darknet", bufferModel=data, bufferConfig=text),
        dnn.readNetFromDarknet(text, data),
        dnn.readNetFromDarknet(cfgFile=cfg, darknetModel=weights),
    ]
    blob = dnn.blobFromImage(cv2.imread(str(SHAPES_PICTURE)), 1, (96, 64))
    for net in nets:
        net.setPreferableBackend(dnn.DNN_BACKEND_OPENCV)
        net.setPreferableTarget(dnn.DNN_TARGET_CPU)
        net.setInput(blob, scalefactor=1 / 255)
    assert all(np.array_equal(net.forward(), nets[0].forward()) for net in nets)
    with pytest.raises(DarknetError, match="Did you mean yolo_7"):
        nets[0].forward("yolo7")


def test_install_leaves_other_formats_to_opencv(shapes, cli, monkeypatch):
    for name in ("readNet", "readNetFromDarknet", "DetectionModel"):
        monkeypatch.setattr(cv2.dnn, name, None, raising=False)
    monkeypatch.setattr(cv2, "dnn_DetectionModel", None)
    dnn.install()
    net = cv2.dnn.readNetFromDarknet(*shapes)
    model = cv2.dnn_DetectionModel(net)
    assert isinstance(net, dnn.Net) and isinstance(model, cv2.dnn.DetectionModel)
    model.setInputParams(1 / 255, swapRB=True)
    assert set(model.detect(cv2.imread(str(SHAPES_PICTURE)), 0.5, 0.4)[0]) == {0, 1, 2}
    with pytest.raises(cv2.error, match=r"(?i)onnx"):
        cv2.dnn.readNet("absent.onnx")


def test_darknet_py_script(tiny, shared, dog, capsys):
    network, names, colors = darknet.load_network(tiny[0], shared / "data/coco/coco.data", tiny[1])
    assert (darknet.network_width(network), darknet.network_height(network)) == (416, 416)
    pixels = cv2.imread(str(dog))[..., ::-1].copy()
    image = darknet.make_image(768, 576, 3)
    darknet.copy_image_from_bytes(image, pixels.tobytes())
    found = darknet.detect_image(network, names, image, thresh=0.5)
    darknet.free_image(image)
    assert [entry[:2] for entry in found] == [
        ("bicycle", "60.37"),
        ("truck", "78.71"),
        ("dog", "83.73"),
    ]
    assert darknet.bbox2points(found[-1][2]) == (137, 206, 318, 538)
    assert (
        darknet.draw_boxes(found, pixels, colors) is pixels
        and tuple(pixels[400, 137]) == colors["dog"]
    )
    darknet.print_detections(found)
    assert "dog: 83.73%" in capsys.readouterr().out


def test_older_darknet_py_script(tiny, shared, dog):
    network = darknet.load_net_custom(*map(bytes, tiny), 0, 1)
    meta = darknet.load_meta(bytes(shared / "data/coco/coco.data"))
    image = darknet.load_image(bytes(dog), 0, 0)
    count = darknet.pointer(darknet.c_int(0))
    assert len(darknet.predict_image(network, image)) == 255 * 26 * 26
    boxes = darknet.get_network_boxes(network, image.w, image.h, 0.5, 0.5, None, 0, count, 0)
    darknet.do_nms_sort(boxes, count[0], meta.classes, 0.45)
    found = {
        meta.names[i]: (round(float(boxes[j].prob[i]), 4), round(boxes[j].bbox.w))
        for j in range(count[0])
        for i in range(meta.classes)
        if boxes[j].prob[i] > 0
    }
    assert found[b"dog"] == (0.8373, 181) and set(found) == {b"dog", b"truck", b"bicycle"}


def test_flops_are_near_opencvs(tiny):
    """OpenCV 4.14 gives 7.016e9. It also counts activations and biases, which Darknet does not."""
    net = dnn.readNetFromDarknet(*tiny)
    assert net.getFLOPS((1, 3, 416, 416)) == pytest.approx(7.016e9, rel=0.02)
    assert net.getFLOPS([[2, 3, 832, 416]]) == 4 * net.getFLOPS((1, 3, 416, 416))


def test_console_output_is_darknets(cli, tiny, shared, monkeypatch):
    copy_folder(shared / "data/photos", "photos")
    expected = (REFERENCE / "detections/yolov4-tiny.ext_output.txt").read_text()
    paths = re.findall(r"(photos/.*): Predicted", expected)
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n".join(paths)))
    flags = "-dont_show", "-ext_output", "-out", "a.json"
    printed = cli("detector", "test", shared / "data/coco/coco.data", *tiny, *flags).out
    ours, theirs = (re.sub(r"in [\d.]+ milli", "", text).strip() for text in (printed, expected))
    assert ours == theirs
    assert [frame["filename"] for frame in json.loads(Path("a.json").read_text())] == paths


def test_map_lines_are_darknets(cli, tiny, shared):
    printed = cli("detector", "map", shared / "data/coco/coco.data", *tiny).out
    assert (
        "TP = 350, FP = 203, FN = 548" in printed
        and "class_id = 0, name = person, ap = " in printed
    )
    assert " mean average precision (mAP@0.50) = 0.442" in printed


def test_save_labels_spares_ground_truth(cli, shapes, shapes_data):
    before = Path("set/valid/0.txt").read_text()
    command = (
        "detector",
        "test",
        shapes_data,
        *shapes,
        "set/valid/0.jpg",
        "-dont_show",
        "-save_labels",
    )
    assert "0.txt" in cli(*command, status=1).err
    assert Path("set/valid/0.txt").read_text() == before
    cli(*command, "-overwrite")
    assert len(np.loadtxt("set/valid/0.txt")) == before.count("\n")


def test_flag_without_an_equivalent_is_named(cli):
    assert "-mjpeg_port" in cli("detector", "train", "a", SHAPES, "-mjpeg_port", 8090, status=1).err
