"""Augmented images a second on one core, for yolov4's mosaic, beside release 0.1.0."""

import io
import itertools
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import cv2
from common import COCO, ROOT, Peer, interleaved, markdown, serve, speedup

RELEASE = "ba7b866"
BATCH = range(8)
CACHE_BYTES = {"decoding": 0, "cached": 4 << 30}


def released_loader(folder, cache_bytes):
    from pydarknet.loading import load_graph

    from pydarknet.data.dataset import Dataset
    from pydarknet.data.loader import Batches, Order

    graph = load_graph("yolov4")
    batches = Batches(Dataset.read(folder, 80).samples, graph, cache_bytes=cache_bytes)
    return lambda n: batches[Order(n, BATCH, graph.size)]


def loader(folder, cache_bytes):
    from pydarknet.data.dataset import Dataset
    from pydarknet.data.loader import Batches, BatchRequest
    from pydarknet.data.training_set import Scenes
    from pydarknet.zoo.loading import load_graph

    graph = load_graph("yolov4")
    batches = Batches(Scenes(Dataset(f"darknet:{folder}").samples("all"), graph, cache_bytes))
    return lambda n: batches[BatchRequest(n, BATCH, graph.size)]


def contend(source, folder, mode):
    sys.path.insert(0, source)
    cv2.setNumThreads(0)
    make = loader if Path(source) == ROOT else released_loader
    load = make(Path(folder), CACHE_BYTES[mode])
    numbers = itertools.count()
    if mode == "cached":
        for _ in os.listdir(folder)[::6]:
            load(next(numbers))
    serve(lambda: [load(next(numbers)) for _ in range(4)])


def write_large_photos(folder):
    """Twelve megapixels each, tiled from the COCO photos so that they have real detail."""
    folder.mkdir()
    paths = sorted((COCO / "val").glob("*.jpg"))
    tiles = [cv2.resize(cv2.imread(str(path)), (800, 600)) for path in paths]
    for number in range(16):
        rows = [cv2.hconcat(tiles[number + 5 * row :][:5]) for row in range(5)]
        cv2.imwrite(
            str(folder / f"{number}.jpg"), cv2.vconcat(rows), [cv2.IMWRITE_JPEG_QUALITY, 90]
        )
        (folder / f"{number}.txt").write_text(paths[number].with_suffix(".txt").read_text())
    return folder


def main(scratch):
    archive = subprocess.check_output(["git", "archive", RELEASE, "pydarknet"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch, filter="data")
    photos = {"COCO": COCO / "val", "12 megapixels": write_large_photos(scratch / "large")}
    rows = []
    for (name, folder), mode in itertools.product(photos.items(), CACHE_BYTES):
        program = [sys.executable, __file__]
        sources = {"released": scratch, "now": ROOT}
        contenders = {key: Peer(x, folder, mode, program=program) for key, x in sources.items()}
        for once in contenders.values():
            once()
        laps = interleaved(contenders, rounds=7, seconds=1)
        rates = [f"{4 * len(BATCH) / statistics.median(times):.1f}" for times in laps.values()]
        rows.append([f"{name}, {mode}", *rates, f"{speedup(laps, 'now', 'released'):.2f}"])
    markdown(["Photos", "0.1.0", "Now", "Ratio"], rows)


if sys.argv[1:]:
    contend(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
