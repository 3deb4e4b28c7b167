"""What `new`'s designs gain: yolov4-tiny fine-tuned from its COCO weights by the fast recipe."""

import argparse
import multiprocessing
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from common import ROOT, SHARED, markdown

sys.path.insert(0, str(ROOT))  # It runs without an installation.

from pydarknet import train
from pydarknet.training.fast import FastRecipe
from pydarknet.zoo.loading import load_graph


class Task(NamedTuple):
    data: str
    size: str | None
    iterations: int


class Row(NamedTuple):
    """A design: the options of `new`, and those of `anchors --write` if that is to follow."""

    task: str
    new: str
    anchors: str | None = None


TASKS = {
    "colonies": Task("colonies", "128", 300),
    "colonies-416": Task("colonies", None, 300),
    "bccd": Task("bccd/bccd.data", "320x256", 150),
    "raccoons": Task("raccoon", "320x256", 150),
}
COMPARISON = {
    f"{task}:{name}": Row(task, options)
    for task in TASKS
    for name, options in [("stock", ""), ("data", "--data DATA")]
}
TABLE = {
    "colonies:stock": COMPARISON["colonies:stock"],
    **{f"scales-{n}": Row("colonies", f"--data DATA --scales {n}") for n in (2, 3)},
    "colonies:data": COMPARISON["colonies:data"],
    **{x: Row("colonies", f"--data DATA --attention {x}") for x in ("se", "cbam", "dam")},
    **{x: Row("colonies", f"--data DATA --{x}") for x in ("dense", "dilated")},
    "k-means": Row("colonies", "--data DATA", ""),
    **{x: Row("colonies", "--data DATA", f"--stretch {x}") for x in ("linear", "smooth")},
}
ROWS = COMPARISON | TABLE
GROUPS = {"comparison": COMPARISON, "table": TABLE}


def command(*arguments):
    line = [sys.executable, "-m", "pydarknet", *map(str, arguments), "--threads", "1"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def run(name, seed, options):
    """Design one row's cfg and train it. Only the final weights are measured."""
    start = time.perf_counter()
    row = ROWS[name]
    task = TASKS[row.task]
    data = options.shared / "data" / task.data
    size = ["--size", task.size] if task.size else []
    never_midway = mock.patch.object(FastRecipe, "measures", return_value=False)
    with tempfile.TemporaryDirectory() as folder, never_midway:
        cfg = Path(folder, "design.cfg")
        flags = [data if word == "DATA" else word for word in shlex.split(row.new)]
        command("new", "yolov4-tiny", cfg, *size, *flags)
        if row.anchors is not None:
            command("anchors", data, cfg, "--write", *shlex.split(row.anchors))
        trained = train(
            data,
            cfg,
            options.shared / "models/yolov4-tiny.weights",
            recipe="fast",
            iterations=options.iterations or task.iterations,
            seed=seed,
            backup=Path(folder, "run"),
            device=options.device,
            precision=options.precision,
            workers=options.workers,
            threads=options.threads,
        )
        graph = load_graph(trained.cfg)
    scores = {key: 100 * trained.best_scores[key] for key in ("map", "ap")}
    seconds = time.perf_counter() - start
    return scores | {"parameters": graph.parameters, "flops": graph.flops, "seconds": seconds}


def cells(name, runs):
    def spread(key):
        values = [result[key] for result in runs]
        return f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    cost = f"{runs[0]['parameters']:,}", f"{runs[0]['flops'] / 1e9:.2f}"
    return [name, spread("map"), spread("ap"), *cost, len(runs)]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"Any of: {' '.join(GROUPS | ROWS)}. Default: all.")
    parser.add_argument("--shared", type=lambda text: Path(text).resolve(), default=SHARED)
    parser.add_argument("--device")
    parser.add_argument("--precision", help="The default is the fast recipe's.")
    parser.add_argument("--seeds", type=int, default=3, help="How many.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once.")
    parser.add_argument("--threads", type=int, default=1, help="For each run.")
    parser.add_argument("--workers", type=int, default=0, help="Loader processes for each run.")
    parser.add_argument("--iterations", type=int, help="In place of each data set's own.")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(GROUPS | ROWS):
        parser.error(f"unknown rows: {' '.join(unknown)}")
    return options


def main():
    options = parse_options()
    results = {name: [] for word in options.rows or GROUPS for name in GROUPS.get(word, [word])}
    failures = 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        seeds = range(options.seeds)
        runs = {pool.submit(run, name, n, options): (name, n) for n in seeds for name in results}
        for future in as_completed(runs):
            name, seed = runs[future]
            if error := future.exception():
                failures += 1
                print(f"{name}, seed {seed}: failed: {error!r}", flush=True)
                continue
            results[name].append(future.result())
            summary = "mAP50 {map:.1f}, AP {ap:.1f}, {seconds:.0f} s".format(**future.result())
            print(f"{name}, seed {seed}: {summary}", flush=True)
    for title, group in GROUPS.items():
        if rows := [cells(name, results[name]) for name in group if results.get(name)]:
            print(f"\nThe {title}:\n")
            markdown(["Design", "mAP50", "AP", "Parameters", "BFLOPs", "Seeds"], rows)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
