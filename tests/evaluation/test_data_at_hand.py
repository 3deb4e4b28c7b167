"""`map` on other classes and on COCO's own files, and the mistakes that it shows."""

import dataclasses
import json
import os
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import SHAPES, SHAPES_PICTURE, dataset_of, samples_of
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pydarknet import DarknetError, evaluate
from pydarknet.evaluation.mean_average_precision import MeanAveragePrecision


def test_a_coco_model_on_people_only(shared, tiny):
    whole = shared / "data/coco/coco.data"
    os.mkdir("valid")
    for sample in samples_of(whole, "valid"):
        Path("valid", sample.path.name).write_bytes(sample.path.read_bytes())
        np.savetxt(f"valid/{sample.path.stem}.txt", sample.labels[sample.labels[:, 0] == 0])
    Path("valid/classes.txt").write_text("Person")
    (ours,) = evaluate(".", *tiny, size=128).classes
    person = evaluate(whole, *tiny, size=128).classes[0]
    assert (ours.ap, ours.truths) == (pytest.approx(person.ap), person.truths)
    assert ours.ap > 0.1


def test_mean_over_the_classes_that_are_present(cli, shapes_data):
    for path in Path("set/valid").glob("*.txt"):
        path.write_text("".join(x for x in path.read_text().splitlines(True) if x[0] != "1"))
    printed = cli("map", shapes_data, SHAPES, "--json", "a.json").out
    figures = json.loads(Path("a.json").read_text())
    assert figures["map_present"] == pytest.approx(figures["map"] * 3 / 2) and figures["map"] > 0.6
    assert f"{figures['map']:.2%}" in printed and f"it is {figures['map_present']:.2%}" in printed


def test_no_class_in_common(shapes_data):
    Path("set/shapes.names").write_text("a\nb\nc\nd")
    with pytest.raises(DarknetError, match="none of the classes"):
        evaluate(shapes_data, SHAPES)


