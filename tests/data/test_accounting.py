"""A reading explains every file that it finds, or says what it cannot."""

import json
import os
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import writers
from conftest import SMALL, dataset_of, samples_of
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import put, voc_text

from pydarknet import DarknetError
from pydarknet.data.formats import pairing, reader_for
from pydarknet.data.formats.splits import splits_among

BOX = [0, 120, 80, 240, 160]
LINE = "0 .5 .5 .2 .2\n"


def pictures(*paths):
    """No two alike."""
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.zeros((320, 480), np.uint8)
        pixels[0, : len(path)] = list(path.encode())
        put(path, cv2.imencode(".png", pixels)[1].tobytes())


@pytest.fixture
def check(cli):
    def run(data, *more, status=0):
        return json.loads(cli("check", data, *more, "--json", "-", status=status).out)

    return run


def images_of(survey):
    return {split: each["images"] for split, each in survey["splits"].items()}


def listed(data, **options):
    splits = dataset_of(data, holds_out=False, **options).splits
    return {split: sorted(x.path.as_posix() for x in each) for split, each in splits.items()}


@pytest.mark.parametrize(
    ("name", "data", "names", "images", "boxes"),
    [
        ("classifier-stray-folder", "data", "cat dog", {"train": 4, "valid": 4}, 8),
        ("classifier-stray-folder", "wrapped", "cat dog", {"train": 4, "valid": 4}, 8),
        ("cvat-voc-subsets", "capitals", "tile", {"train": 2, "valid": 2, "test": 2}, 6),
        ("cvat-voc-subsets", "valid-txt", "tile", {"train": 2, "valid": 2, "test": 2}, 6),
        ("yaml-ignored", "cvat", "tile", {"train": 2, "valid": 2}, 4),
        ("yaml-ignored", "cvat-mixed", "tile", {"train": 2, "valid": 2}, 4),
        ("yaml-ignored", "names-only", "east west", 8, 8),
        ("yaml-ignored", "names-only/data.yaml", "east west", 8, 8),
        ("label-studio-yolo", "data", "tile", 3, 3),
        ("ordinary-refusals", "labelme2voc", "tile", 1, 1),
        ("ordinary-refusals", "six-columns", "tile", 2, 2),
        ("ordinary-refusals", "mixed-paths", "tile", 3, 3),
        ("ordinary-refusals", "capital-folders", "class_0", 2, 2),
    ],
)
def test_exports_of_real_tools(name, data, names, images, boxes, shared, check):
    survey = check(shared / "cases" / name / data)
    counts = images_of(survey)
    assert survey["names"] == names.split() and images in (counts, sum(counts.values()))
    assert sum(split["boxes"] for split in survey["splits"].values()) == boxes


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("coco-fractions/data", "fractions of their images"),
        ("coco-fractions/corners", "would fit as left, top, right and bottom"),
        ("voc-orphan/data", "2.xml has no image of its own"),
    ],
)
def test_problems_of_real_sets(data, cause, shared, check):
    assert cause in check(shared / "cases" / data, status=1)["problems"][0]


@pytest.mark.parametrize("form", ["coco", "voc"])
def test_a_turned_box_is_enclosed(form, shared):
    (sample,) = samples_of(shared / "cases/cvat-rotated-box" / form)
    assert sample.labels[0, 1:] * [96, 64, 96, 64] == pytest.approx([48, 32, 8, 48])


def test_a_box_turned_by_any_angle():
    document = writers.coco_document({Path("a.png"): [BOX]})
    document["annotations"][0]["attributes"] = {"rotation": 30}
    pictures("a.png")
    put("a.json", json.dumps(document))
    corners = cv2.boxPoints(((180, 120), (120, 80), 30))
    (sample,) = samples_of("a.json")
    assert sample.labels[0, 3:] * [480, 320] == pytest.approx(np.ptp(corners, axis=0), abs=1e-3)


