"""`train --add-classes` beside a plain fine-tune of yolov4-tiny, by the fast recipe.

It reports the final weights' mAP50 on the new classes, and how far the detections of COCO's classes
have moved, on the sample photos and 20 of the data's images.
"""

import argparse
import tempfile
import time

import numpy as np
from common import BCCD, SHARED, markdown

from pydarknet import Detector, evaluate, train
from pydarknet.zoo.loading import load_graph

WEIGHTS = SHARED / "models/yolov4-tiny.weights"
CFG = WEIGHTS.with_suffix(".cfg")
SETS = {"raccoons": SHARED / "data/raccoon", "bccd": BCCD / "bccd.data"}
PHOTOS = sorted((SHARED / "data/photos").glob("*.jpg"))


def trained(data, **options):
    """The final network, its mAP50 in percent, and the run's CPU seconds."""
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        network = train(data, CFG, WEIGHTS, recipe="fast", backup=folder, **options).network
    seconds = time.process_time() - start
    return network, 100 * evaluate(data, network, device=options["device"]).map, seconds


def drift(before, after, images):
    """How many detections `before` makes, and the largest change of their scores in `after`."""
    count = 0
    largest = 0
    for image in images:
        old, new = before(image), after(image)
        new = new[new.class_ids < len(before.names)]
        assert old.names == new.names, f"The detections in {image} have changed."
        count += len(old)
        largest = max(largest, abs(old.scores - new.scores).max(initial=0))
    return count, largest


def spread(values):
    return f"{np.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def row(name, seeds, **options):
    data = SETS[name]
    folder = data if data.is_dir() else data.parent
    images = PHOTOS + sorted((folder / "images").glob("*.jpg"))[:20]
    networks, added, adding_seconds = zip(
        *(trained(data, seed=seed, add_classes=True, **options) for seed in range(seeds)),
        strict=True,
    )
    _, plain, plain_seconds = zip(
        *(trained(data, seed=seed, **options) for seed in range(seeds)), strict=True
    )
    detecting = {"device": options["device"], "thresh": 0.05}
    before = Detector(CFG, WEIGHTS, size=options["size"], **detecting)
    count, largest = drift(before, Detector(networks[0], **detecting), images)
    cost = networks[0].graph.flops / load_graph(CFG).resized(options["size"]).flops
    seconds = f"{np.mean(plain_seconds):.0f} and {np.mean(adding_seconds):.0f}"
    return [name, spread(plain), spread(added), f"{cost:.3f}", f"{largest:.1g} in {count}", seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--size", default="320x256")
    parser.add_argument("--threads", type=int)
    options = vars(parser.parse_args())
    names = options.pop("data")
    headers = ["Data", "Fine-tuned", "Added", "Times the FLOPs", "Old scores moved", "CPU seconds"]
    markdown(headers, (row(name, **options) for name in names))
