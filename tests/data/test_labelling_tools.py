"""labelme's JSON, CVAT's XML, TensorFlow's CSV and Roboflow's table of classes."""

import json
import os
import random
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import writers
from conftest import RESAVED, SHAPES, SHAPES_PICTURE, SMALL, dataset_of, samples_of
from PIL import Image
from writers import cvat_boxes, cvat_image, cvat_text, labelme_shape, labelme_text, put

from pydarknet import DarknetError, evaluate
from pydarknet.data.formats import reader_for
from pydarknet.inference.thresholds import class_numbers
from pydarknet.model.class_matching import match_classes

BOX = [0, 120, 80, 240, 160]
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ODD_NAMES = ["007", "a, b", 'café "noir"', "R&D <b>", "=1+1", "猫", "NA", "x;y"]
OF_BOXES = [
    writers.labelme,
    writers.cvat_project,
    writers.cvat_tasks,
    writers.tensorflow_tutorial,
    writers.roboflow_csv,
]


def boxes_of(sample, names):
    """Each label's class name and corners, in pixels."""
    centres = sample.labels[:, 1:3]
    sides = sample.labels[:, 3:]
    corners = np.c_[centres - sides / 2, centres + sides / 2] * np.tile(sample.size, 2)
    rows = zip(sample.labels[:, 0], corners.astype(float).round(2).tolist(), strict=True)
    return sorted([names[int(class_id)], *edges] for class_id, edges in rows)


def only_image(data="set"):
    """The boxes of a data set's one image, and the number of cases of each note."""
    dataset = dataset_of(data, holds_out=False)
    (sample,) = dataset.samples
    notes = {kind.split(",")[0]: len(cases) for kind, cases in dataset.findings.notes.items()}
    return boxes_of(sample, dataset.names), notes


def listed(data, classifier=False):
    splits = dataset_of(data, classifier, holds_out=False).splits
    return {split: sorted(x.path.name for x in each) for split, each in splits.items()}


def pictures(*paths):
    for path in paths:
        put(path, SHAPES_PICTURE.read_bytes() + path.encode())


def random_splits(rng, classes, least_boxes):
    """Every split has the same file names, and its first image has a box."""

    def box():
        left, right = sorted(rng.sample(range(4 * 480 + 1), 2))
        top, bottom = sorted(rng.sample(range(4 * 320 + 1), 2))
        return [rng.randrange(classes), left / 4, top / 4, right / 4, bottom / 4]

    splits = {}
    for split in ["train", *rng.sample(["valid", "test"], rng.randint(0, 2))]:
        splits[split] = {}
        for name in ["0.jpg", "é 1.JPG", "a,b.v2.jpeg", "test.jpg"][: rng.randint(1, 4)]:
            pictures(f"source/{split}/{name}")
            count = rng.randint(1 if name == "0.jpg" else least_boxes, 3)
            splits[split][Path("source", split, name)] = [box() for _ in range(count)]
    return splits


@pytest.mark.parametrize("write", [*OF_BOXES, writers.roboflow_classes])
def test_what_was_written_is_read(write):
    is_classified = write is writers.roboflow_classes
    for seed, resave in enumerate([str, *RESAVED.values()]):
        rng = random.Random(seed)
        names = rng.sample(ODD_NAMES, rng.randint(2, 5))
        splits = random_splits(rng, len(names), least_boxes=int(is_classified))
        data = write(splits, names)
        for path in Path(data).rglob("*.*"):
            if path.suffix in (".json", ".xml", ".csv"):
                put(path, resave(path.read_text("utf-8")))

        def expected(boxes, names=names):
            rows = [[boxes[0][0], 0, 0, 480, 320]] if is_classified else boxes
            return sorted([names[class_id], *corners] for class_id, *corners in rows)

        dataset = dataset_of(data, classifier=None, holds_out=False)
        assert dataset.reader.is_classified == is_classified
        assert {
            split: {x.path.read_bytes(): boxes_of(x, dataset.names) for x in samples}
            for split, samples in dataset.splits.items()
        } == {
            split: {path.read_bytes(): expected(boxes) for path, boxes in each.items()}
            for split, each in splits.items()
        }
        shutil.rmtree(data)


