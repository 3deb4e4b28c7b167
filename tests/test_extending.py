"""The page on extending, and its example, do what they say."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from conftest import ROOT, SHAPES, SHAPES_PICTURE, assert_same, write_shapes

from pydarknet import Detector, Network
from pydarknet.model.layers import SECTIONS


@pytest.fixture(autouse=True)
def forget_sections(monkeypatch):
    builtin = set(SECTIONS)
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield
    sys.modules.pop("mine", None)
    for name in set(SECTIONS) - builtin:
        del SECTIONS[name]


def test_the_attention_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["attention.py", "3"])
    runpy.run_path(str(ROOT / "examples/attention.py"), run_name="__main__")
    assert re.search(r"(?s)baseline.*9\d\.\d%|baseline.*100\.0%", capsys.readouterr().out)
    assert Network.load("attention/modified").blocks[5].gain.all()
    assert "extra" in Path("attention/modified/attention_metrics.csv").read_text()
    found = Detector("attention/modified")(SHAPES_PICTURE)
    del SECTIONS["self_attention"]
    assert len(found) == 4
    assert_same(Detector("attention/attention.onnx")(SHAPES_PICTURE), found)


@pytest.mark.slow
def test_the_page(cli):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    Path("mine.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    Path("se.cfg").write_text(re.search(r"(?s)```ini\n(.*?)```", page)[1])
    write_shapes(Path("my-data"), train=4, valid=2)
    commands = re.findall(r"(?m)^pydarknet (.*)", page)
    for command in commands:
        words = [SHAPES if x == "examples/shapes.pt" else x for x in shlex.split(command)]
        cli(*words, *(["--iterations", 2, "--batch", 2] if "train" in words else []))
    assert Network.load("runs/se").graph.layers[5].parameters == 2 * 64 * 8 + 8 + 64
