"""Darknet's command lines as people write them, on any system."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import SHAPES, SHAPES_PICTURE, SMALL, write_video

from pydarknet.cli import main
from pydarknet.errors import quote


def test_stale_class_count(case, cli):
    output = cli(*case("data-classes-stale"))
    assert "The names decide" in output.err and "square: 47%" in output.out


def test_darknets_detect(cli, shapes):
    counts = []
    for thresh in (0.2, 1):
        printed = cli("detect", *shapes, SHAPES_PICTURE, "-thresh", thresh, "-dont_show").out
        counts.append(printed.count("%\n"))
    assert counts == [4, 0] and os.path.exists("predictions.jpg")


def test_darknets_flags_among_our_own(cli):
    ours = cli("detect", SHAPES, SHAPES_PICTURE, "--no-save", "--thresh", 0.001).out
    assert cli("detect", SHAPES, SHAPES_PICTURE, "--no-save", "-thresh", 0.001).out == ours


def test_flags_before_the_command(cli, shapes_data):
    cli("detector", "-map", "-dont_show", "-verbose", "train", shapes_data, SMALL)
    model = "backup/small.cfg", "backup/small_final.weights"
    assert "mAP@0.75" in cli("-iou_thresh", 0.75, "detector", "map", shapes_data, *model).out


def test_json_of_a_demo(cli, shapes, shapes_data):
    flags = "-dont_show", "-json_file_output", "a.json"
    cli("detector", "demo", shapes_data, *shapes, write_video("clip.mp4", 3), *flags)
    frames = json.loads(Path("a.json").read_text())
    assert [(frame["frame_id"], len(frame["objects"])) for frame in frames] == [
        (1, 4),
        (2, 4),
        (3, 4),
    ]


def test_click_expands_no_wildcards(monkeypatch, capfd):
    """It does so on Windows, whenever it reads sys.argv itself."""
    for name in ("a1.jpg", "a[1].jpg"):
        shutil.copy(SHAPES_PICTURE, name)
    monkeypatch.setattr(sys, "argv", ["pydarknet", "detect", str(SHAPES), "a[1].jpg", "--no-save"])
    windows = type("os", (), vars(os) | {"name": "nt"})
    monkeypatch.setattr("click.core.os", windows)
    with pytest.raises(SystemExit):
        main()
    assert capfd.readouterr().out.startswith("a[1].jpg: ")


@pytest.mark.parametrize(
    ("platform", "expected"), [("linux", "'my runs/a.cfg'"), ("win32", '"my runs/a.cfg"')]
)
def test_printed_commands_suit_the_shell(monkeypatch, platform, expected):
    monkeypatch.setattr(sys, "platform", platform)
    assert (quote(Path("my runs/a.cfg")), quote(Path("runs/a.cfg"))) == (expected, "runs/a.cfg")