def one_image(form, size, boxes=(BOX,)):
    if form == "labelme":
        shapes = [labelme_shape("circle", [box[1:3], box[3:]]) for box in boxes]
        put("set/a.json", labelme_text(shapes, size=size))
    elif form == "cvat":
        put("set/all.xml", cvat_text(cvat_image("a.jpg", cvat_boxes(boxes), size=size)))
    else:
        put("set/all.csv", writers.tensorflow_text({Path("a.jpg"): boxes}, size=size))


@pytest.mark.parametrize("form", ["labelme", "cvat", "csv"])
def test_stated_sizes_and_exif_orientation(form):
    pictures("set/a.jpg")
    one_image(form, (1920, 1280), [[0, 480, 320, 960, 640]])
    assert only_image()[0] == [["circle", *BOX[1:]]]

    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (320, 480)).save("set/a.jpg", exif=exif)
    one_image(form, (480, 320))
    assert only_image() == ([["circle", *BOX[1:]]], {})
    one_image(form, (320, 480))
    with pytest.raises(DarknetError, match="may be sideways"):
        only_image()


@pytest.mark.parametrize("form", ["labelme", "cvat", "csv"])
def test_a_missing_image_is_a_problem(form):
    pictures("set/b.jpg")
    one_image(form, (480, 320))
    with pytest.raises(DarknetError, match=r"a\.json has no image|labels set.a\.jpg, which does"):
        dataset_of("set")


@pytest.mark.parametrize("form", ["labelme", "cvat", "csv"])
def test_the_usual_formats_come_first(form):
    pictures("set/a.jpg")
    one_image(form, (480, 320))
    put("set/a.xml" if form != "cvat" else "set/voc/a.xml", writers.voc_text([[1, 1, 2, 30, 40]]))
    assert only_image()[0] == [["square", 1, 2, 30, 40]]
    assert any(f"{form}:FOLDER" in kind for kind in dataset_of("set").findings.notes)
    assert only_image(f"{form}:set")[0] == [["circle", *BOX[1:]]]


def test_labelme_shapes():
    pictures("set/a.jpg")
    shapes = [
        labelme_shape("circle", [[100, 100], [130, 140]], "circle"),
        labelme_shape("mask", [[10, 20], [19, 29]], "mask"),
        labelme_shape("turned", [[50, 0], [90, 40], [60, 70], [20, 30]], "oriented_rectangle"),
        {"label": "old", "points": [[5, 6], [50, 8], [20, 60]]},
        labelme_shape("parts", [[10, 10], [20, 10], [10, 20]], "polygon", group=0),
        labelme_shape("parts", [[40, 40], [50, 40], [40, 55]], "polygon", group=0),
        labelme_shape("parts", [[70, 70], [80, 70], [70, 80]], "polygon", group=1),
        labelme_shape("boxes", [[1, 1], [9, 9]], group=0),
        labelme_shape("boxes", [[11, 11], [19, 19]], group=0),
        labelme_shape("nose", [[5, 5]], "point", group=0),
        labelme_shape("lane", [[5, 5], [50, 50]], "line"),
        labelme_shape("__ignore__", [[5, 5], [50, 50]]),
    ]
    put("set/a.json", labelme_text(shapes, flags={"night": True, "rain": False}))
    boxes, notes = only_image()
    assert boxes == [
        ["boxes", 1, 1, 9, 9],
        ["boxes", 11, 11, 19, 19],
        ["circle", 50, 50, 150, 150],
        ["mask", 10, 20, 20, 30],
        ["old", 5, 6, 50, 60],
        ["parts", 10, 10, 50, 55],
        ["parts", 70, 70, 80, 80],
        ["turned", 20, 0, 90, 70],
    ]
    assert notes == {
        "Tags of whole images": 1,
        "Points and lines": 2,
        "Shapes labelled __ignore__ or _background_": 1,
        "Round shapes": 3,
        "Polygons": 4,
        "Grouped shapes of one class": 1,
    }


