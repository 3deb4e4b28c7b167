"""Data sets as people receive them."""

import json
import os
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import writers
from conftest import (
    RESAVED,
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    SMALL,
    copy_folder,
    dataset_of,
    samples_of,
)
from writers import NAMES, put, voc_text

from pydarknet import DarknetError, evaluate
from pydarknet.data.formats import reader_for
from pydarknet.media import images

BOX = [0, 120, 80, 240, 160]
LABEL = [[0, 0.375, 0.375, 0.25, 0.25]]


@pytest.fixture
def splits(shapes_data):
    return writers.read_shapes(shapes_data.parent)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_holds(data, splits):
    dataset = dataset_of(data)
    assert dataset.names == NAMES and list(dataset.splits) == list(splits)
    for split, pictures in splits.items():
        ours = {}
        for sample in dataset.require(split):
            centres = sample.labels[:, 1:3]
            sides = sample.labels[:, 3:]
            corners = np.c_[centres - sides / 2, centres + sides / 2] * writers.SIZE
            rows = np.c_[sample.labels[:, 0], corners].astype(float).round(3)
            ours[sample.path.read_bytes()] = sorted(rows.tolist())
        assert ours == {path.read_bytes(): sorted(boxes) for path, boxes in pictures.items()}


@pytest.mark.parametrize("write", writers.WRITERS)
def test_every_format_gives_the_same_boxes_and_map(write, splits, shapes_data, cli):
    data = write(splits)
    before = contents("out")
    assert_holds(data, splits)
    expected = evaluate(shapes_data, SHAPES, size="96x64")
    report = evaluate(data, SHAPES, size="96x64")
    assert 0 < report.map == pytest.approx(expected.map, abs=1e-6) and report.map < 1

    counts = json.loads(cli("check", data, "--json", "-").out)
    assert (counts["names"], counts["problems"]) == (NAMES, [])
    assert counts["splits"]["train"]["images"] == 24
    assert counts["splits"]["valid"]["boxes"] == report.truths
    cli("train", data, SMALL, "--iterations", 1)
    cli("anchors", data)
    cli("new", "yolov4-tiny", "a.cfg", "--data", data)
    cli("valid", data, SHAPES, "--format", "voc")
    assert contents("out") == before and not os.path.exists("ran")


@pytest.mark.parametrize("form", sorted(RESAVED.keys() - {"tabs and spaces"}))
@pytest.mark.parametrize(
    "write", [writers.ultralytics, writers.roboflow_yaml, writers.coco, writers.devkit]
)
def test_resaved(write, form, splits):
    data = write(splits)
    for path in Path("out").rglob("*.*"):
        if path.suffix != ".jpg":
            path.write_bytes(RESAVED[form](path.read_text()).encode())
    assert_holds(data, splits)


def test_the_raccoons_train_as_cloned(cli, shared, tiny):
    data = shared / "data/raccoon"
    flags = "--iterations", 2, "--batch", 2, "--size", 64
    log = cli("train", data, ROOT / "cfg/yolov4-tiny.cfg", tiny[1], *flags).err
    assert log.count("held out") == 1 and "Training on 160 images" in log
    counts = json.loads(cli("check", data, "--json", "-").out)
    boxes = sum(path.read_text().count("<bndbox>") for path in data.glob("annotations/*.xml"))
    assert counts["names"] == ["raccoon"]
    assert sum(split["boxes"] for split in counts["splits"].values()) == boxes


def test_held_out_fifth_goes_by_content():
    def add(numbers, prefix=""):
        for number in numbers:
            put(f"all/{prefix}{number}.txt", "0 .5 .5 .5 .5")
            cv2.imwrite(f"all/{prefix}{number}.png", np.full((4, 4), number, np.uint8))

    def held_out():
        return {sample.path.stem for sample in samples_of("all", "valid")}

    add(range(100))
    first = held_out()
    assert 10 < len(first) < 30 and len(samples_of("all", "train")) == 100 - len(first)
    add(range(100), prefix="copy")
    assert held_out() == first | {f"copy{name}" for name in first}
    add(range(100, 200))
    assert {name for name in held_out() if name.isdigit() and int(name) < 100} == first


def test_a_split_that_was_not_exported_is_not_taken_from_another(splits):
    dataset = dataset_of(writers.roboflow_yaml({"train": splits["train"]}))
    assert dataset.holds_out and list(dataset.splits) == ["train", "valid"]
    assert len(dataset.require("train")) + len(dataset.require("valid")) == 24


