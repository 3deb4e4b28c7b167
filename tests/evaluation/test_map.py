"""Accuracy, against Darknet's figures and cases worked out by hand."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from conftest import REFERENCE, SHAPES, slow
from PIL import Image

from pydarknet import Detections, Detector, evaluate
from pydarknet.data.samples import Sample
from pydarknet.evaluation.coco_metrics import annotations_of, coco_metrics
from pydarknet.evaluation.mean_average_precision import MeanAveragePrecision
from pydarknet.runtime.cpu.cpu_backend import CpuBackend

TRUTH = np.float32([[0, 0.2, 0.2, 0.2, 0.2], [0, 0.7, 0.7, 0.2, 0.2]])
FIRST = [10, 10, 30, 30]
SECOND = [60, 60, 80, 80]
NEITHER = [40, 0, 50, 10]


def found(*boxes, classes=None):
    scores = np.linspace(0.9, 0.3, len(boxes))
    ids = np.array(classes or [0] * len(boxes), int)
    return Detections(np.float32(boxes).reshape(-1, 4), scores, ids, ["a", "b"], (100, 100))


def report_of(detections, truth=TRUTH, difficult=None, **settings):
    metric = MeanAveragePrecision(["a", "b"], **settings)
    metric.add(detections, truth, difficult)
    return metric.report()


def reference_case(number, shared):
    case = json.loads((REFERENCE / "map.json").read_text())[number]
    model = [shared / f"models/{case['model']}.{kind}" for kind in ("cfg", "weights")]
    return case, evaluate(
        shared / "data/coco/coco.data", *model, iou=case["iou"], points=case["points"], device="cpu"
    )


@pytest.mark.parametrize("number", [*range(4), slow(4)])
def test_darknets_map(number, shared):
    case, report = reference_case(number, shared)
    assert report.map == pytest.approx(case["map"], abs=0.001)
    assert (report.truths, report.tp, report.fn) == (case["truths"], case["tp"], case["fn"])


@pytest.mark.parametrize("number", range(5))
def test_every_figure_is_darknets_given_its_resize_bug(number, shared, monkeypatch):
    """Darknet blackens the last row for some heights, which moves a few borderline boxes."""
    correct = CpuBackend.resize

    def buggy(backend, images, fits):
        batch = correct(backend, images, fits)
        for image, pixels in zip(batch, images, strict=True):
            last = np.float32(image.shape[1] - 1)
            image[:, -1] *= float(1 - last * (np.float32(len(pixels) - 1) / last) % 1)
        return batch

    monkeypatch.setattr(CpuBackend, "resize", buggy)
    case, report = reference_case(number, shared)
    assert [each.ap for each in report.classes] == pytest.approx(case["ap"], abs=0.001)
    assert (report.tp, report.fp) == (case["tp"], case["fp"])
    assert report.detections == pytest.approx(case["detections"], abs=2)


def test_by_hand():
    report = report_of(found(FIRST, FIRST, NEITHER, SECOND))
    assert report.classes[0].ap == (1 + 2 / 4) / 2 and report.map == 0.375
    assert (report.tp, report.fp, report.fn, report.absent) == (2, 2, 0, ["b"])
    assert report.best_f1 == pytest.approx(2 / 3) and report.best_thresh == pytest.approx(0.7)
    eleven = report_of(found(FIRST, FIRST, NEITHER, SECOND), points=11)
    assert eleven.classes[0].ap == pytest.approx((6 + 5 / 2) / 11)


def test_nothing_found_or_nothing_there():
    assert (report_of(found()).map, report_of(found()).fn) == (0, 2)
    assert report_of(found(FIRST), TRUTH[:0]).fp == 1


def test_difficult_boxes_count_neither_way():
    report = report_of(found(SECOND, FIRST), TRUTH[:1], difficult=TRUTH[1:])
    assert (report.classes[0].ap, report.fp, report.detections) == (1, 0, 1)


def test_difficult_list(shapes_data):
    plain = evaluate(shapes_data, SHAPES)
    Path("set/valid").rename("set/hard")
    os.mkdir("set/valid")
    for path in Path("set/hard").iterdir():
        data = path.read_bytes()
        Path("set/valid", path.name).write_bytes(
            data.partition(b"\n")[2] if path.suffix == ".txt" else data
        )
    shapes_data.write_text(shapes_data.read_text() + "difficult = hard\n")
    report = evaluate(shapes_data, SHAPES)
    assert (report.truths, report.tp) == (plain.truths - plain.images, plain.tp - plain.images)
    assert report.fp <= plain.fp


def test_confusion():
    report = report_of(found(FIRST, NEITHER, classes=[1, 0]))
    assert report.confusion == {(0, 1): 1, (-1, 0): 1, (0, -1): 1}


def test_coco_metrics():
    truth = annotations_of([Sample(Path("a.jpg"), TRUTH, size=(100, 100))], [7], [1, 2])
    results = [
        {"image_id": 7, "category_id": 1, "bbox": [10, 10, 20, 20], "score": 0.9},
        {"image_id": 7, "category_id": 1, "bbox": [60, 60, 20, 12.4], "score": 0.3},  # IoU 0.62
    ]
    figures = coco_metrics(truth, results, [7], [1, 2])
    assert figures["ap50"] == pytest.approx(1) and figures["ap75"] == pytest.approx(51 / 101)
    assert figures["ap"] == figures["ap_small"] == pytest.approx(0.3 + 0.7 * 51 / 101)
    assert figures["ap_large"] == -1


def test_command(cli, shapes_data):
    Path("set/shapes.names").write_text("$\\frac{$\n[red]\n_x")
    flags = "--json", "a.json", "--plots", "plots", "--coco", "--results", "coco.json"
    printed = cli("map", shapes_data, SHAPES, *flags).out
    figures = json.loads(Path("a.json").read_text())
    assert figures["map"] > 0.95 and figures["coco"]["ap50"] > 0.95
    assert f"{figures['map']:.2%}" in printed and "[red]" in printed
    assert len(json.loads(Path("coco.json").read_text())) == figures["detections"]
    assert all(
        Image.open(f"plots/{name}.png").width > 400 for name in ("confusion", "precision_recall")
    )
    cli("map", shapes_data, SHAPES, "--json", "set/shapes.names", status=1)


def test_a_detector_keeps_its_threshold(shapes_data):
    detector = Detector.load(SHAPES, thresh=0.9)
    assert evaluate(shapes_data, detector).detections == evaluate(shapes_data, SHAPES).detections
    assert detector.thresh == 0.9


def test_classes_in_another_order(shapes_data):
    before = evaluate(shapes_data, SHAPES)
    Path("set/shapes.names").write_text("circle\ntriangle\nsquare")
    for path in Path("set/valid").glob("*.txt"):
        labels = np.loadtxt(path, ndmin=2)
        labels[:, 0] = np.take([0, 2, 1], labels[:, 0].astype(int))
        np.savetxt(path, labels)
    after = evaluate(shapes_data, SHAPES)
    assert [each.name for each in after.classes] == ["circle", "triangle", "square"]
    assert {x.name: x.figures() for x in after.classes} == {
        x.name: x.figures() for x in before.classes
    }
    assert after.map == before.map > 0.95


def test_results_for_the_coco_server(cli, tiny, dog):
    Path("COCO_test2014_000000000042.jpg").write_bytes(dog.read_bytes())
    Path("a.data").write_text("valid = .\neval = coco")
    cli("valid", "a.data", *tiny)
    best = json.loads(Path("results/coco_results.json").read_text())[0]
    assert (best["image_id"], best["category_id"]) == (42, 18)
    assert best["bbox"] == pytest.approx([137, 206, 181, 332], abs=0.6)
