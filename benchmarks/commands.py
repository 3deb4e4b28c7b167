"""Whole commands: start-up, memory, and how they grow. Name parts to run only those."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from common import (
    BCCD,
    COCO,
    DOG,
    ROOT,
    Peer,
    command,
    interleaved,
    markdown,
    model_files,
    process,
    speedup,
    timed,
)

from pydarknet import Detector
from pydarknet.data.anchors import cluster
from pydarknet.ops.boxes import to_corners
from pydarknet.ops.nms import nms

TINY = model_files("yolov4-tiny", ".")
SHAPES = ROOT / "examples/shapes.pt"


def seconds(*arguments):
    return lambda: command(*arguments)[0]


def medians(contenders, rounds=5):
    return {name: statistics.median(x) for name, x in interleaved(contenders, rounds, 0).items()}


def start():
    model = model_files("yolov4", ".")
    script = "import sys, pydarknet; pydarknet.Detector.load(*sys.argv[2:])(sys.argv[1])"
    times = medians(
        {
            "`--help`": seconds("--help"),
            "`info` of yolov4": seconds("info", model[0]),
            "`import torch, cv2`": lambda: process(sys.executable, "-c", "import torch, cv2")[0],
            "One yolov4 forward pass": timed(Detector.load(*model), DOG),
            "`detect`, one image, yolov4": seconds("detect", *model, DOG),
            "The same from Python": lambda: process(sys.executable, "-c", script, DOG, *model)[0],
            "The same with `--compile`, cached": seconds("detect", *model, DOG, "--compile"),
        }
    )
    markdown(["Start-up", "Seconds"], [[name, f"{x:.2f}"] for name, x in times.items()])
    peaks = [[n, f"{command('detect', *model, *[DOG] * n)[1]:.0f}"] for n in (1, 16)]
    markdown(["Images through yolov4", "Peak MB"], peaks)


def repeated(source, count, classes):
    """A data set of links to the pictures and labels of a folder."""
    folder = f"{source.name}{count}"
    os.mkdir(folder)
    pictures = sorted(source.glob("*.jpg"))
    for n in range(count):
        for suffix in (".jpg", ".txt"):
            os.symlink(pictures[n % len(pictures)].with_suffix(suffix), f"{folder}/{n}{suffix}")
    Path(f"{folder}.data").write_text(f"classes = {classes}\ntrain = {folder}\nvalid = {folder}")
    return folder, f"{folder}.data"


def usage(*arguments):
    return "{:.1f} s, {:.0f} MB".format(*command(*arguments))


def accuracy():
    forward = Peer("opencv_forward", torch.get_num_threads(), *TINY, DOG, 416, 416)
    laps = interleaved({"map": seconds("map", COCO / "coco.data", *TINY), "OpenCV": forward}, 3)
    print(f"`map` on 128 images takes {speedup(laps, 'OpenCV', 'map'):.0f} OpenCV passes.\n")
    rows = [[n, usage("map", repeated(COCO / "val", n, 80)[1], *TINY)] for n in (128, 1280, 5000)]
    markdown(["Images", "`map`, yolov4-tiny"], rows)


def growth():
    rows = []
    for count in (1000, 10_000):
        folder, data = repeated(BCCD / "images", count, 3)
        Path("train.data").write_text(f"classes = 3\ntrain = {folder}")
        jobs = [
            ["check", data],
            ["map", data, SHAPES],
            ["train", "train.data", SHAPES, "--iterations", 1, "--clear"],
            ["detect", SHAPES, folder, "--json", "a.json", "--out", f"out{count}"],
        ]
        rows.append([count, *(usage(*job) for job in jobs)])
    markdown(["Images", "`check`", "`map`", "`train`, one iteration", "`detect`"], rows)


def video():
    picture = cv2.resize(cv2.imread(str(DOG)), (640, 480))
    rows = []
    bare = timed(Detector.load(*TINY), picture)
    for count in (300, 3000):
        writer = cv2.VideoWriter("a.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (640, 480))
        for n in range(count):
            writer.write(np.roll(picture, n, 1))
        writer.release()
        before = [bare() for _ in range(300)]
        taken, peak = command("detect", *TINY, "a.mp4", "--no-save", "--json", "a.json")
        each = statistics.mean(before[9:] + [bare() for _ in range(300)])
        assert Path("a.json").read_text().count("frame_id") == count
        rows.append([count, f"{count * each / taken:.0%}", f"{peak:.0f}"])
    markdown(["Frames", "Of the bare detector's rate, start-up included", "Peak MB"], rows)


def pieces():
    random = np.random.default_rng(0)
    boxes = to_corners(random.random((20_000, 4), np.float32) * np.float32([1, 1, 0.3, 0.3]))
    extents = random.lognormal(4, 0.7, (1_000_000, 2))
    detector = Detector.load(*TINY)
    photo = cv2.imread(str(DOG))
    contenders = {
        f"NMS, 20,000 boxes, classes={n}": timed(
            nms, boxes, random.random(20_000), random.integers(n, size=20_000), 0.45, 0.6
        )
        for n in (1000, 1)
    }
    contenders["9 anchors from 1,000,000 boxes"] = timed(cluster, extents, 9)
    contenders["yolov4-tiny, one 768x576 array"] = timed(detector, photo)
    contenders["yolov4-tiny, a list of 8"] = timed(detector, [photo] * 8)
    contenders["yolov4-tiny, 24 megapixels"] = timed(detector, cv2.resize(photo, (6000, 4000)))
    markdown(
        ["Job", "ms"], [[name, f"{1000 * x:.0f}"] for name, x in medians(contenders, 3).items()]
    )


for part in sys.argv[1:] or ["start", "accuracy", "growth", "video", "pieces"]:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        globals()[part]()
        os.chdir(ROOT)
