"""End-to-end, lower precisions and older opsets, and our ONNX files as a MODEL."""

import json
import logging
import os
import pickle
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import ROOT, SHAPES, SHAPES_PICTURE, graph_of, random_network, run_python, slow
from onnxscript import ir

from pydarknet import Classifier, DarknetError, Detector, Network, evaluate
from pydarknet.export.convert import convert
from pydarknet.export.opsets import lowered
from pydarknet.zoo.architecture import Architecture
from pydarknet.zoo.new import new_cfg

PICTURE = cv2.imread(str(SHAPES_PICTURE))
SIZES = [(768, 576), (333, 777), (2500, 401), (97, 61), (416, 416), (1, 1), (3000, 1)]
CLASSIFIER = "[conv] filters=8 size=3 activation=mish [conv] filters=5 [avgpool] [softmax]"


def assert_alike(boxes, scores, class_ids, found):
    assert class_ids.tolist() == found.class_ids.tolist()
    np.testing.assert_allclose(scores, found.scores, atol=0.002)
    np.testing.assert_allclose(boxes, found.boxes, atol=0.5)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    convert(SHAPES, None, folder / "plain.onnx", dynamic_size=True)
    convert(SHAPES, None, folder / "whole.onnx", end_to_end=True, letterbox=True, thresh=0.5)
    return folder


@pytest.mark.parametrize(
    ("name", "letterbox"),
    [
        *(("yolov4-tiny", False), slow("yolov4-tiny", True)),
        *(slow("yolo-fastest-1.1", False), slow("yolo-fastest-1.1", True)),
        *(slow("yoloface-500k-v2", False), slow("yoloface-500k-v2", True)),
    ],
)
def test_end_to_end_gives_the_detectors_results(name, letterbox, shared):
    model = [shared / f"models/{name}.{kind}" for kind in ("cfg", "weights")]
    convert(*model, "a.onnx", end_to_end=True, letterbox=letterbox, opset=13 if letterbox else 18)
    onnx.checker.check_model("a.onnx", full_check=True)
    session = onnxruntime.InferenceSession("a.onnx")
    detector = Detector.load(*model, letterbox=letterbox, brief=True)
    photos = [cv2.imread(str(path)) for path in sorted((shared / "data/photos").glob("*.jpg"))]
    photos += [cv2.imread(str(path)) for path in sorted(shared.glob("data/coco/*/*.jpg"))[:20]]
    images = [*photos, *map(cv2.resize, photos, SIZES), np.zeros((300, 500, 3), np.uint8)]
    counts = []
    for image in images:
        found = detector(image)
        outputs = session.run(["boxes", "scores", "class_ids"], {"image": image[..., ::-1].copy()})
        assert_alike(*outputs, found)
        counts.append(len(found))
    assert sum(counts) > 5 and counts[-1] == 0


@pytest.mark.parametrize("kind", ["default", "greedynms", "diounms beta_nms=0.3"])
def test_each_kind_of_nms_among_many_boxes(kind):
    head = f"[yolo] classes=2 num=2 anchors=20,30,40,25 nms_kind={kind}"
    graph = graph_of(f"[conv] filters=14 size=4 stride=4 activation=linear {head}")
    random_network(graph).save("a.pt")
    convert("a.pt", None, "a.onnx", end_to_end=True, thresh=0.05)
    found = Detector.load("a.pt", thresh=0.05)(PICTURE)
    outputs = onnxruntime.InferenceSession("a.onnx").run(None, {"image": PICTURE[..., ::-1].copy()})
    assert 10 < len(found) < len(Detector.load("a.pt", thresh=0.05, nms=1)(PICTURE))
    assert_alike(*outputs, found)


@pytest.mark.slow
def test_older_opsets():
    Path("a.cfg").write_text(
        new_cfg("yolov4-tiny", Architecture(attention="cbam", activation="mish"), size=64)
    )
    Network.load("a.cfg").save("a.pt")
    convert("a.pt", None, "new.onnx", dynamic_size=True)
    feed = {"images": torch.rand(2, 3, 96, 64).numpy()}
    expected = onnxruntime.InferenceSession("new.onnx").run(None, feed)
    for opset in range(13, 18):
        old = lowered(ir.load("new.onnx"), opset)
        onnx.checker.check_model(old, full_check=True)
        assert [each.version for each in old.opset_import] == [opset]
        results = onnxruntime.InferenceSession(old.SerializeToString()).run(None, feed)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_int8_is_nearly_as_accurate(tiny, shared):
    convert(*tiny, "a.onnx", precision="int8", calibration=shared / "data/coco/calibration")
    data = shared / "data/coco/coco.data"
    assert evaluate(data, "a.onnx").map > evaluate(data, *tiny).map - 0.015


def test_int8_is_small_and_finds_the_same_objects(tiny, shared, dog):
    handlers = list(logging.root.handlers)
    convert(*tiny, "a.onnx", precision="int8", calibration=shared / "data/coco/calibration")
    assert os.path.getsize("a.onnx") < 8e6 and logging.root.handlers == handlers
    found = Detector.load("a.onnx")(dog)
    assert found.summary() == Detector.load(*tiny, brief=True)(dog).summary()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "as-run.onnx"
    onnxruntime.InferenceSession("a.onnx", options)
    kinds = [node.op_type for node in onnx.load("as-run.onnx").graph.node]
    assert kinds.count("QLinearConv") == 21 - 3 - 2  # All but the first three and the heads'.


