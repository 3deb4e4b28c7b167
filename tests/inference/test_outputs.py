"""What `detect` and `convert` write, and what they must never replace."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import ROOT, SHAPES, SHAPES_PICTURE, same, write_video
from matplotlib.figure import Figure
from PIL import Image

from pydarknet import DarknetError, Detections, Network
from pydarknet.util import fonts

PICTURE = cv2.imread(str(SHAPES_PICTURE))


@pytest.mark.parametrize("name", ["other.weights", "other.pt", "other.conv.3"])
def test_convert_replaces_another_model_only_on_request(cli, shapes, name):
    other = Network.load(ROOT / "tests/fixtures/model-v1.pt")
    other.save(name)
    before = Path(name).read_bytes()
    assert "--overwrite" in cli("convert", *shapes, name, status=1).err
    assert Path(name).read_bytes() == before
    cli("convert", *shapes, name, "--overwrite")
    assert Path(name).read_bytes() != before
    cli("convert", *shapes, name)  # The same again loses nothing.


def test_json_never_replaces_a_file_that_was_found(cli, shapes, shapes_data):
    names = shapes[0].with_suffix(".names")
    commands = [
        (names, ["detect", *shapes, SHAPES_PICTURE, "--json"]),
        (names, ["map", shapes_data, *shapes, "--json"]),
        (Path("set/valid/0.txt"), ["map", shapes_data, *shapes, "--results"]),
        (Path("set/valid/0.jpg"), ["check", shapes_data, "--json"]),
        (names, ["detector", "test", shapes_data, *shapes, SHAPES_PICTURE, "-dont_show", "-out"]),
    ]
    for path, command in commands:
        before = path.read_bytes()
        assert path.name in cli(*command, path, status=1).err
        assert path.read_bytes() == before


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_out_replaces_a_drawing_but_not_a_photo(cli, suffix):
    cv2.imwrite(f"photo.{suffix}", PICTURE[::-1])
    shutil.copy(f"photo.{suffix}", "copy")
    cli("detect", SHAPES, SHAPES_PICTURE, "--out", f"photo.{suffix}", status=1)
    assert same(f"photo.{suffix}", "copy")
    for _ in range(2):
        cli("detect", SHAPES, SHAPES_PICTURE, "--out", f"drawing.{suffix}")
    assert cv2.imread(f"drawing.{suffix}").shape == PICTURE.shape
    assert Image.open(f"drawing.{suffix}").convert("RGB").size == (480, 320)


def test_a_drawing_replaces_only_a_drawing_of_its_source(cli):
    for day, width in (("day1", 480), ("day2", 300)):
        os.mkdir(day)
        cv2.imwrite(f"{day}/IMG_0001.jpg", PICTURE[:, :width])
    for day in ("day1", "day2", "day2", "day1"):
        cli("detect", SHAPES, day)
    widths = {path.name: Image.open(path).width for path in Path("predictions").iterdir()}
    assert widths == {"IMG_0001.jpg": 480, "IMG_0001-2.jpg": 300}


def test_drawings_are_not_sources(cli):
    os.mkdir("photos")
    shutil.copy(SHAPES_PICTURE, "photos")
    for source in ("photos", "photos", "photos/*"):
        cli("detect", SHAPES, source, "--out", "photos", "--save-labels", "photos")
    assert sorted(os.listdir("photos")) == ["shapes-2.jpg", "shapes.jpg", "shapes.txt"]
    assert "shapes-2.jpg:" in cli("detect", SHAPES, "photos/shapes-2.jpg", "--no-save").out


def test_drawing_that_cannot_be_saved(cli):
    cv2.imwrite("wide.png", np.zeros((2, 66_000, 3), np.uint8))
    errors = cli("detect", SHAPES, "wide.png", SHAPES_PICTURE, "--json", "a.json", status=1).err
    assert "wide.jpg" in errors and "a.json" not in errors
    assert os.listdir("predictions") == ["shapes.jpg"]
    assert len(json.loads(Path("a.json").read_text())) == 2


def drawn(name, background=(0, 0, 0)):
    image = np.full((480, 640, 3), background, np.uint8)
    boxes = np.float32([[100, 100, 300, 300]])
    return Detections(boxes, np.ones(1), np.zeros(1, int), [name], (640, 480), image).draw()


@pytest.fixture
def fresh_fonts():
    yield
    fonts._font_for.cache_clear()
    fonts._note_missing_font.cache_clear()


def test_names_in_other_scripts_get_a_font():
    if fonts.lettering("猫", "?").text == "?":
        pytest.skip("needs a font with Chinese letters")
    assert not np.array_equal(drawn("猫"), drawn("犬"))  # Empty boxes would be alike.


def test_without_a_font_they_are_numbered(fresh_fonts, monkeypatch, caplog):
    fonts._font_for.cache_clear()
    fonts._note_missing_font.cache_clear()
    monkeypatch.setattr(fonts, "installed_fonts", list)
    for name in ("猫", "고양이"):
        assert np.array_equal(drawn(name), drawn("class 0"))
    assert not np.array_equal(drawn("кот"), drawn("class 0"))
    (note,) = caplog.messages
    assert "class numbers" in note


def test_lines_show_on_their_own_colour():
    ink = drawn("a")[200, 100]
    across = drawn("a", background=ink)[200, 90:110]
    assert (drawn("a")[200, 90:110] == ink).all(1).sum() >= 2
    assert (across == 0).all(1).sum() == 2


@pytest.mark.charts
@pytest.mark.parametrize(
    ("mine", "command"),
    [
        ("f1.png", "map DATA CFG WEIGHTS --plots ."),
        ("predictions.jpg", "detector test DATA CFG WEIGHTS set/valid/0.jpg -dont_show"),
        ("chart.png", "train DATA CFG --iterations 1 --batch 2 --backup ."),
        ("anchors.txt", "detector calc_anchors DATA -width 64 -height 64"),
    ],
)
def test_a_fixed_name_spares_the_users_file(mine, command, cli, shapes, shapes_data):
    if mine.endswith(".txt"):
        Path(mine).write_text("my notes")
    else:
        Figure().savefig(mine)  # Such a chart is no more ours than a photo is.
    shutil.copy(mine, "copy")
    words = {"DATA": shapes_data, "CFG": shapes[0], "WEIGHTS": shapes[1]}
    numbered = mine.replace(".", "-2.")
    assert numbered in cli(*(words.get(word, word) for word in command.split())).err
    assert same(mine, "copy") and os.path.getsize(numbered)


def test_save_replaces_only_a_drawing(detector):
    found = detector(SHAPES_PICTURE)
    found.save("drawing.jpg")
    found.save("drawing.jpg")
    shutil.copy(SHAPES_PICTURE, "photo.jpg")
    with pytest.raises(DarknetError, match="not one of our drawings"):
        found.save("photo.jpg")


def test_a_terminal_gets_a_summary_and_a_pipe_each_frame(cli, monkeypatch):
    arguments = "detect", SHAPES, write_video("a.mp4", 3), write_video("b.mp4", 1), "--no-save"
    assert cli(*arguments).out.count(" frame ") == 4
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli(*arguments, "--verbose").out.count(" frame ") == 4
    first, second = cli(*arguments).out.splitlines()
    assert first.startswith("a.mp4: 3 frames, with ") and "square in 3" in first
    assert second.startswith("b.mp4: 1 frame, with ")