FOREIGN = {
    "Open Images CSV": ("boxes.csv", "ImageID,Source,LabelName,Confidence,XMin\n"),
    "CreateML": ("a.createml.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]'),
    "keras-yolo3": ("_annotations.txt", "a.png 10,8,30,24,0\n"),
    "RetinaNet CSV": ("_annotations.csv", "a.png,10,8,30,24,cat\n"),
    "KITTI": ("a.txt", "Car" + " 0.00" * 14),
    "DOTA": ("a.txt", "1 1 9 1 9 9 1 9 ship 0"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_other_formats_are_refused_by_name(name, cli):
    for split in ("train", "valid", "test"):
        pictures(f"set/{split}/a.png")
        put(f"set/{split}/{FOREIGN[name][0]}", FOREIGN[name][1])
    put("classes.cfg", "[net]\nwidth=8\nheight=8\nchannels=3\n[avgpool]\n[softmax]")
    for command in (["check", "set"], ["train", "set", SMALL], ["train", "set", "classes.cfg"]):
        message = cli(*command, status=1).err
        assert name in message and "Export or convert" in message


@pytest.mark.parametrize("data", ["set", "set/export.zip"])
def test_an_archive_is_refused_by_name(data, cli):
    os.mkdir("set")
    zipfile.ZipFile("set/export.zip", "w").close()
    assert "export.zip is a zip archive. Unpack it" in cli("check", data, status=1).err


@pytest.mark.parametrize(
    "paths",
    [
        "train/a.png valid/b.png test/c.png",
        "images/a.png masks/a.png",
        "cat/a.png cat/a.json dog/b.png dog/b.json",
        "docs/a.png " + " ".join(f"pets/{x}/{n}.png" for x in ("cat", "dog") for n in range(5)),
    ],
    ids=["splits", "masks", "unknown labels", "classes further down"],
)
def test_what_remains_is_not_a_classifiers_data(paths):
    pictures(*(f"set/{path}" for path in paths.split()))
    with pytest.raises(DarknetError, match="holds no labels that we know"):
        reader_for("set", classifier=None)


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ("test_tube freight_train", ["freight_train", "test_tube"]),
        ("train/a train/b bus/a bus/b", ["bus", "train"]),
        ("train/test_tube train/train val/test_tube val/train", ["test_tube", "train"]),
        ("download/pets/cat download/pets/dog", ["cat", "dog"]),
    ],
)
def test_class_folders(folders, names):
    pictures(*(f"set/{folder}/a.png" for folder in folders.split()))
    assert reader_for("set", classifier=None).names() == names


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("Train Validation Test", "train valid test"),
        ("train2017 val2017 annotations", "train valid -"),
        ("obj_train_data obj_Validation_data", "train valid"),
        ("seg_train seg_test seg_pred", "train test -"),
        ("train myValSet", "train valid"),
        ("test_tube beaker training_shoe", "- - -"),
        ("contest interval", "- -"),
    ],
)
def test_names_of_splits(names, splits):
    found = splits_among(names.split())
    assert [found.get(name, "-") for name in names.split()] == splits.split()


def test_a_label_in_a_folder_that_all_paths_share():
    pictures("cat_data/dog1.png", "cat_data/x.png")
    put("list.txt", "cat_data/dog1.png\ncat_data/x.png")
    put("labels.txt", "cat\ndog")
    put("a.data", "train=list.txt\nlabels=labels.txt\ntop=1")
    with pytest.raises(DarknetError, match=r"list.txt:2: .* holds none"):
        dataset_of("a.data", classifier=True)


LAYOUTS = {
    "beside": ("{split}/{clip}/{name}.png", "{split}/{clip}/{name}.xml"),
    "two trees": ("JPEGImages/{split}/{clip}/{name}.png", "Annotations/{split}/{clip}/{name}.xml"),
    "two folders": ("{split}/{clip}/shots/{name}.png", "{split}/{clip}/boxes/{name}.xml"),
    "two names": ("{split}/{clip}_images/{name}.png", "{split}/{clip}_annots/{name}.xml"),
}


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(st.sampled_from(["labelled", "background", "orphan"]), min_size=4, max_size=4))
def test_namesakes_keep_their_own_labels(layout, tmp_path_factory, states):
    """Every folder has the same file names, and each XML file's class says where it belongs."""
    top = tmp_path_factory.mktemp("voc")
    expected = {}
    orphans = []
    places = [(split, clip) for split in ("train", "valid") for clip in ("day1", "day2")]
    for (split, clip), state in zip(places, states, strict=True):
        for name, kind in (("0", "labelled"), ("1", state)):
            image, xml = (
                top / x.format(split=split, clip=clip, name=name) for x in LAYOUTS[layout]
            )
            if kind != "orphan":
                pictures(str(image))
                expected[image] = [split + clip] if kind == "labelled" else []
            if kind != "background":
                put(xml, voc_text([BOX], filename=image.name, names=[split + clip]))
            if kind == "orphan":
                orphans.append(str(xml))
    reader = reader_for(top)
    samples = [x for split in reader.splits() for x in reader.samples(split, None, reader.findings)]
    assert {x.path: [reader.names()[int(n)] for n in x.labels[:, 0]] for x in samples} == expected
    assert sorted(problem.split()[0] for problem in reader.findings.problems) == sorted(orphans)


