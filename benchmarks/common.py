"""What the benchmarks share: models, the peers' process, and interleaved timing."""

import io
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tarfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
RELEASE = "0141526"
BUSY = "print(flush=True)\nwhile True: pass"
DOG = SHARED / "data/photos/dog.jpg"
COCO = SHARED / "data/coco"
BCCD = SHARED / "data/bccd"
MODES = {
    "fp32": {},
    "fp32 compiled": {"compile": True},
    "bf16": {"precision": "bf16"},
    "int8": {"precision": "int8", "calibration": COCO / "calibration"},
}
_PARENT = """
import resource, subprocess, sys, time
quiet = subprocess.DEVNULL
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=quiet, stderr=quiet, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * 1024 / 1e6)
"""


def model_files(name, folder):
    """A real model if there is one. Else its record's noise, with objectness low as in a photo."""
    weights = SHARED / f"models/{name}.weights"
    if weights.exists():
        return weights.with_suffix(".cfg"), weights
    cfg = SHARED / f"reference/official/{name}.cfg"
    weights = Path(folder, f"{name}.weights")
    record = json.loads(cfg.with_suffix(".json").read_text())
    record["blocks"] = [[1, -34.5, -33.5] if b == [1, -4.5, -3.5] else b for b in record["blocks"]]
    runpy.run_path(str(SHARED / "reference/synth.py"))["write_weights"](record, weights)
    return cfg, weights


def dataset(data, *splits):
    """Some splits of a data set, read and checked."""
    from pydarknet.data.dataset import Dataset
    from pydarknet.data.formats import reader_for

    read = Dataset(reader_for(data), splits, holds_out=False)
    read.check()
    return read


def unpack_release():
    """Put the last release's package in the folder `released`."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "pydarknet"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall("released", filter="data")


def peer_python():
    """The interpreter with OpenCV 4.14 and OpenVINO: $PEER_PYTHON, or one made on first use."""
    python = Path(os.environ.get("PEER_PYTHON", ROOT / ".venv-peers/bin/python"))
    if not python.exists():
        venv.create(ROOT / ".venv-peers", with_pip=True)
        install = [python, "-m", "pip", "install", "-qr", ROOT / "benchmarks/peers.txt"]
        subprocess.run(install, check=True, stdout=sys.stderr)
    return python


class Peer:
    """A contender in its own process. Calling it runs it once, and returns the seconds taken."""

    def __init__(self, *arguments, program=None):
        command = [*(program or [peer_python(), ROOT / "benchmarks/peer.py"]), *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def __call__(self):
        print(file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def __del__(self):
        self.process.communicate()


def timed(function, *arguments):
    def once():
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return once


def serve(function):
    """Be a `Peer`: one timed call per line on standard input."""
    once = timed(function)
    for _ in sys.stdin:
        print(once(), flush=True)


def command(*arguments):
    """Run pydarknet as a whole process. Returns its seconds and its peak megabytes."""
    return process(sys.executable, "-m", "pydarknet", *arguments)


def process(*arguments):
    """Started from a small parent, since a child's peak memory begins at its parent's."""
    parent = [sys.executable, "-c", _PARENT, *map(str, arguments)]
    return tuple(map(float, subprocess.check_output(parent).split()))


def interleaved(contenders, rounds, seconds=0.3):
    """Each contender's time in each round. They take turns, so all meet the same noise."""
    laps = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, once in contenders.items():
            time.sleep(0.05)  # The last one's threads stop spinning.
            repeats = max(round(seconds / once()), 1)
            laps[name].append(statistics.median(once() for _ in range(repeats)))
    return laps


def speedup(laps, name, over):
    return statistics.median(a / b for a, b in zip(laps[over], laps[name], strict=True))


def markdown(headers, rows):
    for row in itertools.chain([headers, ["---"] * len(headers)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
