"""The fast recipe, and the options that steer a run."""

import csv
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SHAPES, SMALL, run_python, same

from pydarknet import DarknetError, evaluate, train
from pydarknet.data.samples import Sample
from pydarknet.training import fast, loop, monitor
from pydarknet.training.history import Row
from pydarknet.training.recipe import Recipe
from pydarknet.zoo.loading import load_graph, load_weights

CFG = ROOT / "examples/shapes.cfg"


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.fixture
def scripted(monkeypatch):
    """Measure after every iteration, and find the given APs."""

    def install(*aps):
        def validate(weights, *_):
            ap = aps[weights.seen // weights.graph.net.batch - 1]
            return {"map": 1 - ap, "ap": ap, "precision": 0.5, "recall": 0.5}

        monkeypatch.setattr(loop, "validate", validate)
        for kind in (Recipe, fast.FastRecipe):
            monkeypatch.setattr(kind, "measures", lambda *_: True)

    return install


def test_fast_keeps_a_good_model_good_and_leaves_plain_files(shapes_data):
    trained = train(shapes_data, SHAPES, recipe="fast", iterations=20, device="cpu")
    report = evaluate(shapes_data, trained.cfg, trained.best_weights, coco=True)
    assert report.map > 0.95 and trained.best_map == pytest.approx(report.map, abs=1e-3)
    assert trained.best_scores["ap"] == pytest.approx(report.coco["ap"], abs=0.02)
    assert not load_graph(trained.cfg).needs_pydarknet
    assert load_graph(trained.cfg).heads[0].jitter == load_graph(SHAPES).heads[0].jitter


def test_fast_picks_its_length_and_rate_from_the_data():
    def rate(boxes, iterations=100):
        return fast.usual_rate([Sample(Path(), np.zeros((boxes, 5)))] * 160, 16, iterations, True)

    assert [fast.usual_length(images, 16, True) for images in (10, 256, 10_000)] == [
        300,
        650,
        10_000,
    ]
    assert fast.usual_length(10_000, 64, False) == 10_000
    assert [rate(1), rate(16), rate(900), rate(1, 400)] == [0.00028, 0.0011, 0.002, 0.0002]


@pytest.mark.parametrize(("recipe", "best"), [("fast", 2), ("darknet", 1)])
def test_patience_and_the_choice_of_best(recipe, best, shapes_data, scripted):
    scripted(0.1, 0.6, 0.5, 0.4, 0.3, 0.7, 0.2, 0.2)
    options = {"recipe": recipe, "iterations": 8, "batch": 4, "patience": 2}
    trained = train(shapes_data, SMALL, **options)
    assert load_weights(SMALL, trained.best_weights).seen == 4 * best
    assert load_weights(SMALL, trained.weights).seen == 4 * (best + 2)
    assert train(shapes_data, SMALL, resume=True).network.seen == 4 * (best + 2)
    assert train(shapes_data, SMALL, resume=True, patience=0).network.seen == 4 * 8


def test_a_checkpoint_remembers_every_option(shapes_data, cli):
    options = "--recipe fast --epochs 1.5 --batch 6 --lr 0.0123 --freeze 2 --tensorboard board"
    cli("train", shapes_data, CFG, SHAPES, *options.split(), "--backup", "whole")
    seen = []
    paused = train(
        shapes_data,
        CFG,
        SHAPES,
        recipe="fast",
        epochs=1.5,
        batch=6,
        lr=0.0123,
        freeze=2,
        tensorboard="events",
        callback=lambda progress: seen.append(progress) or progress.iteration == 2,
    )
    assert [(x.iteration, x.iterations) for x in seen] == [(1, 6), (2, 6)]
    assert paused.weights.name == "shapes_last.weights" and seen[0].rate == 0.0123
    assert not os.path.exists("backup/shapes_final.weights")
    cli("train", shapes_data, CFG, "--resume")
    assert same("backup/shapes_final.weights", "whole/shapes_final.weights")

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("events").Reload()
    rows = table("backup/shapes_metrics.csv")
    logged = [event.value for event in events.Scalars("loss/box")]
    assert logged == pytest.approx([float(row["box"]) for row in rows], rel=1e-4)
    for name in ("map", "ap", "precision", "recall"):
        assert events.Scalars(f"valid/{name}")[-1].value == pytest.approx(
            float(rows[-1][name]), 1e-4
        )


@pytest.mark.parametrize("recipe", ["darknet", "fast"])
def test_freeze_and_lr(recipe, shapes_data):
    options = {"iterations": 4, "batch": 2, "lr": 1e-4, "freeze": 3}
    after = train(shapes_data, CFG, SHAPES, recipe=recipe, **options).network.weights().tensors
    for key, values in load_weights(SHAPES).tensors.items():
        assert np.array_equal(after[key], values) == (int(key[0]) < 3), key
    assert max(float(row["rate"]) for row in table("backup/shapes_metrics.csv")) == 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1, "iterations": 1}, "not both"),
        ({"epochs": 0}, "above 0"),
        ({"lr": float("nan")}, "above 0"),
        ({"recipe": "quick"}, "darknet or fast"),
        ({"freeze": 99}, "nothing to train"),
        ({"freeze": 1}, "layer 0 at random"),
        ({"patience": -1}, "from 0"),
    ],
)
def test_bad_options(options, message, shapes_data):
    with pytest.raises(DarknetError, match=message):
        train(shapes_data, SMALL, **options)
    assert not os.path.exists("backup")


def test_a_failing_callback_loses_nothing(shapes_data):
    with pytest.raises(ZeroDivisionError):
        train(shapes_data, SMALL, callback=lambda progress: 1 / (progress.iteration - 2) and None)
    assert load_weights(SMALL, "backup/small_last.weights").seen == 8


@pytest.mark.parametrize(("seconds", "said"), [(0.1, "10 minutes."), (30, "2 days. To shorten it")])
def test_the_forecast(seconds, said, monkeypatch, caplog):
    caplog.set_level("INFO", "pydarknet")
    clock = [0]
    monkeypatch.setattr(monitor.time, "monotonic", lambda: clock[0])
    graph = load_graph("yolov4-tiny").edited({-1: {"max_batches": 6000}})
    with monitor.Monitor(Recipe(graph), 0, torch.device("cpu")) as shown:
        for n in range(1, 9):
            clock[0] += seconds
            shown.iteration(Row(n, 1, 1, 1, 0, 0, 1))
    (forecast,) = re.findall("will take about (.*)", caplog.text)
    assert forecast.startswith(said) and ("--recipe fast" in forecast) == (seconds == 30)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
def test_two_processes_stop_together(shapes_data):
    Path("run.py").write_text(
        "import pydarknet\n"
        f"trained = pydarknet.train({str(shapes_data)!r}, {str(SMALL)!r}, recipe='fast',\n"
        "    device='cpu', callback=lambda progress: progress.iteration == 3)\n"
        "assert trained.network.seen == 48\n"
    )
    run_python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "run.py")
