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

import cv2
import pytest
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    copy_folder,
    graph_of,
    random_network,
    run_python,
    same,
    write_shapes,
    write_video,
)

from pydarknet import Detector
from pydarknet.inference import outputs
from pydarknet.model.layers import SECTIONS


def page(name):
    return (ROOT / name).read_text("utf-8")


MIGRATION = page("docs/migration.md")
SHORT_RUN = ["--iterations", 2, "--batch", 2, "--size", 64]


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


@pytest.fixture
def checkout(shared, dog, monkeypatch):
    """The files that the README and the main pages speak of."""
    monkeypatch.setenv("PYDARKNET_MIRROR", (shared / "models").as_uri())
    copy_folder(ROOT / "cfg", "cfg")
    write_shapes(Path("my-data"), train=4, valid=2)
    os.mkdir("photos")
    shutil.copyfile(dog, "photo.jpg")
    shutil.copyfile(dog, "photos/a.jpg")
    Path("list.txt").write_text("photo.jpg\n")
    write_video("clip.mp4", 2)


def run_commands(text, cli):
    """Run a page's pydarknet commands in order, with short training runs. Returns their output."""
    printed = ""
    for line in re.findall(r"(?m)^pydarknet (.*)", "".join(blocks(text, "sh"))):
        arguments = shlex.split(line)
        printed += cli(*arguments, *(SHORT_RUN if arguments[0] == "train" else ())).out
    return printed


def run_scripts(text):
    """Run a page's Python in order, as one program. Returns its variables."""
    variables = {}
    for script in blocks(text, "python"):
        exec(script, variables)
    return variables


def test_the_first_result_of_the_readme(cli):
    copy_folder(ROOT / "examples", "examples")
    arguments = blocks(page("README.md"), "sh")[0].rpartition("/pydarknet ")[2].split()
    output = cli(*arguments)
    assert [(output.out + output.err).replace("\\", "/")] == blocks(page("README.md"), "text")
    shown, drawn = (cv2.imread(str(Path(x, "shapes.jpg"))) for x in (ROOT / "docs", "predictions"))
    assert (
        cv2.absdiff(shown, drawn).mean() < cv2.absdiff(shown, cv2.imread(arguments[-1])).mean() / 3
    )


def test_the_readme(checkout, cli):
    printed = run_commands(page("README.md"), cli)
    assert "photo.jpg: 1 dog, 1 truck, 1 bicycle, 1 car" in printed and "mAP at" in printed
    assert os.path.exists("mistakes/index.html")
    assert run_scripts(page("README.md"))["found"][0].name == "dog"


def test_the_page_on_detecting(checkout, cli, tiny):
    cli("download", "yolov4-tiny")
    run_commands(page("docs/detecting.md"), cli)
    assert len(json.loads(Path("found.json").read_text())) == 3
    assert same("unpacked/tiny.weights", tiny[1])
    assert run_scripts(page("docs/detecting.md"))["found"].frame == 2
    assert all(map(os.path.getsize, ["sure.jpg", "tiny.onnx", "predictions/clip.mp4"]))


def test_the_page_on_training(checkout, cli, tiny, brief_pruning):
    cli("download", "yolov4-tiny")
    cli("convert", *tiny, "tiny.conv.29")
    run_commands(page("docs/training.md"), cli)
    assert os.path.getsize("backup/yolov4-tiny-pruned25_final.weights")
    variables = run_scripts(page("docs/training.md"))
    assert variables["scores"].shape == (2, 2535, 80)
    assert variables["coarse"].shape == (1, 512, 13, 13)


def test_the_page_on_labelling(checkout, cli, shared):
    shutil.copyfile(shared / "data/photos/person.jpg", "photos/b.jpg")
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 1, (416, 416))
    for photo in ("photos/a.jpg", "photos/b.jpg"):
        video.write(cv2.resize(cv2.imread(photo), (416, 416)))
    video.release()
    before, after = page("docs/labelling.md").split("## 3.")
    run_commands(before, cli)
    # In place of the labelling tool, which would export what it was given, corrected.
    os.rename("to-label", "corrected")
    run_commands(after, cli)
    names = ["person", "vehicle", "circle", "square", "triangle"]
    assert Detector("backup", brief=True).names == names
    run_scripts(after)
    assert Path("all-as-voc/classes.txt").read_text().split() == names
    assert same("more-frames/labels/clip_frame_000002.txt", "frames/labels/clip_frame_000002.txt")


def test_the_worked_kernel(kernels, capsys):
    run_scripts(page("docs/kernels.md"))
    assert "fmul contract nsz <2 x float>" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["sections", "api"])
def test_generated_pages_are_current(name, capsys):
    runpy.run_path(str(ROOT / f"docs/{name}.py"))
    assert capsys.readouterr().out == page(f"docs/{name}.md")


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", path.read_text("utf-8")):
            assert (path.parent / target).exists(), (path.name, target)


def test_a_new_section_needs_only_its_definition():
    run_scripts(page("docs/architecture.md"))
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
