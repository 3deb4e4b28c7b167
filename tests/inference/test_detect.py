"""Detections against Darknet's, and the ways to ask for them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import (
    REFERENCE,
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    assert_same,
    cfg_text,
    graph_of,
    posix_only,
    random_network,
    references,
    run_python,
    write_video,
)
from PIL import Image

from pydarknet import Classifier, DarknetError, Detector, Network
from pydarknet.ops.nms import nms


def assert_objects_match(ours, theirs, size):
    def row(entry):
        x, y, w, h = entry["relative_coordinates"].values()
        corners = np.multiply([x - w / 2, y - h / 2, x + w / 2, y + h / 2], size * 2)
        return [entry["class_id"], entry["confidence"], *corners]

    assert len(ours) == len(theirs)
    left = list(map(row, ours))
    for wanted in map(row, theirs):
        close = (np.abs(np.subtract(left, wanted)) <= [0, 0.002, 0.5, 0.5, 0.5, 0.5]).all(1)
        assert close.any(), wanted
        left.pop(close.argmax())


@pytest.mark.parametrize("path", references("detections/*.*.json"))
@pytest.mark.parametrize("copies", [1, 2], ids=["brief", "kernels"])
def test_real_models(path, copies, shared, cli):
    name, mode = path.stem.rsplit(".", 1)
    expected = json.loads(path.read_text()) * copies
    model = [shared / f"models/{name}.{kind}" for kind in ("cfg", "weights")]
    photos = [shared / "data" / frame["filename"] for frame in expected]
    frames = json.loads(cli("detect", *model, *photos, f"--{mode}", "--json", "-", "--no-save").out)
    assert [frame["frame_id"] for frame in frames] == list(range(1, len(photos) + 1))
    for ours, theirs, photo in zip(frames, expected, photos, strict=True):
        assert_objects_match(ours["objects"], theirs["objects"], Image.open(photo).size)


@pytest.mark.parametrize("number", range(6))
def test_every_kind_of_head(number, recorded, dog, cli):
    name, expected = list(
        json.loads((REFERENCE / "detections/synthetic.json").read_text()).items()
    )[number]
    cfg = REFERENCE / f"official/{name}.cfg"
    flags = "--size", "256x128", "--thresh", expected["thresh"], "--json", "-", "--no-save"
    (frame,) = json.loads(cli("detect", cfg, recorded(cfg)[1], dog, *flags).out)
    assert_objects_match(frame["objects"], expected["objects"], (768, 576))


def test_main_job(cli, tiny, dog):
    names = "--names", ROOT / "cfg/coco.names"
    printed = cli("detect", ROOT / "cfg/yolov4-tiny.cfg", tiny[1], dog, *names).out
    assert "dog      84%  left  137  top  206  right  318  bottom  538" in printed
    drawn = cv2.imread("predictions/dog.jpg")
    original = cv2.imread(str(dog))
    difference = cv2.absdiff(drawn, original).max(2)
    assert difference[300:500, 137].mean() > 40 > difference[300:400, 160:300].max()


def plain_nms(boxes, scores, groups, limit, power):
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        a = boxes[i]
        b = boxes[[k for k in kept if groups[k] == groups[i]]]
        shared = (np.minimum(a[2:], b[:, 2:]) - np.maximum(a[:2], b[:, :2])).clip(0).prod(1)
        measure = shared / ((a[2:] - a[:2]).prod() + (b[:, 2:] - b[:, :2]).prod(1) - shared)
        if power:
            diagonal = ((np.maximum(a[2:], b[:, 2:]) - np.minimum(a[:2], b[:, :2])) ** 2).sum(1)
            distance = (((a[:2] + a[2:] - b[:, :2] - b[:, 2:]) / 2) ** 2).sum(1)
            measure -= (distance / diagonal) ** power
        if not (measure > limit).any():
            kept.append(i)
    return kept


@pytest.mark.parametrize("count", [0, 1, 50, 300, 2500])
@pytest.mark.parametrize(
    ("limit", "power", "scale"), [(0.45, None, 1), (0.2, 0.6, 1), (0, None, 1), (0.6, 0.6, 5000)]
)
def test_nms_is_greedy(count, limit, power, scale):
    random = np.random.default_rng(count)
    corner = random.uniform(-0.1, 1, (count, 2))
    sides = random.uniform(0.02, 0.4, (count, 2))
    boxes = np.float32(np.hstack([corner, corner + sides]) * scale)
    scores = random.random(count)
    groups = random.integers(0, 3, count)
    kept = nms(boxes, scores, groups, limit, power)
    assert kept.tolist() == plain_nms(boxes, scores, groups, limit, power)


def test_one_picture_gives_one_result(detector):
    expected = detector(SHAPES_PICTURE)
    bgr = cv2.imread(str(SHAPES_PICTURE))
    assert len(expected) >= 3
    strided = np.repeat(bgr, 2, 1)[:, ::2]
    for image in (
        str(SHAPES_PICTURE),
        bgr,
        Image.open(SHAPES_PICTURE),
        strided,
        np.asfortranarray(bgr),
    ):
        assert_same(detector(image), expected)
    assert_same(detector(bgr[..., ::-1], rgb=True), expected)
    assert_same(detector([bgr[:99], SHAPES_PICTURE, bgr[::-1]])[1], expected)
    assert detector([]) == []


@pytest.mark.parametrize(
    "image",
    [np.zeros((9, 9, 3)), np.zeros((1, 9, 9, 3), np.uint8), np.zeros((3, 9, 9), np.uint8), None],
)
def test_other_arrays_are_refused(detector, image):
    with pytest.raises(DarknetError, match=r"uint8 array of shape \(height, width, 3\)"):
        detector(image)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_threads_share_a_detector(detector, threads):
    images = [np.roll(cv2.imread(str(SHAPES_PICTURE)), 9 * n, 1) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for found, image in zip(list(pool.map(detector, images)), images, strict=True):
            assert_same(found, detector(image))


def test_detections_filter_and_display(detector):
    found = detector(SHAPES_PICTURE)
    circles = found[found.class_ids == 0]
    assert set(circles.names) == {"circle"} and f"{len(circles)} circle" in repr(found)
    assert found._repr_png_().startswith(b"\x89PNG")
    nothing = found[found.scores > 1]
    assert nothing.boxes.shape == (0, 4) and "nothing" in repr(nothing)
    assert np.array_equal(nothing.draw(), cv2.imread(str(SHAPES_PICTURE)))
    assert_same(Detector.load(SHAPES, classes=["circle"])(SHAPES_PICTURE), circles)


@pytest.mark.parametrize(
    ("classes", "masks", "channels"), [(1, [1], 1), (1000, [2, 1], 3), (2, [1, 3, 2, 1, 1], 4)]
)
def test_unusual_networks(classes, masks, channels):
    heads = "".join(
        f"[route] layers=0 [conv] filters={count * (classes + 5)} stride={n + 1} activation=linear "
        f"[yolo] classes={classes} num=3 anchors=4,4,8,8,9,20 mask={','.join('012'[:count])} "
        for n, count in enumerate(masks)
    )
    network = random_network(
        graph_of(f"[conv] filters=4 stride=8 {heads}", f"width=48 height=24 channels={channels}")
    )
    found = Detector(network, thresh=0, nms=1)(SHAPES_PICTURE)
    cells = [head.shape.width * head.shape.height for head in network.graph.heads]
    assert len(found) == np.dot(cells, masks) * classes


def test_sources(cli):
    os.makedirs("my pictures/é")
    for name in ("a[1].JPG", "é/b.jpeg", "._a.jpg"):
        shutil.copy(SHAPES_PICTURE, f"my pictures/{name}")
    Path("my pictures/list.txt").write_text("é\\b.jpeg\nmy pictures/a[1].JPG\n", "utf-8")
    sources = "my pictures", "my*/**/*.jpeg", "my pictures/list.txt", "my pictures/a[1].JPG"
    frames = json.loads(cli("detect", SHAPES, *sources, "--json", "-").out)
    assert [Path(frame["filename"]).name[0] for frame in frames] == list("abbbaa")
    assert len(os.listdir("predictions")) == 6
    assert "No image or video matches" in cli("detect", SHAPES, "*.png", status=1).err


@posix_only
def test_linked_folders_are_searched_once(detector):
    os.makedirs("all")
    os.makedirs("elsewhere")
    shutil.copy(SHAPES_PICTURE, "elsewhere")
    os.symlink("../elsewhere", "all/linked")
    os.symlink("../all", "elsewhere/loop")
    assert [Path(found.source).parent.name for found in detector.stream("all")] == ["linked"]


def test_bad_image_among_good_ones(cli):
    Path("cut.jpg").write_bytes(SHAPES_PICTURE.read_bytes()[:5000])
    Path("text.jpg").write_text("hello")
    sources = "cut.jpg", "text.jpg", "absent.jpg", SHAPES_PICTURE
    errors = cli("detect", SHAPES, *sources, "--json", "a.json", status=1).err
    assert all(name in errors for name in sources[:3])
    assert len(json.loads(Path("a.json").read_text())) == 1


def test_users_pictures_are_never_replaced(cli):
    os.mkdir("other")
    for path in ("shapes.jpg", "other/shapes.jpg"):
        shutil.copy(SHAPES_PICTURE, path)
    for out in (".", "other", "other"):
        cli("detect", SHAPES, "shapes.jpg", "--out", out)
    cli("detect", SHAPES, "shapes.jpg", "--out", "shapes.jpg", status=1)
    cli("detect", SHAPES, "shapes.jpg", "--json", "shapes.jpg", status=1)
    assert sorted(os.listdir("other")) == ["shapes-2.jpg", "shapes.jpg"]
    for path in ("shapes.jpg", "other/shapes.jpg"):
        assert Path(path).read_bytes() == SHAPES_PICTURE.read_bytes()


def test_labels_are_replaced_only_on_request(cli, detector):
    command = "detect", SHAPES, SHAPES_PICTURE, "--no-save", "--save-labels", "labels"
    cli(*command)
    found = detector(SHAPES_PICTURE).clipped()
    rows = np.loadtxt("labels/shapes.txt")
    np.testing.assert_allclose(rows, np.c_[found.class_ids, found.relative], atol=1e-4)
    Path("labels/shapes.txt").write_text("0 .5 .5 .1 .1")
    assert "shapes.txt" in cli(*command, status=1).err
    assert Path("labels/shapes.txt").read_text() == "0 .5 .5 .1 .1"
    cli(*command, "--overwrite", "--classes", "circle,2")
    assert set(np.loadtxt("labels/shapes.txt")[:, 0]) == {0, 2}


def test_names_stay_text(cli):
    names = ['say "hi" \\', "[red]<b>$x$", "猫 :smile:"]
    Path("odd.names").write_text("\n".join(names), "utf-8")
    printed = cli("detect", SHAPES, SHAPES_PICTURE, "--names", "odd.names", "--json", "a.json").out
    (frame,) = json.loads(Path("a.json").read_text())
    assert {entry["name"] for entry in frame["objects"]} == set(names)
    assert all(name in printed for name in names)


@pytest.fixture
def colour_classifier():
    Path("c.cfg").write_text(cfg_text("[avgpool] [softmax]"))
    Network.load("c.cfg").save("c.weights")
    Path("c.names").write_text("red\ngreen\nblue")


def test_classify(cli, colour_classifier):
    picture = np.zeros((40, 200, 3), np.uint8)
    picture[..., 0] = 255
    picture[:, 70:130] = (0, 0, 255)  # Only the centre is red.
    cv2.imwrite("a.png", picture)
    best = Classifier.load("c.cfg", "c.weights")(picture)[0]
    assert best.name == "red" and best.score == pytest.approx(np.e / (np.e + 2))
    assert cli("classify", "c.cfg", "c.weights", "a.png", "--top", 1).out.split() == [
        "a.png:",
        "57.61%",
        "red",
    ]
    assert "pydarknet classify" in cli("detect", "c.cfg", "c.weights", "a.png", status=1).err
    assert "pydarknet detect" in cli("classify", SHAPES, "a.png", status=1).err


def test_a_negative_top_is_refused_before_any_image(colour_classifier):
    classifier = Classifier.load("c.cfg", "c.weights")
    for call in (classifier, classifier.in_files):
        with pytest.raises(DarknetError, match="top is a number of classes"):
            call([], -1)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_classify_keeps_its_order_and_goes_on_after_bad_files(cli, threads, colour_classifier):
    colours = {"red": (0, 0, 255), "green": (0, 255, 0), "blue": (255, 0, 0)}
    names = np.random.default_rng(0).choice(list(colours), 30)
    expected = {f"{n}.png": name for n, name in enumerate(names)}
    for path, name in expected.items():
        cv2.imwrite(path, np.full((20, 30, 3), colours[name], np.uint8))
    Path("7.png").write_text("not a picture")
    sources = [write_video("clip.mp4", 1), *expected]
    printed = cli("classify", "c.cfg", "c.weights", *sources, "--top", 1, status=1)
    del expected["7.png"]
    assert printed.out == "".join(f"{a}:\n   57.61%  {b}\n" for a, b in expected.items())
    assert "7.png" in printed.err and "clip.mp4 is a video" in printed.err


def test_help_and_info_leave_torch_alone():
    for arguments in (["--help"], ["info", ROOT / "cfg/yolov4.cfg"]):
        imports = run_python("-X", "importtime", "-m", "pydarknet", *arguments).stderr
        assert "pydarknet.cli" in imports and "torch" not in imports and "cv2" not in imports