def test_labelme_follows_its_image_path_between_namesakes():
    pictures("set/raw/a.jpg", "set/drawn/a.jpg")
    shapes = [labelme_shape("cat", [[1, 1], [9, 9]])]
    put("set/json/a.json", labelme_text(shapes, "..\\raw\\a.jpg"))
    for data in ("set", "set/json"):
        assert samples_of(data)[0].path.samefile("set/raw/a.jpg")


def test_cvat_shapes():
    pictures("set/images/frame_000000.PNG")
    faces = zip("xtl ytl xbl ybl xtr ytr xbr ybr".split(), [1, 2, 1, 8, 6, 2, 6, 8], strict=True)
    cuboid = " ".join(f'{key}1="{x}" {key}2="{x + 10}"' for key, x in faces)
    shapes = f"""
        <box label="a" xtl="100" ytl="140" xbr="200" ybr="160" rotation="90.00"/>
        <ellipse label="b" cx="200" cy="150" rx="80" ry="30" rotation="30.00"/>
        <mask label="c" rle="0, 200" left="5" top="6" width="10" height="20"/>
        <cuboid label="d" {cuboid}/>
        <polygon label="e" points="10,10;20,10;10,20" group_id="1"/>
        <box label="e" xtl="9" ytl="9" xbr="21" ybr="21" group_id="1"/>
        <polyline label="lane" points="1,1;50,50"/>
        <skeleton label="pose"><points label="nose" points="4,4"/></skeleton>
        <tag label="night"/>
    """
    labels = (
        "<labels><label><name>e</name></label><label><name>lane</name><type>polyline</type></label>"
        "<label><name>nose</name><parent>pose</parent></label>"
    )
    text = cvat_text(cvat_image("frame_000000", shapes), ["unused"])
    put("set/annotations.xml", text.replace("<labels>", labels))
    boxes, notes = only_image()
    outline = cv2.ellipse2Poly((20_000, 15_000), (8000, 3000), 30, 0, 360, 1) / 100
    assert boxes.pop(1)[1:] == pytest.approx([*outline.min(0), *outline.max(0)], abs=0.02)
    assert boxes == [
        ["a", 140, 100, 160, 200],
        ["c", 5, 6, 15, 26],
        ["d", 1, 2, 16, 18],
        ["e", 9, 9, 21, 21],
    ]
    assert (notes["Points and lines"], notes["Tags of whole images"]) == (2, 1)
    assert dataset_of("set").names == ["e", "unused", *"abcd"]


def test_tables_that_share_a_folder_of_images():
    """A table of all images adds nothing, and an image in no table may be any split's."""
    pictures(*(f"set/photos/{name}.jpg" for name in "abcd"))
    for table, names in {"all": "abc", "train": "ab", "val": "bc"}.items():
        rows = {Path(f"{name}.jpg"): [BOX] for name in names}
        put(f"set/data/{table}_labels.csv", writers.tensorflow_text(rows))
    assert listed("set") == {"train": ["a.jpg"], "valid": ["b.jpg", "c.jpg"]}
    assert [len(sample.labels) for sample in samples_of("set")] == [1, 1, 1]
    put("set/data/all_labels.csv", writers.tensorflow_text({Path("a.jpg"): [BOX, BOX]}))
    with pytest.raises(DarknetError, match=r"a\.jpg has one set of labels in .*all_labels"):
        dataset_of("set")


def test_one_table_is_measured_whole(shapes_data):
    splits = writers.read_shapes(shapes_data.parent)
    writers.tensorflow_tutorial(splits)
    report = evaluate("out/annotations/valid_labels.csv", SHAPES, size="96x64")
    assert report.map == pytest.approx(evaluate(shapes_data, SHAPES, size="96x64").map, abs=1e-6)


def test_a_table_as_a_spreadsheet_saves_it():
    pictures("set/a.jpg")
    put("set/a.csv", ";Label;X_Min;X_Max;Y_Min;Y_Max;Image;;\n0;cat;1;30.5;2;40;a;;\n;;;;;;;;\n")
    assert only_image() == ([["cat", 1, 2, 30.5, 40]], {})


