"""No run is lost: not to a failure, to another run, or to a name."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import (
    ROOT,
    SHAPES,
    SMALL,
    copy_folder,
    every,
    posix_only,
    run_python,
    same,
    slow,
    variant,
)

from pydarknet import DarknetError, Network, train
from pydarknet.model.formats.pt import read_pt
from pydarknet.training.backup import Backup
from pydarknet.training.step import TrainStep
from pydarknet.zoo.loading import load_graph


@pytest.fixture
def before_iteration(monkeypatch):
    """Has something happen once, just before an iteration."""
    call = TrainStep.__call__

    def arrange(number, action):
        def step(self, n, *arguments):
            if n == number:
                monkeypatch.setattr(TrainStep, "__call__", call)
                action()
            return call(self, n, *arguments)

        monkeypatch.setattr(TrainStep, "__call__", step)

    return arrange


def saved_iteration(name="small"):
    return read_pt(f"backup/{name}_last.pt").training["iteration"]


def test_validation_image_deleted_during_the_run(shapes_data, before_iteration):
    unbroken = train(shapes_data, SMALL, backup="whole", device="cpu")
    before_iteration(2, lambda: os.rename("set/valid/3.jpg", "away.jpg"))
    with pytest.raises(DarknetError, match=r"3\.jpg"):
        train(shapes_data, SMALL, device="cpu")
    assert same("backup/small_final.weights", unbroken.weights) and saved_iteration() == 6
    os.rename("away.jpg", "set/valid/3.jpg")
    assert train(shapes_data, SMALL, resume=True, device="cpu").best_map == unbroken.best_map
    assert same("backup/small_best.weights", "whole/small_best.weights")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=posix_only)])
def test_training_images_deleted_during_the_run(shapes_data, before_iteration, workers):
    options = {"iterations": 60, "device": "cpu"}
    copy_folder("set/train", "copy")
    unbroken = train(shapes_data, SMALL, backup="whole", **options)
    before_iteration(1, lambda: [path.unlink() for path in Path("set/train").glob("*.jpg")])
    with pytest.raises(DarknetError, match=r"Cannot read .*\.jpg"):
        train(shapes_data, SMALL, workers=workers, **options)
    assert 1 <= saved_iteration() < 60
    copy_folder("copy", "set/train")
    assert same(train(shapes_data, SMALL, resume=True, device="cpu").weights, unbroken.weights)


def test_kill_between_the_last_checkpoint_and_its_reports(shapes_data):
    train(shapes_data, SMALL)
    os.rename("backup/small_metrics.csv", "whole.csv")
    train(shapes_data, SMALL, resume=True)
    assert same("backup/small_metrics.csv", "whole.csv")


def test_any_other_failure_saves_too(shapes_data, before_iteration):
    before_iteration(4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(shapes_data, SMALL)
    assert saved_iteration() == 3


@pytest.mark.charts
@pytest.mark.parametrize("held", ["small_metrics.csv", "small_chart.png", "chart.png"])
def test_report_that_another_program_holds(shapes_data, monkeypatch, caplog, held):
    replace = Path.replace

    def refusing(path, target):
        if Path(target).name == held:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refusing)
    every(shapes_data, savelast=2)
    assert train(shapes_data, SMALL).weights.exists() and saved_iteration() == 6
    assert f"{held}: Access is denied. Training goes on." in caplog.text


FAILING_SCRIPT = """
import sys
from pydarknet import train
from pydarknet.training.step import TrainStep

def fail(*_):
    print("ready", flush=True)
    sys.stdin.readline()
    raise {error}

TrainStep.__call__ = fail
try:
    train(*sys.argv[1:], workers=2, iterations=1000)
except BaseException as error:
    kept = error  # Its traceback holds the loader, as in a notebook.