@pytest.mark.parametrize("end_to_end", [slow(False), True])
def test_fp16_is_half_the_size_and_keeps_its_boxes(tiny, dog, end_to_end):
    convert(*tiny, "a.onnx", precision="fp16", end_to_end=end_to_end, opset=13)
    onnx.checker.check_model("a.onnx", full_check=True)
    assert os.path.getsize("a.onnx") < 0.55 * os.path.getsize(tiny[1])
    found = Detector.load("a.onnx")(dog)
    exact = Detector.load(*tiny, brief=True)(dog)
    assert found.names == exact.names
    np.testing.assert_allclose(found.boxes, exact.boxes, atol=0.5)
    # fp16 rounds each of 19 layers' weights and maps by up to 2**-11.
    np.testing.assert_allclose(found.scores, exact.scores, rtol=19 * 2**-11)


def test_opencv_loads_the_plain_export(tiny, dog):
    convert(*tiny, "a.onnx")
    blob = cv2.dnn.blobFromImage(cv2.imread(str(dog)), 1 / 255, (416, 416), swapRB=True)
    net = cv2.dnn.readNetFromONNX("a.onnx")
    net.setInput(blob)
    (expected,) = onnxruntime.InferenceSession("a.onnx").run(["scores"], {"images": blob})
    np.testing.assert_allclose(net.forward("scores"), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "whole"])
def test_as_a_model(name, exports, shapes_data, cli):
    path = exports / f"{name}.onnx"
    options = {"letterbox": True, "thresh": 0.5} if name == "whole" else {}
    ours = Detector.load(SHAPES, **options)
    theirs = Detector.load(path)
    assert theirs.names == ours.names and theirs.thresh == ours.thresh
    for call in ({}, {"thresh": 0.001}, {"thresh": 0.01, "nms": 0.9, "classes": ["square"]}):
        found = theirs(PICTURE, **call)
        assert_alike(found.boxes, found.scores, found.class_ids, ours(PICTURE, **call))
    assert pickle.loads(pickle.dumps(theirs))(PICTURE).names == ours(PICTURE).names

    assert ours(PICTURE).summary() in cli("detect", path, SHAPES_PICTURE, "--no-save").out
    report = json.loads(cli("map", shapes_data, path, "--json", "-").out)
    expected = evaluate(shapes_data, ours)
    assert report["map"] == pytest.approx(expected.map, abs=1e-4)
    assert report["detections"] == expected.detections
    assert "ONNX" in cli("benchmark", path, "--runs", 1).out


def test_another_size(exports):
    found = Detector.load(exports / "plain.onnx", size=256)(PICTURE)
    assert_alike(
        found.boxes, found.scores, found.class_ids, Detector.load(SHAPES, size=256)(PICTURE)
    )
    with pytest.raises(DarknetError, match="was exported for 192x128"):
        Detector.load(exports / "whole.onnx", size=256)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_classifier(end_to_end, cli):
    random_network(graph_of(CLASSIFIER)).save("a.pt")
    convert("a.pt", None, "a.onnx", end_to_end=end_to_end, opset=13)
    for image in (PICTURE, PICTURE[:, :101]):
        ours, theirs = (next(Classifier.load(x).probabilities([image])) for x in ("a.pt", "a.onnx"))
        np.testing.assert_allclose(theirs, ours, atol=1e-5)
    assert (
        cli("classify", "a.onnx", SHAPES_PICTURE).out == cli("classify", "a.pt", SHAPES_PICTURE).out
    )
    assert "ONNX" in cli("benchmark", "a.onnx", "--runs", 1).out


def test_other_files_are_refused_as_what_they_are(exports, cli, shapes_data):
    model = onnx.load(exports / "plain.onnx")
    model.ClearField("metadata_props")
    model.doc_string = " " * 5_000_000
    onnx.save(model, "other.onnx")
    Path("other.bin").write_bytes(Path("other.onnx").read_bytes())
    Path("page.onnx").write_text("<html>")
    Path("holed.onnx").write_bytes((exports / "plain.onnx").read_bytes()[5000:])
    for arguments, message in [
        (["detect", "other.onnx", SHAPES_PICTURE], "another tool's ONNX file"),
        (["detect", "other.bin", "other.bin", SHAPES_PICTURE], "is an ONNX file"),
        (["detect", "page.onnx", SHAPES_PICTURE], "an HTML page"),
        (["detect", "holed.onnx", SHAPES_PICTURE], "cannot load holed.onnx"),
        (
            ["detect", exports / "plain.onnx", SHAPES_PICTURE, "--precision", "bf16"],
            "exported with",
        ),
        (["detect", exports / "whole.onnx", SHAPES_PICTURE, "--stretch"], "its own resize"),
        (["train", shapes_data, exports / "plain.onnx"], "is an ONNX file"),
        (["convert", exports / "plain.onnx", "a.pt"], "is an ONNX file"),
        (["convert", SHAPES, "a.onnx", "--opset", 12], "from 13 to 18"),
        (["convert", SHAPES, "a.onnx", "--precision", "int8"], "--calibration"),
        (["convert", SHAPES, "a.onnx", "--thresh", 0.5], "Only an --end-to-end"),
        (["convert", SHAPES, "a.pt", "--end-to-end"], "--end-to-end is for .onnx"),
    ]:
        assert message in cli(*arguments, status=1).err


def test_the_example_needs_no_torch(exports):
    script = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "
    script += "runpy.run_path(sys.argv[0])"
    example = ROOT / "examples/run_onnx.py"
    printed = run_python("-c", script, example, SHAPES_PICTURE, exports / "whole.onnx").stdout
    found = Detector.load(SHAPES, letterbox=True, thresh=0.5)(PICTURE)
    expected = [[each.name, f"{each.score:.0%}"] for each in found]
    assert [line.split()[:2] for line in printed.splitlines()] == expected
