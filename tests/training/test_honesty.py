"""Training's figures mean what they say, and no default spoils a run."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import writers
from conftest import ROOT, SHAPES, SMALL, every, graph_of, same, variant

from pydarknet import DarknetError, Network, TrainingSet, evaluate, train
from pydarknet.data.mirroring import handed_classes
from pydarknet.model.formats.pt import read_pt
from pydarknet.model.layers import SECTIONS, Layer
from pydarknet.model.weights import Weights
from pydarknet.training import fast, loop
from pydarknet.zoo.initialization import initialized
from pydarknet.zoo.loading import load_graph

BRIEFLY = {"iterations": 2, "batch": 2, "lr": 1e-6}


def drop_class(folder, class_id):
    for path in Path(folder).glob("*.txt"):
        lines = path.read_text().splitlines(True)
        path.write_text("".join(line for line in lines if not line.startswith(class_id)))


def test_figures_are_over_the_classes_that_have_truth(shapes_data):
    drop_class("set/valid", ("1", "2"))
    scores = train(shapes_data, SHAPES, **BRIEFLY).best_scores
    assert scores["map"] > 0.95 and scores["map"] >= scores["ap"]


def test_the_last_words_are_the_kept_weights_figures(cli, shapes_data, monkeypatch):
    found = iter([{"map": 0.65, "ap": 0.1}, {"map": 0.4, "ap": 0.3}])
    monkeypatch.setattr(loop, "validate", lambda *_: next(found))
    monkeypatch.setattr(fast.FastRecipe, "measures", lambda *_: True)
    printed = cli("train", shapes_data, SMALL, "--recipe", "fast", "--iterations", 2).out
    assert "small_best.weights has mAP50 40.00%" in printed and "To use it" in printed


@pytest.mark.parametrize(("has_boxes", "patience"), [(False, 1), (True, 1), (True, None)])
def test_patience_needs_something_to_wait_for(
    has_boxes, patience, shapes_data, monkeypatch, caplog
):
    """Without boxes, or before anything is learnt, or unasked."""
    score = 0.0 if patience else 0.5
    monkeypatch.setattr(loop, "validate", lambda *_: {"map": score, "ap": score})
    monkeypatch.setattr(fast.FastRecipe, "measures", lambda *_: True)
    if not has_boxes:
        drop_class("set/valid", "")
    trained = train(shapes_data, SMALL, recipe="fast", iterations=13, batch=2, patience=patience)
    assert trained.network.seen == 26
    assert ("no validation boxes" in caplog.text) == (trained.best_weights is None) != has_boxes


def test_a_run_that_learnt_nothing_says_so(cli, shapes_data):
    printed = cli("train", shapes_data, SMALL)
    assert "learnt next to nothing" in printed.err and "--preview" in printed.err
    assert "To use it" not in printed.out


@pytest.mark.parametrize(("recipe", "holds_out"), [("fast", True), ("darknet", False)])
def test_a_data_file_without_valid(recipe, holds_out, shapes_data, caplog):
    shapes_data.write_text("train = train\nnames = shapes.names")
    trained = train(shapes_data, SMALL, recipe=recipe, iterations=2)
    assert (trained.best_weights is not None) == holds_out
    assert ("has no `valid = ...` line" in caplog.text) != holds_out


def test_an_earlier_releases_run_keeps_its_split(shapes_data):
    shapes_data.write_text("train = train\nnames = shapes.names")
    os.mkdir("backup")
    shutil.copy(ROOT / "tests/fixtures/checkpoint-v1.pt", "backup/small_last.pt")
    assert train(shapes_data, SMALL, resume=True, recipe="fast", iterations=8).best_map is None


@pytest.mark.parametrize(
    ("names", "is_handed"),
    [
        ("turn_left,turn_right", True),
        ("stop,KeepRight", True),
        ("lefthand,face", True),
        ("eye_L,eye_R", True),
        ("b,d", True),
        ("digit_3,digit_8", True),
        ("zero,one", True),
        ("左転,右転", True),
        ("cat,dog,bright light,upright piano", False),
        ("class_0,class_1", False),
        ("猫,犬", False),
        ("vitamin_c,pill", False),
    ],
)
def test_classes_that_a_mirror_would_change(names, is_handed):
    assert bool(handed_classes(names.split(","))) == is_handed


@pytest.mark.parametrize("flip", ["", "flip=1"])
def test_such_classes_are_not_mirrored_unless_the_cfg_says(flip, shapes_data, caplog):
    Path("set/shapes.names").write_text("turn_left\nturn_right\nstop")
    cfg = variant(("[net]", f"[net]\n{flip}"))
    assert load_graph(train(shapes_data, cfg).cfg).net.flip == bool(flip)
    assert ("not mirrored" in caplog.text) != bool(flip)
    assert TrainingSet(shapes_data, Network.load(cfg))._scenes.graph.net.flip == bool(flip)


def test_arrows_are_told_apart(case, cli):
    cli(*case("mirrored-classes"))
    assert evaluate("data", "backup/det.cfg", "backup/det_best.weights").map > 0.9


def test_forgetting_is_foretold(shapes_data, cli):
    drop_class("set/train", "1")
    log = cli("train", shapes_data, SHAPES, "--iterations", 1, "--batch", 2).err
    warning = log[log.index("will be forgotten") : log.index("Training on")]
    assert "square" in warning and "circle" not in warning


def test_a_model_without_names_on_data_without_numbers(shapes, shapes_data):
    shapes[0].with_suffix(".names").unlink()
    data = writers.label_img(writers.read_shapes(shapes_data.parent))
    for path in Path(data).rglob("*.xml"):  # Their alphabetical order is no longer the model's.
        path.write_text(path.read_text().replace("circle", "wheel"))
    with pytest.raises(DarknetError, match="--names"):
        evaluate(data, *shapes)
    Path(data, "classes.txt").write_text("wheel\nsquare\ntriangle")
    assert evaluate(data, *shapes).map > 0.95


def test_classes_that_match_by_number_are_shown(shapes_data, caplog):
    Path("set/shapes.names").write_text("Kreis\nQuadrat\nDreieck")
    evaluate(shapes_data, SHAPES)
    assert "Kreis = circle" in caplog.text and "Dreieck = triangle" in caplog.text


@pytest.mark.parametrize(
    ("answer", "seen"),
    [(17, 24), ("text", 24), (True, 4), (np.float32(1) > 0, 4), (torch.ones(()) > 0, 4)],
    ids=repr,
)
def test_only_a_boolean_stops_a_run(answer, seen, shapes_data):
    assert train(shapes_data, SMALL, callback=lambda _: answer).network.seen == seen


@pytest.mark.parametrize("checkpoint", ["small_2.weights", "small_last.weights"])
def test_a_finished_run_survives_going_on_from_its_checkpoint(checkpoint, shapes_data):
    every(shapes_data, saveweights=2)
    train(shapes_data, SMALL)
    shutil.copytree("backup", "before")
    drop_class("set/train", "1")
    train(shapes_data, SMALL, f"backup/{checkpoint}", iterations=8)
    for name in ("final.weights", "best.weights", "last.weights", "last.pt", "metrics.csv"):
        assert same(f"before/small_{name}", f"backup/small-earlier-1/small_{name}")


def test_a_source_named_like_a_checkpoint_is_pruned(shapes, shapes_data, brief_pruning):
    cfg = shapes[0].rename("m-1.1.cfg")
    trained = train(shapes_data, cfg, shapes[1].rename("m-1_last.weights"), prune=0.5, **BRIEFLY)
    assert trained.pruning.after.flops <= 0.5 * trained.pruning.before.flops
    assert read_pt("backup/m-1.1-pruned50_last.pt").training["iteration"] == 2


def test_small_rates_are_plain_decimals(shapes_data):
    assert "learning_rate=0.0000625\n" in train(shapes_data, SMALL, lr=6.25e-5).cfg.read_text()


def test_parameters_that_would_not_be_saved_are_refused():
    class Gain(Layer, names="gain"):
        def stored(self):
            return []

        def parts(self):
            return {"factor": torch.nn.Parameter(torch.ones(1))}

    try:
        with pytest.raises(DarknetError, match=r"factor, which would not be saved.*Gain\.stored"):
            Network(initialized(Weights(graph_of("[gain]"))))
    finally:
        del SECTIONS["gain"]