def test_pairing_takes_linear_time(monkeypatch):
    looks = []
    monkeypatch.setattr(pairing.Pairing, "_only", lambda _, path, x: looks.extend(x) or x[0])
    names = {Path(f"clip{n}/frame0.xml"): ["frame0"] for n in range(4000)}
    pairs = pairing.Pairing(names, {path.with_suffix(".jpg"): "frame0" for path in names}).image_of
    assert pairs == {path: path.with_suffix(".jpg") for path in names} and len(looks) == 4000


def test_one_image_has_one_xml_file():
    pictures("set/a.png")
    put("set/a.xml", voc_text([BOX], filename="a.png"))
    put("set/a copy.xml", voc_text([BOX, BOX], filename="a.png"))
    with pytest.raises(DarknetError, match=r"a copy\.xml has no image of its own"):
        dataset_of("set")


def test_lists_divide_a_folder_of_darknet_labels():
    pictures("set/obj/a.png", "set/obj/b.png", "set/obj/test1.png", "set/obj/d.png")
    for name in ("a", "b", "test1", "d"):
        put(f"set/obj/{name}.txt", LINE)
    put("set/Train.txt", "/content/obj/a.png\r\n/content/obj/test1.png\r\n/content/obj/b.png")
    put("set/valid.txt", "data\\obj\\b.png")
    assert listed("set") == {
        "train": ["set/obj/a.png", "set/obj/test1.png"],
        "valid": ["set/obj/b.png"],
    }


def test_labels_in_a_folder_of_any_name():
    pictures("set/photos/a.png", "set/photos/b.png")
    put("set/annotations/a.txt", LINE)
    assert [len(sample.labels) for sample in samples_of("set")] == [1, 0]


def test_leftovers_are_counted(check):
    pictures("set/train/a.png", "set/valid/a.png", "set/raw/a.png", "set/docs/logo.png")
    for folder in ("train", "valid", "raw"):
        put(f"set/{folder}/a.txt", LINE)
    put("set/train/gone.txt", LINE)
    survey = check("set")
    assert images_of(survey) == {"train": 1, "valid": 1}
    notes = " ".join(survey["notes"]).replace("\\", "/")
    assert all(path in notes for path in ("raw/a.png", "raw/a.txt", "logo.png", "gone.txt"))


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("train/b.png.txt", LINE, "would count as background"),
        ("train/b.json", writers.labelme_text([]), "would count as background"),
        ("train/a.jpg", None, "labels both"),
    ],
)
def test_leftovers_that_could_change_the_labels(path, text, cause, check):
    pictures("set/train/a.png", "set/train/b.png")
    put("set/train/a.txt", LINE)
    put(f"set/{path}", text or Path("set/train/b.png"))
    assert cause in check("set", status=1)["problems"][0]


def test_leftovers_that_could_change_the_splits(check):
    pictures("set/train/a.png", "set/valid/b.png")
    put("set/train/a.xml", voc_text([BOX]))
    put("set/valid/_annotations.csv", writers.tensorflow_text({}))
    assert "valid images would be left out" in check("set", status=1)["problems"][0]


def test_coco_images_are_those_of_their_own_split():
    pictures("set/images/a.png", "set/validation/a.png")
    put("set/val.json", json.dumps(writers.coco_document({Path("a.png"): [BOX]})))
    assert listed("set") == {"valid": ["set/validation/a.png"]}


def test_darknet_labels_that_are_corners(check):
    pictures("set/a.png")
    put("set/a.txt", "0 .6 .6 .9 .95\n0 .7 .5 .99 .8\n0 .1 .1 .2 .2")
    assert "left, top, right and bottom" in check("set", status=1)["problems"][0]


def test_the_longest_tail_beats_a_bare_name():
    pictures("set/lists/a.png", "set/lists/old/a.png", "set/obj/a.png")
    put("set/obj/a.txt", LINE)
    put("set/lists/train.txt", "/content/obj/a.png")
    put("a.data", "train = set/lists/train.txt")
    (sample,) = samples_of("a.data")
    assert sample.path.samefile("set/obj/a.png")


def test_check_and_train_begin_with_the_reading(cli, shapes_data):
    data = writers.devkit(writers.read_shapes(shapes_data.parent))
    reading = "Read out as Pascal VOC XML, split by lists"
    assert cli("check", data).out.startswith(reading)
    assert cli("train", data, SMALL, "--iterations", 1).err.startswith(reading)


def test_training_labels_that_cannot_be_recognised(check):
    pictures("set/train/a.png", "set/valid/b.png")
    put("set/train/_annotations.coco.json", "// not JSON")
    put("set/valid/b.xml", voc_text([BOX]))
    assert "train images would be left out" in check("set", status=1)["problems"][0]
