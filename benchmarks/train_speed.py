"""Whole training iterations on BCCD: beside the last release, or beside a busy process."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile

from common import (
    BCCD,
    BUSY,
    RELEASE,
    ROOT,
    Peer,
    interleaved,
    markdown,
    model_files,
    speedup,
    unpack_release,
)

RUNS = {
    "yolov4-tiny": ("320x256", 16, 1),
    "yolov3": ("416", 8, 2),
    "yolov4": ("416", 8, 2),
    "yolov7-tiny": ("416", 8, 1),
    "yolo-fastest-1.1": ("320", 16, 1),
    "yoloface-500k-v2": ("320x256", 16, 1),
}
"""Each model's size, batch and subdivisions."""
SERVED_RUN = """
import resource, sys, tempfile, time
package, data, cfg, weights, recipe, precision, size, batch, subdivisions = sys.argv[1:]
sys.path.insert(0, package)
import pydarknet

def serve(progress):
    global start
    if progress.iteration > 1:
        print(time.perf_counter() - start, flush=True)
    if not sys.stdin.readline():
        sys.exit()
    start = time.perf_counter()

pydarknet.train(
    data, cfg, weights, recipe=recipe, precision=precision, size=size, batch=int(batch),
    subdivisions=int(subdivisions), iterations=10_000, lr=1e-6, device="cpu", callback=serve,
    backup=tempfile.mkdtemp(dir="."),
)
"""


def served(package, name, precision, options):
    """A run in a process of its own, which trains for an iteration whenever it is called."""
    arguments = BCCD / "bccd.data", *model_files(name, "."), options.recipe, precision, *RUNS[name]
    run = Peer(package, *arguments, program=[sys.executable, "-c", SERVED_RUN])
    run()
    return run


def peak_megabytes(run):
    with open(f"/proc/{run.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def beside_release(name, precision, options):
    runs = {package: served(package, name, precision, options) for package in ("released", ROOT)}
    laps = interleaved(runs, options.rounds, seconds=0)
    rates = [f"{RUNS[name][1] / statistics.median(times):.1f}" for times in laps.values()]
    memory = " to ".join(f"{peak_megabytes(run):,}" for run in runs.values())
    return [name, precision, *rates, f"{speedup(laps, ROOT, 'released'):.2f}", memory]


def beside_neighbour(name, precision, options):
    runs = {"default": served(ROOT, name, precision, options)}
    os.environ["OMP_NUM_THREADS"] = "1"
    runs["one thread"] = served(ROOT, name, precision, options)
    del os.environ["OMP_NUM_THREADS"]
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        # Totals, so that the iterations in which the team adapts count too.
        totals = dict.fromkeys(runs, 0)
        for _ in range(options.rounds):
            for mode, run in runs.items():
                totals[mode] += sum(run() for _ in range(4))
        neighbour.kill()
    return [name, precision, f"{totals['one thread'] / totals['default']:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RUNS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--recipe", default="fast")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", action="store_true", help="compare with one thread instead")
    options = parser.parse_args()
    measure = beside_neighbour if options.busy else beside_release
    headers = [f"{RELEASE}, images/s", "Ours", "Ratio", "Peak MB"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        unpack_release()
        rows = (measure(x, each, options) for x in options.models for each in options.precisions)
        markdown(["Model", "Precision", *(["To one thread"] if options.busy else headers)], rows)


if __name__ == "__main__":
    main()