def test_splits_by_name(splits, cli):
    data = writers.darknet_folder(splits)
    assert "no test images" in cli("map", data, SHAPES, "--split", "test", status=1).err
    copy_folder("out/valid", "out/test", "0.*")
    counts = [evaluate(data, SHAPES, split=x).images for x in (None, "train", "test", "all")]
    assert counts == [8, 24, 7, 39]


def test_folder_that_can_be_read_in_two_ways(splits, cli):
    writers.label_img(splits)
    writers.darknet_folder(splits)
    message = cli("check", "out", status=1).err
    assert "2 ways" in message and "voc:out, for Pascal VOC" in message and "darknet:out" in message
    for choice in ("voc:out", "darknet:out"):
        assert_holds(choice, splits)


@pytest.mark.parametrize("name", ["classes.txt", "_darknet.labels", "mine.names"])
def test_names_of_a_folder(name):
    put("all/a.jpg", SHAPES_PICTURE)
    put("all/a.txt", "1 .5 .5 .5 .5")
    put(f"all/{name}", "cat\ndog")
    assert dataset_of("all").names == ["cat", "dog"]


def voc_sample(text):
    put("all/images/a.jpg", SHAPES_PICTURE)
    put("all/annotations/a.xml", text)
    (sample,) = samples_of("all", "all")
    return sample


@pytest.mark.parametrize(
    ("box", "size"),
    [
        (BOX, (0, 0)),
        (BOX, (500, 375)),
        ([0, 60, 40, 120, 80], (240, 160)),
        ([0, 480, 320, 960, 640], (1920, 1280)),
        ([0, 240, 160, 120, 80], (480, 320)),
    ],
    ids=["zero", "wrong", "enlarged since", "shrunk since", "drawn backwards"],
)
def test_voc_sizes(box, size):
    assert voc_sample(voc_text([box], size)).labels.tolist() == LABEL


def test_voc_difficult_objects_count_neither_way():
    sample = voc_sample(voc_text([BOX], difficult=1))
    assert (sample.labels.tolist(), sample.difficult.tolist()) == ([], LABEL)


def test_voc_in_a_declared_encoding():
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>' + voc_text([BOX], names=["café & <b>"])
    voc_sample(text.encode("latin-1"))
    assert dataset_of("all").names == ["café & <b>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY x "y"><!ENTITY z "&x;&x;">]>' + voc_text([]), "declares an entity"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "other.txt">]>' + voc_text([]), "declares an entity"),
        (voc_text([BOX])[:-30], r"a\.xml:\d: this is not UTF-8 XML"),
        (voc_text([[0, "1,5", 2, 3, 4]]), "object 1 needs a name, and a bndbox"),
        (voc_text([]) + " " * 20_000_000, "past the limit"),
    ],
    ids=["entities", "outside file", "cut", "comma", "large"],
)
def test_xml_that_is_refused(text, message):
    with pytest.raises(DarknetError, match=message):
        voc_sample(text)


def exploding():
    levels = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(30))
    return "\n".join(["a0: &a0 [x]", *levels, "names: *a30"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (exploding(), "values with aliases is past the limit"),
        ("names: " + "[" * 50_000, "nested too deeply|not YAML"),
        ("#" * 1_000_001, "bytes is past the limit"),
        ("names: [a, b]\nnc: 3", "2 names, but nc: 3"),
        ("names: {0: a, 2: b}", "numbered 0 to 1"),
        ("names: [a\nnc: 1", r"data\.yaml:\d: this is not YAML"),
        ("names: !!python/object/apply:os.mkdir [[ran]]", "one piece of text"),
    ],
    ids=["aliases", "deep", "large", "count", "gap", "syntax", "code"],
)
def test_yaml_that_is_refused(text, message):
    put("data.yaml", f"train: images\n{text}")
    with pytest.raises(DarknetError, match=message):
        assert reader_for("data.yaml").names()
    assert os.listdir() == ["data.yaml"]


def test_yaml_names_stay_text():
    put("data.yaml", "train: images\nnames: [no, 1.10, 007, null cell, '1e3', 猫]")
    assert reader_for("data.yaml").names() == ["no", "1.10", "007", "null cell", "1e3", "猫"]


