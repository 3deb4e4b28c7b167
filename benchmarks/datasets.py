"""`pydarknet dataset` on 100 to 100,000 tiny images: CPU time and peak memory.

`check` also reads the smaller results back, which shows what an image costs in each format.

python benchmarks/datasets.py [FORMAT...]
"""

import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import command, markdown

COUNTS = 100, 10_000, 100_000
LABELS = "0 0.25 0.25 0.2 0.3\n1 0.5 0.5 0.4 0.4\n2 0.75 0.7 0.3 0.2\n"


def write(folder, count):
    """A folder of distinct 16x16 JPEGs, each with three boxes."""
    random = np.random.default_rng(0)
    folder.mkdir()
    (folder / "classes.txt").write_text("a\nb\nc\n")
    for number in range(count):
        cv2.imwrite(folder / f"{number}.jpg", random.integers(256, size=(16, 16, 3), dtype="u1"))
        (folder / f"{number}.txt").write_text(LABELS)


def measure(*arguments):
    """A command's CPU seconds and peak megabytes, with no image in the cache of checked ones."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYDARKNET_CACHE"] = cache
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        _, megabytes = command(*arguments)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    return f"{seconds:.1f}", f"{megabytes:.0f}"


rows = []
for count in COUNTS:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "source"), Path(folder, "out")
        write(source, count)
        rows.append(["check", f"{count:,}", *measure("check", source)])
        for format in sys.argv[1:] or ["darknet", "yaml", "coco", "voc"]:
            figures = measure("dataset", source, out, "--format", format)
            rows.append([f"dataset, {format}", f"{count:,}", *figures])
            if count < max(COUNTS):
                rows.append([f"check, {format}", f"{count:,}", *measure("check", out)])
            shutil.rmtree(out)
markdown(["Command", "Images", "CPU seconds", "Peak MB"], sorted(rows, key=lambda row: row[0]))
