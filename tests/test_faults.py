"""Limits, full disks, closed pipes and kills."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, SHAPES, SHAPES_PICTURE, cfg_text, run_python, write_video

resource = pytest.importorskip("resource")


def capped(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def visible_files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        (cfg_text("[conv] filters=2000000000"), "parameters"),
        (cfg_text("[conv] filters=32", "width=1000000 height=416 channels=3"), "activations"),
        (cfg_text("[upsample] " * 900), "activations"),
        (cfg_text("[empty] " * 10_001), "layers"),
        ("#" * 4_000_001, "bytes"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_past_a_limit_nothing_large_is_allocated(text, unit):
    Path("a.cfg").write_text(text)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    cap = capped(resource.RLIMIT_AS, 1 << 30)
    error = run_python(
        "-m", "pydarknet", "info", "a.cfg", status=1, preexec_fn=cap, env=environment
    ).stderr
    assert "a.cfg" in error and unit in error and "past the limit" in error and len(error) < 300


WRITERS = {
    "pt": ["convert", SHAPES, "a.pt"],
    "weights": ["convert", SHAPES, "a.weights"],
    "cfg": ["new", "yolov4", "a.cfg", "--overwrite"],
    "json": ["detect", SHAPES, *[SHAPES_PICTURE] * 8, "--json", "a.json", "--no-save"],
    "picture": ["detect", SHAPES, SHAPES_PICTURE],
    "video": ["detect", SHAPES, "clip.mp4", "--out", "a.mp4"],
    "plots": ["map", "set/shapes.data", SHAPES, "--plots", "."],
    "checkpoint": [
        "train",
        "set/shapes.data",
        ROOT / "tests/fixtures/small.cfg",
        "--resume",
        "--iterations",
    ],
}


@pytest.mark.charts
@pytest.mark.parametrize("writer", WRITERS)
def test_full_disk_spares_earlier_files(writer, cli, shapes_data):
    """A cap on file size makes writes fail partway, as a full disk does."""
    write_video("clip.mp4", 20)
    first, second = ([2], [4]) if writer == "checkpoint" else ([], [])
    cli(*WRITERS[writer], *first)
    before = visible_files()
    cap = capped(resource.RLIMIT_FSIZE, 3000)
    error = run_python(
        "-m", "pydarknet", *WRITERS[writer], *second, status=1, preexec_fn=cap
    ).stderr
    assert "Cannot write" in error and not list(Path().rglob(".partial*"))
    changed = {path.name for path, data in visible_files().items() if before.get(path) != data}
    assert changed <= {"small.cfg"}


def test_kill_during_a_write(cli):
    cli("convert", SHAPES, "a.weights")
    before = visible_files()
    script = "from signal import *; signal(SIGXFSZ, SIG_DFL); import pydarknet.cli as c; c.main()"
    cap = capped(resource.RLIMIT_FSIZE, 100_000)
    run_python(
        "-B", "-c", script, "convert", SHAPES, "a.weights", status=-signal.SIGXFSZ, preexec_fn=cap
    )
    assert visible_files() == before


@pytest.mark.parametrize("writer", ["pt", "cfg", "json", "picture"])
def test_read_only_folder(writer, cli, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "touch", refuse)  # Permissions would not stop root.
    assert "Read-only file system" in cli(*WRITERS[writer], status=1).err
    assert not visible_files()


def test_closed_pipe():
    command = [
        sys.executable,
        "-m",
        "pydarknet",
        "detect",
        SHAPES,
        SHAPES_PICTURE,
        "--json",
        "a.json",
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() != 0
    assert not visible_files()
