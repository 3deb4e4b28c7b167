"""`pydarknet dataset`: merging, filtering and converting data sets."""

import json
import os
import shutil
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from conftest import dataset_of, posix_only, run_python, same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from writers import put, voc_text

from pydarknet import DarknetError
from pydarknet.data.writers.conversion import WRITERS, convert_dataset
from pydarknet.data.writers.writer import Writer
from pydarknet.media import saving

SIZE = 64, 48
BOX = 8, 6, 40, 30
OTHER_BOX = 44, 20, 60, 44


def noise(key):
    random = np.random.default_rng(zlib.crc32(os.fsencode(key)))
    return random.integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)


def write_set(folder, names, pictures):
    """A .data file's set, from each picture's `split/name.png` to rows of class and corners.

    A picture's pixels depend on its path. Returns the .data file.
    """
    splits = set()
    for name, boxes in pictures.items():
        path = Path(folder, name).absolute()
        put(path, cv2.imencode(".png", noise(Path(folder, name)))[1].tobytes())
        rows = [
            (c, (x1 + x2) / 128, (y1 + y2) / 96, (x2 - x1) / 64, (y2 - y1) / 48)
            for c, x1, y1, x2, y2 in boxes
        ]
        put(path.with_suffix(".txt"), "".join(" ".join(map(str, row)) + "\n" for row in rows))
        splits.add(name.partition("/")[0])
    put(f"{folder}/my.names", "\n".join(names))
    put(f"{folder}/my.data", "".join(f"{k} = {k}\n" for k in splits) + "names = my.names\n")
    return f"{folder}/my.data"


def boxes_of(sample, names, field="labels"):
    labels = getattr(sample, field)
    rows = [] if labels is None else labels.astype(float).tolist()
    width, height = sample.size
    return sorted(
        (names[int(c)], *np.round([x - w / 2, y - h / 2, x + w / 2, y + h / 2] * scale, 2).tolist())
        for c, x, y, w, h in rows
        for scale in [np.array([width, height] * 2)]
    )


def contents(data, key=lambda sample: sample.path.name):
    """By split and image, the boxes as names and corners in pixels."""
    dataset = dataset_of(data, holds_out=False)
    return {
        split: {key(sample): boxes_of(sample, dataset.names) for sample in samples}
        for split, samples in dataset.splits.items()
    }


def snapshot(folder):
    return {
        x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in Path(folder).rglob("*")
    }


odd_names = [
    "no",
    "1.10",
    "~",
    "a: b",
    "<&>\"'",
    "=1+1",
    "#x",
    "猫",
    "é",
    "- a",
    "]]>",
    "Dog",
    "dog",
]
odd_stems = [
    "classes",
    "train",
    "a b",
    "A B",
    "a.jpg",
    "1 2 3 4",
    "#",
    "猫&<",
    "nul",
    "x.",
    "readme",
]
spans = (
    st.lists(st.integers(0, 4 * 48), min_size=2, max_size=2, unique=True)
    .map(lambda ends: sorted(end / 4 for end in ends))
    .filter(lambda ends: ends[1] >= 2)  # Pixel boxes that all end sooner are refused as fractions.
)


@st.composite
def data_sets(draw):
    text = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=5)
    names = draw(st.lists(st.sampled_from(odd_names) | text, min_size=1, max_size=4, unique=True))
    box = st.tuples(st.integers(0, len(names) - 1), spans, spans)
    boxes = st.lists(box.map(lambda x: (x[0], x[1][0], x[2][0], x[1][1], x[2][1])), max_size=3)
    pictures = {"train/first.png": [(0, *BOX)]}
    for split in draw(st.sets(st.sampled_from(["train", "valid", "test"]))):
        stems = st.lists(st.sampled_from(odd_stems), min_size=1, max_size=3, unique_by=str.lower)
        for stem in draw(stems):
            if os.name == "posix" or (stem.isalnum() and stem != "nul"):
                pictures[f"{split}/{stem}.png"] = draw(boxes)
    return names, pictures