"""


@pytest.mark.parametrize("error", ["RuntimeError", slow("KeyboardInterrupt")])
def test_failure_ends_the_workers(shapes_data, error):
    command = [sys.executable, "-c", FAILING_SCRIPT.format(error=error), shapes_data, SMALL]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    workers = psutil.Process(process.pid).children(recursive=True)
    process.communicate("\n", timeout=30)
    assert len(workers) >= 2 and not psutil.wait_procs(workers, timeout=10)[1]


@posix_only
def test_ctrl_c_twice_at_a_terminal(shapes_data):
    command = [sys.executable, "-m", "pydarknet", "train", shapes_data, SMALL]
    flags = ["--iterations", "100000", "--workers", "2"]
    process = subprocess.Popen(
        command + flags, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    assert any("1/100000" in line for line in process.stderr)
    workers = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert len(workers) >= 2 and not psutil.wait_procs(workers, timeout=10)[1]


def test_script_without_a_main_guard(shapes_data):
    Path("script.py").write_text(
        "import multiprocessing, sys\n"
        "from pydarknet import train\n"
        "multiprocessing.set_start_method('spawn')\n"
        "print(train(*sys.argv[1:], workers=1, device='cpu').weights)\n"
    )
    (weights,) = run_python("script.py", shapes_data, SMALL).stdout.splitlines()
    assert same(weights, train(shapes_data, SMALL, backup="alone", workers=0, device="cpu").weights)


def test_second_run_in_the_folder_is_refused(shapes_data, before_iteration):
    def start_another():
        arguments = "train", shapes_data, SMALL, "--size", 96, "--clear"
        errors.append(run_python("-m", "pydarknet", *arguments, status=1).stderr)

    errors = []
    before_iteration(2, start_another)
    trained = train(shapes_data, SMALL)
    assert "Another run of small is using backup" in errors[0]
    assert load_graph(trained.cfg).size == load_graph(SMALL).size
    with Backup(Path("backup"), "small").claimed():
        assert train(shapes_data, variant(name="other.cfg")).weights.exists()


def test_runs_are_named_by_the_whole_stem(shapes_data):
    rates = ["0.003", "0.001"]
    cfgs = [variant(("[net]", f"[net]\nlearning_rate={x}"), name=f"net-lr{x}.cfg") for x in rates]
    alone = train(shapes_data, cfgs[1], backup="alone", device="cpu").weights
    first, second = (train(shapes_data, x, resume=True, device="cpu").weights for x in cfgs)
    assert (first.name, second.name) == ("net-lr0.003_final.weights", "net-lr0.001_final.weights")
    assert same(second, alone) and not same(first, second)


def test_released_checkpoint_with_a_shortened_name_opens_when_it_is_named(shapes_data):
    os.mkdir("backup")
    shutil.copy(ROOT / "tests/fixtures/checkpoint-v1.pt", "backup/net-1_last.pt")
    train(shapes_data, variant(name="net-1.1.cfg"), "backup/net-1_last.pt", iterations=8)
    state = read_pt("backup/net-1.1_last.pt").training
    assert state["overrides"]["seed"] == 3 and len(state["history"]) == 8
    assert same("backup/net-1_last.pt", ROOT / "tests/fixtures/checkpoint-v1.pt")


@pytest.mark.parametrize("has_pt", [True, False])
def test_older_numbered_checkpoint_keeps_the_options(cli, shapes_data, has_pt):
    every(shapes_data, saveweights=2)
    cli("train", shapes_data, SMALL, "--batch", 2, "--size", "96x32", "--iterations", 8)
    trained_cfg = Path("backup/small.cfg").read_text()
    options = []
    if not has_pt:  # A .weights file alone remembers no options.
        os.remove("backup/small_last.pt")
        options = ["--batch", 2, "--size", "96x32", "--iterations", 8]
    log = cli("train", shapes_data, SMALL, "backup/small_4.weights", *options).err
    assert "after iteration 4" in log and "96x32 for 8 iterations of 2" in log
    assert Path("backup/small.cfg").read_text() == trained_cfg
    assert Network.load("backup/small.cfg", "backup/small_final.weights").seen == 16
    rows = csv.DictReader(Path("backup/small_metrics.csv").read_text().splitlines())
    assert "".join(row["iteration"] for row in rows) == ("12345678" if has_pt else "5678")


def test_max_changes_nothing(shapes_data):
    runs = [
        train(shapes_data, variant(("iou_loss", f"max={n}\niou_loss")), backup=str(n), device="cpu")
        for n in (1, 200)
    ]
    assert same(runs[0].weights, runs[1].weights)


def test_damaged_weights_of_the_base_are_called_damaged(cli, shapes, shapes_data):
    cfg, weights = shapes
    cli("new", cfg, "mine.cfg", "--classes", 3, "--anchors", 5)
    data = bytearray(weights.read_bytes())
    data[2000:2004] = np.float32("nan").tobytes()
    weights.write_bytes(data)
    message = cli("train", shapes_data, "mine.cfg", weights, status=1).err
    assert "NaN or infinity" in message and "bytes" not in message


def test_convert_spares_a_checkpoint(cli, shapes_data):
    train(shapes_data, SMALL)
    assert "--overwrite" in cli("convert", SHAPES, "backup/small_last.pt", status=1).err
    model = "backup/small.cfg", "backup/small_last.weights"
    assert "--overwrite" in cli("convert", *model, "backup/small_last.pt", status=1).err
    assert saved_iteration() == 6