def test_coco_figures_are_pycocotools_on_the_original_file(shared, tiny):
    dataset = dataset_of(shared / "data/coco/coco.data")
    random = np.random.default_rng(0)
    images = []
    annotations = []
    for number, sample in enumerate(dataset.require("valid")[:48]):
        width, height = sample.size
        images.append(
            {"id": 900 - number, "file_name": str(sample.path), "width": width, "height": height}
        )
        for class_id, x, y, w, h in sample.labels.tolist():
            box = [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]
            place = {"image_id": 900 - number, "category_id": 200 - 2 * int(class_id)}
            kind = {
                "area": box[2] * box[3] * random.uniform(0.2, 1),
                "iscrowd": int(random.random() < 0.1),
            }
            annotations.append({"id": len(annotations) + 1, "bbox": box} | place | kind)
    categories = [{"id": 200 - 2 * n, "name": name} for n, name in enumerate(dataset.names)]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    Path("set.json").write_text(json.dumps(document))

    report = evaluate("set.json", *tiny, coco=True, results="results.json")
    truth = COCO("set.json")
    reference = COCOeval(truth, truth.loadRes("results.json"), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert list(report.coco.values()) == reference.stats[:6].tolist()
    assert report.images == 48 and report.coco["ap50"] > 0.35


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def mislabelled(detector):
    """One picture is labelled well. The other has one mistake of each kind."""
    found = detector(SHAPES_PICTURE)
    labels = np.c_[found.class_ids, found.relative]
    wrong = np.vstack([labels[1:], [0, 0.9, 0.9, 0.1, 0.1]])
    wrong[0, 0] = (wrong[0, 0] + 1) % 3
    os.mkdir("valid")
    for name, rows in {"good": labels, "a&amp;b's": wrong}.items():
        Path(f"valid/{name}.jpg").write_bytes(SHAPES_PICTURE.read_bytes())
        np.savetxt(f"valid/{name}.txt", rows)
    Path("valid/classes.txt").write_text("<script>alert(1)</script>\n</table>\n猫", "utf-8")
    Path("a.data").write_text("valid = valid\nnames = valid/classes.txt")
    return found


def test_mistakes(mislabelled, cli):
    cli("map", "a.data", SHAPES, "--mistakes", "look", "--json", "a.json")
    facts = json.loads(Path("look/mistakes.json").read_text())
    counts = [
        [each[key] for key in ("found", "missed", "false", "confused")] for each in facts["images"]
    ]
    assert counts == [[2, 1, 1, 1], [4, 0, 0, 0]]
    assert json.loads(Path("a.json").read_text())["per_image"] == facts["images"]
    (suspect,) = facts["confident_false"]
    assert suspect["box"] == pytest.approx(mislabelled.boxes[0].tolist(), abs=0.01)

    page = Page("look/index.html")
    assert [x["src"] for tag, x in page.tags if tag == "img"] == ["mistake_01.jpg"]
    assert "a&amp;b's.jpg" in page.text and "<script>alert(1)</script>" in page.text
    assert "script" not in dict(page.tags)
    truth, prediction = np.array_split(cv2.imread("look/mistake_01.jpg").astype(int), 2, axis=1)
    inks = {"missed": (40, 220, 255), "false": (230, 110, 255), "confused": (255, 210, 60)}
    for panel, kinds in ((truth, {"missed", "confused"}), (prediction, {"false", "confused"})):
        assert {
            kind for kind, ink in inks.items() if (abs(panel - ink).max(2) < 9).sum() > 900
        } == kinds


def test_five_planted_swaps_lead_the_confused_classes(shapes_data, detector, monkeypatch):
    """They are found whether or not their images are among the worst."""
    monkeypatch.setattr("pydarknet.evaluation.mistakes._MOST_IMAGES", 1)
    planted = set()
    for image in sorted(Path("set/valid").glob("*.jpg"))[:5]:
        labels = np.loadtxt(image.with_suffix(".txt"), ndmin=2)
        nearest = abs(labels[:, 1:] - detector(image).relative[0]).sum(1).argmin()
        own = int(labels[nearest, 0])
        labels[nearest, 0] = swapped = (own + 1) % 3
        np.savetxt(image.with_suffix(".txt"), labels)
        planted.add((image.name, detector.names[own], detector.names[swapped]))
    evaluate(shapes_data, detector, mistakes="look")
    confused = json.loads(Path("look/mistakes.json").read_text())["confused"]
    assert {(Path(x["file"]).name, x["name"], x["label"]) for x in confused[:5]} == planted
    table = Page("look/index.html").text.split("Confused classes")[1]
    for each in confused[:5]:
        assert f"{each['score']:.0%}{each['name']}{each['label']}{each['file']}" in table


@pytest.mark.parametrize(
    ("class_ids", "labelled", "disputed"),
    [([0, 1], [1], [1, -1]), ([0, 1], [0], [-1, -1]), ([0, 1], [1, 0], [-1, -1]), ([0], [], [-1])],
    ids=["the rival is stronger", "it is weaker", "both are labelled", "neither is"],
)
def test_one_box_found_as_two_classes(class_ids, labelled, disputed, detector):
    found = detector(SHAPES_PICTURE)[np.zeros(len(class_ids), int)]
    found = dataclasses.replace(found, class_ids=np.array(class_ids))
    labels = np.array([[x, *found.relative[0]] for x in labelled], np.float32).reshape(-1, 5)
    assert MeanAveragePrecision(detector.names).add(found, labels).disputed.tolist() == disputed


def test_mistakes_replace_only_their_own(mislabelled, cli):
    for _ in range(2):
        cli("map", "a.data", SHAPES, "--mistakes", "look")
    Path("index.html").write_text("mine")
    assert "index.html" in cli("map", "a.data", SHAPES, "--mistakes", ".", status=1).err
    assert Path("index.html").read_text() == "mine"


def test_f1_curve_is_the_f1_at_each_threshold(shapes_data):
    report = evaluate(shapes_data, SHAPES, size="96x64", plots="plots")
    for percent in (10, 50, 90):
        expected = evaluate(shapes_data, SHAPES, size="96x64", thresh=percent / 100).f1
        assert report.f1_curve[percent] == pytest.approx(expected)
    assert sorted(os.listdir("plots")) == ["confusion.png", "f1.png", "precision_recall.png"]
