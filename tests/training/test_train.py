"""Training from the outside: what is learned, what is written, and what survives."""

import csv
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SHAPES,
    SMALL,
    every,
    graph_of,
    posix_only,
    random_network,
    run_python,
    same,
    samples_of,
    slow,
    variant,
)
from PIL import Image

from pydarknet import DarknetError, Network, evaluate, train
from pydarknet.data.loader import Batches, BatchRequest
from pydarknet.data.training_set import Scenes
from pydarknet.model.formats.pt import read_pt
from pydarknet.runtime import devices
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training import memory
from pydarknet.training.overrides import Overrides, effective_graph
from pydarknet.training.recipe import Recipe
from pydarknet.training.step import TrainStep
from pydarknet.zoo.loading import load_graph, load_weights
from pydarknet.zoo.transfer import carry_over

CPU = torch.device("cpu")


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
def test_learns_from_scratch(shapes_data, precision):
    if devices.why_unavailable(precision, devices.choose_device()):
        pytest.skip(f"needs {precision}")
    Path("a.cfg").write_text((ROOT / "examples/shapes.cfg").read_text().replace("0.003", "0.012"))
    shapes_data.write_text(shapes_data.read_text().replace("valid = valid", "valid = train"))
    trained = train(shapes_data, "a.cfg", iterations=400, batch=8, precision=precision)
    assert trained.best_map > 0.5
    assert evaluate(shapes_data, trained.cfg, "backup/a_best.weights").map == pytest.approx(
        trained.best_map, abs=1e-3
    )


@pytest.mark.parametrize("is_overflowing", [False, True])
def test_fp16_loss_scaling_leaves_the_update_as_it_is(is_overflowing, monkeypatch):
    """On the CPU, where users are refused fp16, for want of a GPU."""
    monkeypatch.setattr(devices, "why_unavailable", lambda *_: None)
    layers = "[conv] filters=8 stride=8 activation=swish [conv] filters=6 activation=linear"
    graph = graph_of(
        f"{layers} [yolo] classes=1 anchors=8,8", "width=32 height=32 channels=3 batch=2 decay=0"
    )
    batch = torch.rand(2, 3, 32, 32), torch.tensor([[0, 0, 0.4, 0.6, 0.3, 0.2]])
    before = random_network(graph).weights().tensors
    steps = {p: TrainStep(random_network(graph), ProcessGroup(CPU), p) for p in ("fp32", "fp16")}
    scale = 2.0**40 if is_overflowing else 256.0
    steps["fp16"].scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for step in steps.values():
        step(1, [batch])
    full, half = (step.network.weights().tensors for step in steps.values())
    assert steps["fp16"].state()["scaler"]["scale"] == (scale / 2 if is_overflowing else scale)
    for key, start in before.items():
        expected = 0 if is_overflowing else full[key] - start
        assert np.linalg.norm(half[key] - start - expected) < 0.01 * np.linalg.norm(
            full[key] - start
        )


@pytest.mark.charts
def test_files_of_a_run(cli, shapes_data):
    every(shapes_data, saveweights=4)
    log = cli("train", shapes_data, SMALL, "--size", "64x32").err
    assert "1/6: loss" in log and "6/6: mAP50" in log
    tags = "4.weights best.weights chart.png final.weights last.pt last.weights metrics.csv"
    assert set(os.listdir("backup")) == {
        "chart.png",
        "small.cfg",
        "small.names",
        *(f"small_{t}" for t in tags.split()),
    }
    network = Network.load("backup/small.cfg", "backup/small_final.weights")
    assert (network.graph.size, network.seen, network.names[2]) == ((64, 32), 24, "triangle")
    rows = list(csv.DictReader(Path("backup/small_metrics.csv").read_text().splitlines()))
    assert (
        [row["iteration"] for row in rows] == list("123456")
        and rows[-1]["map"]
        and not rows[0]["map"]
    )
    assert Image.open("backup/chart.png").width > 400


def test_seed_decides_the_run_and_workers_do_not(shapes_data):
    runs = [(1, 0), (1, 2), (2, 0)]
    a, b, c = (
        train(shapes_data, SMALL, seed=s, workers=w, backup=f"{s}{w}", device="cpu").weights
        for s, w in runs
    )
    assert same(a, b) and not same(a, c)


def test_an_earlier_run_is_never_overwritten(cli, shapes_data):
    cli("train", shapes_data, SMALL)
    shutil.copy("backup/small_final.weights", "first")
    assert "--resume" in cli("train", shapes_data, SMALL, "--seed", 5, status=1).err
    assert "6 of 6" in cli("train", shapes_data, SMALL, "backup/small_last.weights", status=1).err
    cli("train", shapes_data, SMALL, "--resume")
    assert same("first", "backup/small_final.weights")
    cli("train", shapes_data, SMALL, "backup/small_last.weights", "--clear")
    assert same("first", "backup/small-earlier-1/small_final.weights")
    assert Network.load(SMALL, "backup/small_final.weights").seen == 24