def test_a_table_that_names_its_separator_and_lacks_some_sizes():
    pictures("set/a.jpg")
    rows = ["a.jpg,,,cat,2,4,60,80", "a.jpg,960,640,cat,2,4,900,80", "a.jpg,n/a,,dog,2,4,60,80"]
    put("set/a.csv", "sep=;\r\n" + (HEADER + "\n".join(rows)).replace(",", ";"))
    assert only_image()[0] == [["cat", 1, 2, 30, 40], ["cat", 1, 2, 450, 40], ["dog", 1, 2, 30, 40]]


@pytest.mark.parametrize("write", [*OF_BOXES, writers.roboflow_classes])
def test_an_accent_is_joined_to_its_letter(write):
    pictures("source/a.jpg", "source/b.jpg")
    boxes = {Path("source/a.jpg"): [BOX], Path("source/b.jpg"): [[1, *BOX[1:]]]}
    data = write({"train": boxes}, ["cafe\u0301", "tea"])
    assert dataset_of(data, classifier=None).names == ["caf\u00e9", "tea"]


def voc_of(names):
    for number in range(len(names)):
        pictures(f"set/{number}.jpg")
        put(f"set/{number}.xml", writers.voc_text([[number, *BOX[1:]]], names=names))


def coco_of(names):
    pictures(*(f"set/{number}.jpg" for number in range(len(names))))
    document = writers.coco_document({Path(f"{n}.jpg"): [[n, *BOX[1:]]] for n in range(3)})
    for category, name in zip(document["categories"], names[::-1], strict=True):
        category["name"] = name
    put("set/all.json", json.dumps(document))


def folders_of(names):
    pictures(*(f"set/{name}/{number}.jpg" for number, name in enumerate(names)))


@pytest.mark.parametrize("write", [voc_of, coco_of, folders_of])
def test_an_accent_stored_in_two_ways_is_one_class(write):
    write(["cafe\u0301", "caf\u00e9", "tea"])
    dataset = dataset_of("set", classifier=None, holds_out=False)
    assert dataset.names == ["caf\u00e9", "tea"]
    class_ids = {x.path.stem: int(x.labels[0, 0]) for x in dataset.samples}
    assert class_ids == {"0": 0, "1": 0, "2": 1}


def test_an_accent_stored_apart_keeps_its_place_and_matches_the_joined_one():
    voc_of(["e\u0301clair", "tea"])
    put("set/classes.txt", "tea\n\u00e9clair\n")
    reader = reader_for("set")
    assert reader.names() == ["e\u0301clair", "tea"]
    assert reader.numbering() == ["tea", "e\u0301clair"]
    assert match_classes(["tea", "bun", "\u00e9clair"], 3, reader.names()) == [2, 0]
    assert class_numbers("\u00e9clair", reader.names()) == (0,)