def coco_file(change):
    put("all/a.jpg", SHAPES_PICTURE)
    put("all/b.jpg", SHAPES_PICTURE)
    document = writers.coco_document({Path("a.jpg"): [BOX], Path("b.jpg"): []})
    change(document)
    put("all/set.json", json.dumps(document))
    return samples_of("all/set.json", "all")


def test_coco_images_in_a_folder_of_any_name():
    put("all/my photos/a.jpg", SHAPES_PICTURE)
    put("all/labels.json", json.dumps(writers.coco_document({Path("a.jpg"): [BOX]})))
    assert samples_of("all", "all")[0].labels.tolist() == LABEL


def test_coco_crowds_and_empty_images():
    def add_crowd(document):
        document["annotations"].append(document["annotations"][0] | {"iscrowd": 1, "id": 2})

    first, second = coco_file(add_crowd)
    assert first.labels.tolist() == first.crowds.tolist() == LABEL and not len(second.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["annotations"][0].update(image_id=1), "annotation 1: its image_id"),
        (lambda d: d["annotations"][0].update(category_id=1), "annotation 1: its category_id"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2]), "annotation 1: its bbox"),
        (lambda d: d["images"][1].update(id=500), "two images have one id"),
        (lambda d: d["images"][1].pop("file_name"), "an entry has no 'file_name'"),
        (lambda d: d["images"][1].update(file_name="gone.jpg"), r"gone\.jpg"),
        (lambda d: d["categories"][0].update(name=None), "category 90 has no name"),
        (lambda d: d.pop("images"), "not COCO JSON"),
    ],
)
def test_coco_that_is_refused(change, message):
    with pytest.raises(DarknetError, match=message):
        coco_file(change)


def test_unchanged_images_are_not_decoded_again(shapes_data, monkeypatch):
    samples_of(shapes_data, "train")
    decoded = []
    decode = images.decode
    monkeypatch.setattr(images, "decode", lambda *a, **k: decoded.append(a[1]) or decode(*a, **k))
    Path("set/train/5.jpg").write_text("broken")
    with pytest.raises(DarknetError, match=r"5\.jpg"):
        samples_of(shapes_data, "train")
    assert [path.name for path in decoded] == ["5.jpg"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[::-1]])
def test_a_damaged_record_of_checked_images_is_ignored(shapes_data, monkeypatch, damage):
    monkeypatch.setenv("PYDARKNET_CACHE", "cache")
    before = [(x.path, x.size, x.digest) for x in samples_of(shapes_data, "train")]
    (entry,) = Path("cache/images").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [(x.path, x.size, x.digest) for x in samples_of(shapes_data, "train")] == before


@pytest.mark.parametrize("name", ["cvat-export", "paths-from-another-machine", "polygon-labels"])
def test_data_files_that_have_moved(name, case, cli):
    counts = json.loads(cli(*case(name), "--json", "-").out)
    pictures = len(list(Path().rglob("*.png")))
    assert counts["splits"]["train"]["images"] == counts["splits"]["train"]["boxes"] == pictures


def test_missing_image_is_named_as_written(case, cli):
    printed = cli(*case("missing-image-doubled-path"), status=1).out
    assert "train.txt:2: data/obj/gone.png does not exist" in printed


def test_a_name_alone_is_not_enough_if_two_folders_hold_it():
    put("x/a.jpg", SHAPES_PICTURE)
    put("y/a.jpg", SHAPES_PICTURE.read_bytes() + b"\0")
    put("train.txt", "C:\\old\\a.jpg")
    put("a.data", "train = train.txt")
    with pytest.raises(DarknetError, match=r"could be x.a\.jpg or y.a\.jpg"):
        samples_of("a.data", "train")


def test_polygon_is_its_bounding_box():
    put("all/a.jpg", SHAPES_PICTURE)
    put("all/a.txt", "0 .25 .3 .4 .25 .5 .4 .3 .5")
    assert samples_of("all", "all")[0].labels.tolist() == LABEL


def test_check_names_a_picture_in_two_splits(shapes_data, cli):
    shutil.copy("set/train/3.jpg", "set/valid/renamed.jpg")
    printed = cli("check", shapes_data).out.replace("\\", "/")
    assert re.search(r"both train and valid.*train/3.jpg and .*valid/renamed.jpg", printed)