def test_users_cfg_in_the_backup_folder_is_kept(cli, shapes_data):
    cli("train", shapes_data, variant(), "--backup", ".", "--iterations", 2, status=1)
    cli("train", shapes_data, "small.cfg", "--backup", ".")
    assert same("small.cfg", SMALL)


def test_only_checkpoint_names_continue(cli, shapes_data):
    every(shapes_data, saveweights=4)
    cli("train", shapes_data, SMALL)
    assert (
        "after iteration 4"
        in cli("train", shapes_data, SMALL, "backup/small_4.weights", "--backup", "b").err
    )
    assert (
        "1/6: loss"
        in cli("train", shapes_data, SMALL, "backup/small_final.weights", "--backup", "c").err
    )


def test_resume_keeps_a_better_best(shapes_data, shapes):
    cfg, weights = shapes
    good = train(shapes_data, cfg, weights, iterations=4, batch=4).best_map
    shutil.copy("backup/shapes_best.weights", "good")
    cfg.write_text(cfg.read_text().replace("learning_rate=0.003", "learning_rate=2"))
    assert train(shapes_data, cfg, resume=True, iterations=7).best_map == good > 0.9
    assert same("good", "backup/shapes_best.weights")


def start(data, cfg, *flags):
    command = [sys.executable, "-m", "pydarknet", "train", data, cfg, "--device", "cpu", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)


def wait_for(process, text):
    assert any(text in line for line in process.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "recipe"), [("", "darknet"), ("adam=1", "darknet"), ("", "fast")]
)
def test_killed_at_random_moments(shapes_data, extra, recipe):
    every(shapes_data, savelast=15)
    cfg = variant(
        ("max_batches=6", f"max_batches=150\n{extra}"), ("iou_loss", "random=1\niou_loss")
    )
    options = {"recipe": recipe, "iterations": 150, "batch": 4, "device": "cpu"}
    unbroken = train(shapes_data, cfg, backup="whole", **options)
    moments = random.Random(extra)
    for _ in range(3):
        process = start(shapes_data, cfg, "--resume", *(f"--{k}={x}" for k, x in options.items()))
        wait_for(process, "Training on")
        time.sleep(moments.uniform(0.5, 2))
        process.kill()
        process.communicate()
    assert same(train(shapes_data, cfg, resume=True, **options).weights, unbroken.weights)
    assert same("backup/small_metrics.csv", "whole/small_metrics.csv")


@posix_only
@pytest.mark.parametrize("stop", [slow(signal.SIGINT), signal.SIGTERM])
def test_signal_saves_first(shapes_data, stop):
    process = start(shapes_data, SMALL, "--iterations", "100000", "--batch", "8", "--workers", "1")
    wait_for(process, "1/100000")
    process.send_signal(stop)
    errors = process.communicate(timeout=60)[1]
    state = read_pt("backup/small_last.pt").training
    assert process.returncode == 130 and f"after iteration {state['iteration']}." in errors
    assert state["overrides"]["batch"] == 8 and "Traceback" not in errors


def test_checkpoint_of_format_1_resumes(shapes_data):
    os.mkdir("backup")
    shutil.copy(ROOT / "tests/fixtures/checkpoint-v1.pt", "backup/small_last.pt")
    saved = read_pt("backup/small_last.pt")
    step = TrainStep(Network(saved), ProcessGroup(CPU))
    step.optimizer.restore(saved.training["update"])
    torch.testing.assert_close(step.optimizer.state(), saved.training["update"])
    assert len(step.optimizer.state()["optimizer"]["0.conv.weight"]["momentum_buffer"]) == 16
    train(shapes_data, SMALL, resume=True, iterations=8)
    state = read_pt("backup/small_last.pt").training
    assert (state["iteration"], state["overrides"]["seed"]) == (8, 3)
    torch.testing.assert_close(state["history"][:6, :8], saved.training["history"], equal_nan=True)


@posix_only
@pytest.mark.parametrize(
    ("subdivisions", "norm"),
    [slow(1, 0), slow(4, 0), (2, 1), slow(4, 1)],
    ids=["plain", "4", "norm", "norm 4"],
)
def test_two_processes_match_one(shapes_data, subdivisions, norm):
    """A mini-batch has the same images in either case, so batch norm has the same statistics."""
    cfg = variant(
        ("batch_normalize=1", f"batch_normalize={norm}"),
        ("cbn=1", ""),
        ("probability=0.1", f"probability={0.1 * norm}"),
        ("batch=4", "batch=8"),
        ("subdivisions=2", f"subdivisions={subdivisions}"),
    )
    alone = train(shapes_data, cfg, backup="one", device="cpu").network.weights()
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run_python(
        *launcher, "-m", "pydarknet", "train", shapes_data, cfg, "--device", "cpu", env=environment
    )
    together = load_weights(cfg, "backup/small_final.weights")
    assert together.seen == alone.seen
    for key, values in alone.tensors.items():
        if "running" not in key:
            np.testing.assert_allclose(together.tensors[key], values, atol=1e-6)
        else:  # They follow the first process's images, at the pace of all of them.
            start = 1 if key.endswith("var") else 0
            assert np.linalg.norm(together.tensors[key] - values) < 0.2 * np.linalg.norm(
                values - start
            )