def test_an_image_does_not_borrow_another_splits_namesake():
    pictures("set/train/a.jpg", "set/valid/a.jpg", "set/valid/b.jpg")
    for split in ("train", "valid"):
        rows = {Path("a.jpg"): [BOX], Path("b.jpg"): [BOX]}
        put(f"set/{split}/_annotations.csv", writers.tensorflow_text(rows))
    with pytest.raises(DarknetError, match=r"train.b\.jpg, which does not exist"):
        dataset_of("set")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", labelme_text([])[:-9], r"a\.json:\d: this is not JSON"),
        ("a.json", labelme_text([7]), "expected a list of shapes"),
        ("a.json", labelme_text([labelme_shape("a", [[1, 2]])]), "shape 1 needs a label"),
        ("a.json", labelme_text([labelme_shape(None, [[1, 2], [3, 4]])]), "needs a label"),
        ("a.json", labelme_text([labelme_shape("a", [[1, 2], [3, "x"]])]), "pairs of numbers"),
        ("a.json", labelme_text([labelme_shape("a", [], "star")]), "unknown shape_type, 'star'"),
        ("a.xml", cvat_text("<track/>"), "CVAT's XML for video"),
        ("a.xml", cvat_text(cvat_image("a.jpg", "<star/>")), "unknown kind, <star>"),
        ("a.xml", cvat_text(cvat_image("a.jpg", '<box label="a"/>')), "shape 1 of a.jpg needs"),
        ("a.csv", HEADER.replace("class", "kind"), "no column named class"),
        ("a.csv", "My boxes\n" + HEADER, "no column named filename"),
        ("a.csv", HEADER + "a.jpg,480,320,cat,1,5,2,30,40", r"a\.csv:2: this row has 9 cells"),
        ("a.csv", HEADER + 'a.jpg,480,320,cat,"1,5",2,30,40', r"a\.csv:2: .* point for decimals"),
        ("a.csv", HEADER + "a.jpg,480,320,cat,100,100,30,40", "right and bottom"),
        ("a.csv", HEADER + "a.jpg,480,320,cat,.1,.1,.3,.4", "look like fractions"),
        ("a.csv", HEADER + "a.jpg,8,8,cat,1,1,9,9\na.jpg,4,4,cat,1,1,5,5", "are the image's"),
        ("a.csv", HEADER.encode("utf-16"), "UTF-16"),
        ("_classes.csv", "filename, a, b\na.jpg, 1, 1", r"csv:2: a.jpg has several classes: a, b"),
        ("_classes.csv", "filename, a, b\na.jpg, 1, 0\nb.jpg, 2, 0", "csv:3: .* 0 or 1"),
        ("_classes.csv", "filename, a, b, remarks\na.jpg, 1, 0, ok", "csv:2: .* 0 or 1"),
        ("_classes.csv", "Pets\nfilename, a, b\na.jpg, 1, 0", "first row that names filename"),
        ("a.csv", HEADER + "a.jpg,480,320,cat\0,1,2,30,40", "NUL"),
    ],
    ids=range(22),
)
def test_what_is_refused(name, text, message):
    pictures("set/a.jpg")
    put(f"set/{name}", text)
    with pytest.raises(DarknetError, match=message):
        dataset_of("set", classifier=None)


def test_a_table_of_classes_trains_a_classifier_only(cli):
    pictures("set/train/a.jpg", "set/train/b.jpg", "set/train/none.jpg", "set/valid/c.jpg")
    put("set/train/_classes.csv", "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\nnone.jpg, 0, 0")
    put("set/valid/_classes.csv", "dog, filename, cat\n1, c.jpg, 0")
    assert samples_of("set", "valid", classifier=True)[0].labels[0, 0] == 1
    survey = json.loads(cli("check", "set", "--json", "-").out)
    assert any("without a class" in note and "csv:4" in note for note in survey["notes"])
    layers = "[convolutional]\nfilters=2\nsize=1\nactivation=linear\n[avgpool]\n[softmax]"
    put("a.cfg", f"[net]\nwidth=8\nheight=8\nchannels=3\n{layers}")
    assert "Training on 2 images" in cli("train", "set", "a.cfg", "--iterations", 1).err
    assert "a detector needs boxes" in cli("train", "set", SMALL, status=1).err

    writers.roboflow_csv({"train": {Path("set/train/a.jpg"): [BOX]}})
    assert "_annotations.csv has boxes" in cli("train", "out", "a.cfg", status=1).err


@pytest.mark.parametrize("form", ["cvat", "csv"])
def test_many_exports_in_one_folder_take_linear_time(form, monkeypatch):
    def looks_at(clips):
        for clip in clips:
            put(f"set/clip{clip}/a.jpg", "")
            if form == "cvat":
                put(f"set/clip{clip}/train.xml", cvat_text(cvat_image("a.jpg", cvat_boxes([BOX]))))
            else:
                put(f"set/clip{clip}/train.csv", writers.tensorflow_text({Path("a.jpg"): [BOX]}))
        entries = []
        with monkeypatch.context() as patch:
            scandir = os.scandir
            patch.setattr(os, "scandir", lambda x: entries.extend(os.listdir(x)) or scandir(x))
            reader = reader_for("set")
        assert len(reader.samples("train", None, reader.findings)) == clips.stop
        return len(entries)

    assert 2 * looks_at(range(20)) >= looks_at(range(20, 40))