@pytest.mark.parametrize("format", WRITERS)
@settings(
    max_examples=int(os.environ.get("PYDARKNET_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data_sets())
def test_a_format_gives_back_what_it_was_given(format, data_set):
    names, pictures = data_set
    home = Path(tempfile.mkdtemp(dir="."))
    convert_dataset(write_set(home / "in", names, pictures), home / "out", format=format)
    moved = (home / "out").rename(home / "moved")
    expected = {}
    for name, boxes in pictures.items():
        named = sorted((names[c], *corners) for c, *corners in boxes)
        expected.setdefault(name.partition("/")[0], {})[(home / "in" / name).read_bytes()] = named
    assert contents(moved, key=lambda sample: sample.path.read_bytes()) == expected
    assert dataset_of(moved).names == names


@pytest.fixture
def pets():
    pictures = {
        "train/a.png": [(0, *BOX), (1, *OTHER_BOX)],
        "train/empty.png": [],
        "valid/b.png": [(1, *BOX)],
    }
    return write_set("pets", ["dog", "cat"], pictures)


def test_only_our_own_voc_is_numbered_by_its_classes_file(pets):
    convert_dataset(pets, "voc", format="voc")
    assert dataset_of("voc/Annotations").names == ["dog", "cat"]

    def resave(name, old_class="", new_class=""):
        """Save a file as labelImg does, which names no database."""
        path = Path("voc/Annotations", name)
        path.write_text(
            path.read_text().replace("pydarknet", "Unknown").replace(old_class, new_class)
        )

    resave("b.xml", "<name>cat", "<name>ant")
    assert dataset_of("voc").names == ["dog", "cat", "ant"]
    resave("a.xml")
    resave("empty.xml")
    assert dataset_of("voc").names == ["ant", "cat", "dog"]


def test_an_image_adds_little_memory():
    """At these small counts it is about 1,250 bytes. A `Path` for each would add 600 or more."""

    def peak(count):
        put(f"{count}/classes.txt", "cat")
        for number in range(count):
            put(
                f"{count}/{number}.png",
                cv2.imencode(".png", noise(str(number))[:2, :2])[1].tobytes(),
            )
            put(f"{count}/{number}.txt", "0 .5 .5 .5 .5")
        tracemalloc.start()
        try:
            convert_dataset(str(count), f"out{count}", format="coco", threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # For the imports.
    assert (peak(400) - peak(100)) / 300 < 1700


def test_checking_leaves_torch_alone(pets):
    imports = run_python("-X", "importtime", "-m", "pydarknet", "check", pets).stderr
    assert "pydarknet.data.survey" in imports and "torch" not in imports


def test_supervision_reads_every_format(pets):
    sv = pytest.importorskip("supervision")
    for format in WRITERS:
        convert_dataset(pets, format, format=format)
    read = sv.DetectionDataset
    results = [
        (read.from_yolo("yaml/images/train", "yaml/labels/train", "yaml/data.yaml"), 0),
        (read.from_yolo("darknet/train", "darknet/train", "yaml/data.yaml"), 0),
        (read.from_coco("coco/images/train", "coco/annotations/instances_train.json"), 0),
        (read.from_pascal_voc("voc/JPEGImages", "voc/Annotations"), 1),  # It counts from 1.
    ]
    for dataset, first_pixel in results:
        found = {Path(path).name: each for path, _, each in dataset}
        assert [dataset.classes[n] for n in found["a.png"].class_id] == ["dog", "cat"]
        corners = found["a.png"].xyxy + np.array([1, 1, 0, 0]) * first_pixel
        np.testing.assert_allclose(corners, [BOX, OTHER_BOX], atol=1e-3)
        assert len(found["empty.png"]) == 0


def test_pycocotools_scores_the_truth_as_perfect(pets):
    pytest.importorskip("pycocotools")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    convert_dataset(pets, "out", format="coco")
    truth = COCO("out/annotations/instances_train.json")
    (image_id,) = (key for key, image in truth.imgs.items() if image["file_name"] == "a.png")
    results = [
        {"image_id": image_id, "category_id": truth.getCatIds([name])[0], "bbox": box, "score": 1}
        for name, box in [("dog", [8, 6, 32, 24]), ("cat", [44, 20, 16, 24])]
    ]
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_the_darknet_form_by_darknets_own_rules(pets, monkeypatch):
    put("pets/valid/b.png", cv2.imencode(".webp", noise("b"))[1].tobytes())
    os.rename("pets/valid/b.png", "pets/valid/b.webp")
    monkeypatch.chdir(convert_dataset(pets, "a folder/out"))
    options = dict(x.replace(" ", "").split("=") for x in Path("obj.data").read_text().splitlines())
    assert Path(options["names"]).read_text() == "dog\ncat\n" and options["classes"] == "2"
    assert os.path.isdir(options["backup"])
    (line,) = Path(options["valid"]).read_text().splitlines()
    assert Path(line).read_bytes().startswith(b"\x89PNG")
    assert (
        Path(line.replace(".png", ".txt")).read_text() == "1 0.375000 0.375000 0.500000 0.500000\n"
    )


def test_sets_merge_by_class_name(pets, caplog):
    pictures = {"train/a.png": [(0, *BOX), (1, *OTHER_BOX)], "test/c.png": [(2, *BOX)]}
    farm = write_set("farm", ["cat", "Dog", "hen"], pictures)
    put("farm/LICENSE", "The farm's")
    put("farm/license-1.txt", "0 0.5 0.5 0.1 0.1")
    before = snapshot("pets"), snapshot("farm")
    convert_dataset([pets, farm], "all")
    assert dataset_of("all").names == ["dog", "cat", "Dog", "hen"]
    assert contents("all") == {
        "train": {
            "a.png": [("cat", *OTHER_BOX), ("dog", *BOX)],
            "2_a.png": [("Dog", *OTHER_BOX), ("cat", *BOX)],
            "empty.png": [],
        },
        "valid": {"b.png": [("cat", *BOX)]},
        "test": {"c.png": [("hen", *BOX)]},
    }
    assert "no boxes of Dog, hen. Any such objects in its images will count as backg" in caplog.text
    assert "--rename Dog=dog" in caplog.text
    assert same("all/LICENSE", "farm/LICENSE") and not Path("all/license-1.txt").exists()
    assert before == (snapshot("pets"), snapshot("farm"))

    caplog.clear()
    convert_dataset([pets, farm], "some", rename={"Dog": "dog"}, classes=["cat", "dog"])
    assert dataset_of("some").names == ["cat", "dog"]
    assert contents("some")["train"]["2_a.png"] == [("cat", *BOX), ("dog", *OTHER_BOX)]
    assert contents("some")["test"] == {"c.png": []}
    assert "no box left" in caplog.text and "will count" not in caplog.text


def test_names_may_be_swapped(pets):
    convert_dataset(pets, "out", rename={"dog": "cat", "cat": "dog"})
    assert contents("out")["valid"] == {"b.png": [("dog", *BOX)]}


def test_a_picture_of_two_sets_is_one_and_stays_held_out(pets, caplog):
    boxes = [(0, 9, 6, 40, 31), (1, *BOX)]
    toys = write_set("toys", ["dog", "ball"], {"train/t.png": [], "valid/copy.png": boxes})
    shutil.copy("pets/train/a.png", "toys/valid/copy.png")
    merged = contents(convert_dataset([pets, toys], "out"))
    assert merged["valid"]["a.png"] == [("ball", *BOX), ("cat", *OTHER_BOX), ("dog", *BOX)]
    assert set(merged["train"]) == {"empty.png", "t.png"} and len(merged["valid"]) == 2
    assert "different splits, kept in valid" in caplog.text


def test_clashing_names_keep_the_ends_that_group_them():
    stems = ["clip_frame_000012", "a_jpg.rf.0123abcd", "x" * 220 + "_frame_000001"]
    pictures = {f"train/{stem}.png": [(0, *BOX)] for stem in stems}
    convert_dataset([write_set(name, ["dog"], pictures) for name in "ab"], "out", format="voc")
    written = [path.stem for path in Path("out/JPEGImages").iterdir()]
    assert [sum(x.endswith(stem[-30:]) for x in written) for stem in stems] == [2, 2, 2]


@posix_only
def test_names_that_no_list_could_hold():
    stems = ["line\nbreak", " a\\b ", "\x01"]
    data = write_set("in", ["dog"], {f"train/{stem}.png": [(0, *BOX)] for stem in stems})
    for format in WRITERS:
        assert len(contents(convert_dataset(data, format, format=format))["train"]) == 3


@pytest.mark.parametrize("format", ["darknet", "coco"])
def test_a_set_without_splits_keeps_its_held_out_images(format):
    for number in range(20):
        put(f"in/{number}.png", cv2.imencode(".png", noise(str(number)))[1].tobytes())
        put(f"in/{number}.xml", voc_text([(0, *BOX)], SIZE))
    held = {sample.path.name for sample in dataset_of("in").splits["valid"]}
    assert held and set(contents(convert_dataset("in", "out", format=format))["valid"]) == held


def test_files_that_are_each_a_split(pets):
    convert_dataset(pets, "coco", format="coco")
    convert_dataset(sorted(Path("coco/annotations").iterdir()), "out")
    assert contents("out") == contents(pets)


def test_an_unlabelled_split_does_not_become_background(caplog):
    data = write_set("in", ["dog"], {"train/a.png": [(0, *BOX)], "test/b.png": []})
    os.remove("in/test/b.txt")
    assert list(contents(convert_dataset(data, "out"))) == ["train"]
    assert "test images of" in caplog.text and "left out" in caplog.text


def test_ignored_boxes_never_become_labels(caplog):
    for name, difficult in [("train/a", 0), ("val/b", 1)]:
        put(f"in/{name}.png", cv2.imencode(".png", noise(name))[1].tobytes())
        put(f"in/{name}.xml", voc_text([(0, *BOX)], SIZE, difficult=difficult))
    steps = [("in", "voc"), ("voc", "coco"), ("coco", "yaml")]
    for (data, format), field in zip(steps, ["difficult", "crowds", None], strict=True):
        (sample,) = dataset_of(convert_dataset(data, format, format=format)).splits["valid"]
        assert not len(sample.labels)
        assert field is None or boxes_of(sample, ["circle"], field) == [("circle", *BOX)]
    assert "written as crowd regions" in caplog.text and "lacks, left out" in caplog.text


def test_boxes_are_clipped_as_darknet_needs(caplog):
    data = write_set("in", ["dog"], {"train/a.png": [(0, 60, -4, 80, 20)]})
    assert contents(convert_dataset(data, "out")) == {"train": {"a.png": [("dog", 60, 0, 64, 20)]}}
    assert "clipped" in caplog.text


def test_every_tool_sees_the_pixels_that_were_labelled():
    names = ["turned.jpg", "grey.tif", "deep.png", "disguised.jpg", "drawn.png", "cmyk.jpg"]
    data = write_set("in", ["dog"], {f"train/{name}": [(0, *BOX)] for name in names})
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(ramp.T).save("in/train/turned.jpg", exif=exif)
    Image.fromarray(ramp).convert("CMYK").save("in/train/cmyk.jpg")
    cv2.imwrite("in/train/grey.tif", ramp)
    cv2.imwrite("in/train/deep.png", ramp.astype(np.uint16) * 4)
    put("in/train/drawn.png", saving.encode(noise("drawn"), "PNG", saving.MARK))
    put("in/train.txt", "\n".join(f"train/{name}" for name in names))
    put(data, "train = train.txt\nnames = my.names")

    written = contents(convert_dataset(data, "out", format="yaml", levels=(0, 1020)))["train"]
    assert list(written.values()) == [[("dog", *BOX)]] * len(names)
    for name in names:
        (path,) = Path("out/images/train").glob(f"{Path(name).stem}.*")
        expected = ramp[..., None] if name == "deep.png" else cv2.imread(f"in/train/{name}")
        with Image.open(path) as image:  # Pillow applies no orientation.
            assert image.format == {".jpg": "JPEG", ".png": "PNG"}[path.suffix]
            assert image.mode in ("L", "RGB") and not image.getexif()
            difference = np.asarray(image.convert("RGB"))[..., ::-1].astype(int) - expected
        assert abs(difference).max() <= (3 if path.suffix == ".jpg" else 0)


def test_names_stay_text_for_other_parsers():
    names = ["no", "1.10", "a: b", "猫"]
    data = write_set("in", names, {"train/a.png": [(0, *BOX)]})
    convert_dataset(data, "yaml", format="yaml")
    convert_dataset(data, "coco", format="coco")
    assert yaml.safe_load(Path("yaml/data.yaml").read_bytes())["names"] == dict(enumerate(names))
    document = json.loads(Path("coco/annotations/instances_train.json").read_text("ascii"))
    assert [each["name"] for each in document["categories"]] == names


@pytest.mark.parametrize(
    ("data", "out", "options", "reason"),
    [
        ("pets", "pets/new", {}, "is inside pets"),
        ("pets/my.data", "pets/train/new", {}, "is inside"),
        ("pets", "bare", {}, "bare exists"),
        ("pets", "pets/my.data", {}, "exists"),
        ("pets", "out", {"classes": ["dgo"]}, "no class dgo to keep. Did you mean dog"),
        ("pets", "out", {"rename": {"cow": "x"}}, "no class cow to rename. It has dog, cat"),
        ("pets", "out", {"rename": {"dog": "\x01"}}, "cannot be the name"),
        ("pets", "out", {"classes": []}, "no boxes"),
        ("pets", "out", {"format": "xml"}, "format is one of"),
        (["pets", "bare"], "out", {}, "bare have no names to merge by"),
        ("classified", "out", {}, "a classifier's data"),
        ("broken", "out", {}, "a.png"),
    ],
)
def test_refusals_write_nothing(pets, data, out, options, reason):
    shutil.copytree("pets/train", "bare")
    shutil.copytree("pets", "broken")
    put("broken/train/a.png", "damaged")
    for name in ("up", "down"):
        put(f"classified/{name}/a.png", Path("pets/train/a.png"))
    before = snapshot(".")
    with pytest.raises(DarknetError, match=reason):
        convert_dataset(data, out, **options)
    assert snapshot(".") == before


def test_unnamed_classes_can_be_named(pets):
    convert_dataset("pets/train", "out", rename={"class_0": "dog"})
    assert dataset_of("out").names == ["dog", "class_1"]


@pytest.mark.parametrize("exists", [False, True])
def test_ctrl_c_leaves_no_half_result(pets, exists, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    if exists:
        os.mkdir("out")
    before = set(snapshot("."))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "describe", interrupt)
        convert_dataset(pets, "out")
    assert set(snapshot(".")) == before
    assert contents(convert_dataset(pets, "out")) == contents(pets)
    assert not list(Path().rglob(".partial*"))


@posix_only
def test_a_full_disk_leaves_no_half_result(pets):
    script = """
import resource
from pydarknet import DarknetError
from pydarknet.data.writers.conversion import convert_dataset
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
try:
    convert_dataset("pets", "out")
except DarknetError as error:
    print(error)
"""
    assert run_python("-B", "-c", script).stdout.startswith("Cannot write out/train/a.png: ")
    assert os.listdir() == ["pets"]


def test_the_command(pets, cli):
    renamings = "--rename", "dog=hound,cat=puss", "--rename", "dog = hound"
    output = cli("dataset", pets, "out", *renamings, "--classes", "puss, hound", "--format", "voc")
    assert "Saved out. Classes: 2. Images: 2 train, 1 valid." in output.err
    assert Path("out/classes.txt").read_text() == "puss\nhound\n"
    assert "OLD=NEW" in cli("dataset", pets, "new", "--rename", "dog", status=2).err
    assert "both a and b" in cli("dataset", pets, "new", "--rename", "dog=a,dog=b", status=2).err


def test_a_set_is_read_from_inside_another(pets, monkeypatch):
    convert_dataset(pets, "cats", classes="cat")
    monkeypatch.chdir(convert_dataset(pets, "both"))
    assert contents("../cats")["train"]["a.png"] == [("cat", *OTHER_BOX)]