def test_divergence_leaves_the_last_good_checkpoint(cli, shapes_data):
    every(shapes_data, savelast=1)
    cfg = variant(("max_batches=6", "max_batches=99\npolicy=steps\nsteps=3\nscales=1e30"))
    assert "last good checkpoint" in cli("train", shapes_data, cfg, status=1).err
    assert Network.load(cfg, "backup/small_last.weights").seen >= 8
    assert not os.path.exists("backup/small_final.weights")


def test_problems_come_before_the_first_iteration(cli, shapes_data):
    Path("file").touch()
    assert "Cannot write" in cli("train", shapes_data, SMALL, "--backup", "file/x", status=1).err
    Path("set/valid/3.jpg").write_text("broken")
    assert "3.jpg" in cli("train", shapes_data, SMALL, status=1).err
    assert not os.path.exists("backup")
    shapes_data.write_text("train = train")
    assert train(shapes_data, SMALL).best_map is None


def test_effective_recipe(caplog):
    caplog.set_level("INFO", "pydarknet")
    net = effective_graph(load_graph("yolov4"), 5, Overrides()).net
    assert (net.max_batches, net.steps, net.burn_in) == (10_000, (8000, 9000), 1000)
    net = effective_graph(load_graph("yolov4"), 3, Overrides(400, 16)).net
    assert (net.steps, net.burn_in, net.subdivisions) == ((320, 360), 100, 2)
    assert net.learning_rate == pytest.approx(0.0013 / 4)
    testing = load_graph(variant(("batch=4", "batch=1"), ("subdivisions=2", "subdivisions=1")))
    net = effective_graph(testing, 3, Overrides()).net
    assert (net.batch, net.subdivisions, net.learning_rate) == (
        64,
        16,
        0.001,
    ) and "batch=1" in caplog.text


def test_memory(monkeypatch, caplog):
    footprint = memory.Footprint(Recipe(load_graph("yolov4")), ProcessGroup(CPU), torch.float32)
    monkeypatch.setattr(memory, "free_memory", lambda _: 16e9)
    assert footprint.subdivisions_that_fit() == 32
    assert "raising subdivisions to 32" in caplog.text
    monkeypatch.setattr(memory, "free_memory", lambda _: 2e9)
    with pytest.raises(DarknetError, match="smaller --size"):
        footprint.subdivisions_that_fit()


def test_heads_keep_the_rows_that_still_fit(shapes_data):
    source = load_weights(SHAPES)
    graph = effective_graph(source.graph, 4, Overrides())
    model = carry_over(source, graph, ["star", "Triangle", "moon", "circle"]).weights
    old, new = (m.tensors["6.conv.weight"].reshape(3, -1, 64) for m in (source, model))
    assert np.array_equal(new[:, [0, 1, 2, 3, 4, 6, 8]], old[:, [0, 1, 2, 3, 4, 7, 5]])
    assert torch.tensor(model.tensors["6.conv.bias"][5]).sigmoid() == pytest.approx(1 / 4)
    assert np.array_equal(model.tensors["5.norm.running_var"], source.tensors["5.norm.running_var"])


@pytest.mark.parametrize("start", ["model/shapes.weights", "a.pt", "a.conv.4"])
def test_fine_tuning_with_an_unchanged_cfg(cli, shapes, shapes_data, start):
    if not os.path.exists(start):
        cli("convert", *shapes, start)
    Path("set/shapes.names").write_text("a\nb\nc\nd")
    log = cli("train", shapes_data, shapes[0], start, "--iterations", 2, "--batch", 2).err
    assert "adapting the heads" in log and f"Carried over {4 if 'conv' in start else 7} of 7" in log
    tuned = load_weights("backup/shapes.cfg", "backup/shapes_final.weights")
    assert tuned.names == list("abcd") and tuned.seen == 4
    np.testing.assert_allclose(
        tuned.tensors["3.conv.weight"], load_weights(SHAPES).tensors["3.conv.weight"], atol=0.02
    )


def test_preview(cli, shapes_data):
    cli("train", shapes_data, SMALL, "--preview", "look")
    assert len(os.listdir("look")) == 16 + 1 and not os.path.exists("backup")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov3", "yolov4"])
def test_stock_cfgs_learn_on_blood_cells(name, shared, recorded):
    data = shared / "data/bccd/bccd.data"
    cfg = ROOT / f"cfg/{name}.cfg"
    _, weights = recorded(shared / f"reference/official/{name}.cfg")
    Path("a.data").write_text(f"classes = 3\ntrain = {data.with_name('train.txt')}")
    network = train("a.data", cfg, weights, iterations=2, batch=2, size=64, device="cpu").network
    shutil.rmtree("backup")
    samples = samples_of(data, "valid")
    images, truth = Batches(Scenes(samples, network.graph))[BatchRequest(1, range(2), (96, 96))].to(
        CPU
    )
    step = TrainStep(network, ProcessGroup(CPU))
    losses = [sum(step(1, [(images, truth)]).parts) for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]
