"""`compare`: a table of several models."""

import csv
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import SHAPES, SHAPES_PICTURE

from pydarknet import DarknetError, Network, evaluate
from pydarknet.evaluation.comparison import compare
from pydarknet.inference import timing


@pytest.fixture
def classifier():
    layers = "[convolutional]\nfilters=2\nsize=1\nactivation=linear\n[avgpool]\n[softmax]"
    Path("classes.cfg").write_text(f"[net]\nwidth=8\nheight=8\nchannels=3\n{layers}")
    return Network.load("classes.cfg", names=["cat", "dog"])


def test_each_row_has_its_own_models_figures(shapes_data, cli):
    cli("convert", SHAPES, "=small.pt", "--size", "96x64")
    models = [SHAPES, "=small.pt"]
    rows = compare(shapes_data, models, csv="table.csv")
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert [line["model"] for line in saved] == [str(SHAPES), "'=small.pt"]
    assert rows[0].accuracy != rows[1].accuracy and rows[1].size == (96, 64)
    for model, row, line in zip(models, rows, saved, strict=True):
        report = evaluate(shapes_data, model)
        assert row.accuracy == {"mAP50": report.map_present, "mAP50-95": report.map50_95}
        assert f"{row.parameters:,} parameters, {row.bflops:.3f} BFLOPs" in cli("info", model).out
        figures = [*row.accuracy.values(), row.parameters, row.bflops, row.milliseconds]
        assert list(map(float, list(line.values())[2:])) == pytest.approx(figures, abs=1e-3)


def test_the_command_prints_the_table(shapes_data, cli):
    report = evaluate(shapes_data, SHAPES, size="96x64")
    header, row = cli("compare", shapes_data, SHAPES, "--size", "96x64").out.splitlines()
    assert header.split() == "model size mAP50 mAP50-95 parameters BFLOPs ms".split()
    assert row.split()[-6:-3] == ["96x64", f"{report.map_present:.2%}", f"{report.map50_95:.2%}"]
    printed = cli("compare", shapes_data, SHAPES, "--size", "96x64", "--csv", "-").out
    (line,) = csv.DictReader(printed.splitlines())
    assert float(line["mAP50"]) == pytest.approx(report.map_present, abs=1e-6)


def test_classifiers(classifier):
    for name in ("cat", "dog"):
        Path("pets/valid", name).mkdir(parents=True)
        shutil.copy(SHAPES_PICTURE, f"pets/valid/{name}")
    for _ in range(2):  # The second table replaces the first.
        (row,) = compare("pets", [classifier], csv="table.csv")
    assert row.accuracy == {"top-1": 0.5, "top-5": 1}


def test_what_is_refused(shapes_data, classifier):
    Path("mine.csv").write_text("model,notes")
    for models, options, message in [
        ([SHAPES, classifier], {}, "is a detector and classes.cfg a classifier"),
        (["classes.cfg"], {}, "not a whole model"),
        (SHAPES, {}, "list of the models"),
        ([SHAPES], {"csv": "mine.csv"}, "not a comparison of ours"),
    ]:
        with pytest.raises(DarknetError, match=message):
            compare(shapes_data, models, **options)


def test_times_are_warm_and_share_a_busy_spell(monkeypatch):
    """A made-up clock: a model is slow after another has run, and all are slow at first."""
    machine = SimpleNamespace(now=0.0, calls=[])

    class Model:
        def __init__(self, seconds):
            self.seconds = seconds

        def read(self, image):
            return image

        def __call__(self, image):
            is_cold = machine.calls[-1:] != [self]
            is_busy = len(machine.calls) < 25
            machine.now += self.seconds * (10 if is_busy else 1) + is_cold
            machine.calls.append(self)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    times = timing.time_in_turns([Model(0.002), Model(0.005)], ["a.jpg", "b.jpg"])
    assert times == pytest.approx([2, 5])
