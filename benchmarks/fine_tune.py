"""Fine-tunes of yolov4-tiny: `recipes`, `ablation`, `pruning` or `classifier`."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import BCCD, SHARED, dataset, markdown

from pydarknet import Detections, Detector, evaluate, train
from pydarknet.inference.crops import Crops
from pydarknet.ops.boxes import scale_of, to_corners
from pydarknet.runtime.cpu.onednn import has_bf16
from pydarknet.training import fast

DATA = BCCD / "bccd.data"
WEIGHTS = SHARED / "models/yolov4-tiny.weights"
SETS = {"BCCD": DATA, "Raccoons": SHARED / "data/raccoon"}
PRECISION = "bf16" if has_bf16() else "fp32"
SHORT = {"iterations": 400, "batch": 16, "size": "320x256"}


ABLATIONS = {
    "The whole recipe": {},
    "Box deltas at 1": {"BOX_GAIN": 1},
    "Class deltas at 1": {"MOST_CLASS_GAIN": 1},
    "Augmentation at full strength": {"LEAST_AUGMENTATION": 1},
    "No weaker augmentation at the end": {"LATE_AUGMENTATION": 1},
    "Darknet's batch-norm momentum": {"NORM_MOMENTUM": 0.01},
}


def final_model(cfg, data=DATA, **options):
    with tempfile.TemporaryDirectory() as folder:
        return Detector(train(data, cfg, WEIGHTS, backup=folder, **options).network)


def coco_ap(data, recipe, iterations, seed):
    options = SHORT | {"recipe": recipe, "iterations": iterations, "seed": seed}
    model = final_model(WEIGHTS.with_suffix(".cfg"), data, precision=PRECISION, **options)
    return 100 * evaluate(data, model, coco=True).coco["ap"]


def recipes():
    def rows():
        for run in [("darknet", 400), ("fast", 130), ("fast", 150), ("fast", 400)]:
            each = [[coco_ap(data, *run, seed) for seed in range(3)] for data in SETS.values()]
            yield [*run, *(f"{np.mean(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in each)]

    markdown(["Recipe", "Iterations", *SETS], rows())


def ablation():
    def rows():
        for name, changes in ABLATIONS.items():
            with mock.patch.multiple(fast, **{"BATCH": fast.BATCH} | changes):
                yield [name, f"{coco_ap(DATA, 'fast', 150, 0):.1f}"]

    markdown(["With", "AP"], rows())


def pruning():
    """The fast recipe for 400 iterations, and then as many again after pruning."""
    rows = []
    for (name, data), share in zip(SETS.items(), (0.25, 0.4), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            options = SHORT | {"recipe": "fast", "precision": PRECISION}
            whole = train(data, WEIGHTS.with_suffix(".cfg"), WEIGHTS, backup=folder, **options)
            for seed in range(3):
                own = {"prune": share, "seed": seed, "backup": Path(folder, str(seed))}
                before, after = train(data, whole.cfg, whole.best_weights, **own, **options).pruning
                scores = [f"{before.scores[x]:.1%} to {after.scores[x]:.1%}" for x in ("map", "ap")]
                speed = before.milliseconds / after.milliseconds
                rows.append(
                    [name, share, seed, *scores, f"{after.bytes / 1e6:.1f}", f"{speed:.1f}"]
                )
    markdown(["Data", "Share", "Seed", "mAP50", "AP", "MB", "Times as fast"], rows)


def classifier():
    """From nothing, on the labelled cells of BCCD, cut out."""
    convolution = "[conv] filters={} size=3 pad=1 batch_normalize=1 activation=leaky"
    layers = " [maxpool] stride=2 ".join(map(convolution.format, (16, 32, 64)))
    net = "width=32 height=32 channels=3 batch=32 max_batches=600 max_crop=40 exposure=1.2"
    schedule = "learning_rate=0.05 policy=poly power=2 burn_in=20"
    text = f"[net] {net} {schedule} {layers} [avgpool] [conv] filters=3 activation=linear [softmax]"
    cells = dataset(DATA, "train", "valid")
    with tempfile.TemporaryDirectory() as folder:
        cfg = Path(folder, "cells.cfg")
        cfg.write_text("\n".join(text.split()))
        data = Path(folder, "cells")
        for split in ("train", "valid"):
            save = Crops(data / split)
            for x in cells.require(split):
                boxes = to_corners(x.labels[:, 1:]) * scale_of(x.size)
                class_ids = x.labels[:, 0].astype(int)
                save(Detections(boxes, class_ids, class_ids, cells.names, x.size, x.path, x.path))
        rows = []
        for recipe in ("darknet", "fast"):
            options = {"recipe": recipe, "iterations": 600, "batch": 32, "clear": True}
            report = evaluate(data, train(data, cfg, backup=Path(folder, "run"), **options).network)
            rows.append([recipe, *(f"{x.top1:.1%}" for x in [report, *report.classes])])
    markdown(["Recipe", "Top-1", *report.names], rows)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (recipes, ablation, pruning, classifier)}
    jobs[sys.argv[1] if sys.argv[1:] else "recipes"]()
