"""The docs and the examples do what they say."""

import configparser
import io
import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    graph_of,
    random_network,
    run_python,
    write_shapes,
    write_video,
)

from pydarknet import Detector
from pydarknet.inference import outputs
from pydarknet.model.layers import SECTIONS

MIGRATION = (ROOT / "docs/migration.md").read_text("utf-8")


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def project(cli):
    """The files that the migration page speaks of."""
    write_shapes(Path("data")).rename("data/obj.data")
    cli("convert", SHAPES, "yolo-obj.weights")
    cfg = Path("yolo-obj.cfg")
    cfg.write_text(cfg.read_text().replace("max_batches=2000", "max_batches=2"))
    shutil.copy(SHAPES_PICTURE, "photo.jpg")
    Path("list.txt").write_text("photo.jpg\ndata/valid/0.jpg\n")
    write_video("clip.mp4", 5)


def test_every_command_of_the_migration_page(project, cli, monkeypatch):
    monkeypatch.setattr(outputs, "why_no_window", lambda: "nobody would press a key")
    printed = ""
    for line in blocks(MIGRATION, "sh")[1].splitlines():
        command, _, source = line.partition(" < ")
        monkeypatch.setattr("sys.stdin", io.StringIO(Path(source).read_text() if source else ""))
        printed += cli(*shlex.split(command)[1:]).out
    assert printed.count("Objects:") == 5 and "(mAP@0.75)" in printed and "avg IoU" in printed
    assert len(json.loads(Path("result.json").read_text())) == 2
    assert len(Path("anchors.txt").read_text().split(",")) == 18
    made = "predictions.jpg photo.txt result.avi results/comp4_det_test_circle.txt"
    made += " backup/yolo-obj_final.weights"
    assert all(map(os.path.getsize, made.split()))


@pytest.mark.parametrize("script", blocks(MIGRATION, "python"), ids=["opencv", "darknet"])
def test_scripts_of_the_migration_page(project, script):
    assert run_python("-c", script).stdout == "4 objects\n"


def test_install_line_has_every_requirement_but_opencv():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = re.findall(r"^(?!opencv)\w+", setup["options"]["install_requires"], re.MULTILINE)
    assert blocks(MIGRATION, "sh")[0].split("pip install")[-1].split() == required


def test_table_of_sections_is_current():
    assert run_python(ROOT / "docs/sections.py").stdout == (ROOT / "docs/sections.md").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_a_new_section_needs_only_its_definition():
    exec(blocks((ROOT / "docs/architecture.md").read_text("utf-8"), "python")[0], {})
    try:
        graph = graph_of(
            "[conv] filters=6 activation=linear [clamp] limit=0 [yolo] classes=1 anchors=8,8"
        )
    finally:
        del SECTIONS["clamp"]
    assert set(Detector(random_network(graph), thresh=0.1)(SHAPES_PICTURE).scores) == {0.25}


@pytest.fixture
def example(monkeypatch, capfd):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        return capfd.readouterr().out

    return run


def test_detect_example(example):
    assert "circle 100% from" in example("detect", SHAPES_PICTURE, SHAPES)


def test_opencv_example(example, tiny, dog):
    assert "class 16 87% at [137 205 182 336]" in example("opencv_script", dog, *tiny)


def test_custom_loop_example(example, shapes_data):
    printed = example("custom_loop", shapes_data, ROOT / "examples/shapes.cfg")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", printed)))
    assert losses[-1] < losses[0] / 2


def test_training_example(example):
    assert "mAP50" in example("train_shapes", 3)
    assert Detector.load("shapes/shapes.pt").names == ["circle", "square", "triangle"]
    assert Path("shapes/valid/0.jpg").exists() and SHAPES.stat().st_size < 1e6
