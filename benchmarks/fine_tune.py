"""Fine-tunes of yolov4-tiny on BCCD: `recipes` (the default), or `ablation`."""

import statistics
import sys
import tempfile
from pathlib import Path

import cv2
from common import BCCD, SHARED, interleaved, markdown, timed

from pydarknet import Detector, evaluate, train
from pydarknet.data.anchors import cluster, training_extents
from pydarknet.data.dataset import Dataset
from pydarknet.zoo.architecture import Architecture
from pydarknet.zoo.new import new_cfg

DATA = BCCD / "bccd.data"
WEIGHTS = SHARED / "models/yolov4-tiny.weights"
SHORT = {"iterations": 400, "batch": 16, "size": "320x256"}


def fit_anchors(graph, count):
    return cluster(training_extents(Dataset(DATA), graph.size, graph.net.letter_box), count)


VARIANTS = {
    "Baseline, seed 0": {},
    "Baseline, seed 1": {},
    "Fitted anchors": {"classes": 3, "fit_anchors": fit_anchors},
    "A third scale": {"architecture": Architecture(scales=3)},
    "SE": {"architecture": Architecture(attention="se")},
    "CBAM": {"architecture": Architecture(attention="cbam")},
}


def final_model(cfg, **options):
    with tempfile.TemporaryDirectory() as folder:
        return Detector(train(DATA, cfg, WEIGHTS, backup=folder, **options).network)


def recipes():
    cfgs = {BCCD / "yolov4-tiny-bccd.cfg": {}, WEIGHTS.with_suffix(".cfg"): SHORT}
    rows = []
    for cfg, options in cfgs.items():
        models = [final_model(cfg, precision=p, **options) for p in ("fp32", "bf16")]
        rows.append([cfg.name, *(f"{evaluate(DATA, model).map:.1%}" for model in models)])
    markdown(["cfg", "fp32", "bf16"], rows)


def ablation():
    models = {}
    for name, changes in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            cfg = Path(folder, "a.cfg")
            cfg.write_text(new_cfg("yolov4-tiny", size="320x256", **changes))
            seed = 1 if "seed 1" in name else 0
            models[name] = final_model(cfg, precision="bf16", seed=seed, **SHORT)
    image = cv2.imread(str(min((BCCD / "images").glob("*.jpg"))))
    laps = interleaved({name: timed(model, image) for name, model in models.items()}, 15)
    rows = [
        [
            name,
            *(f"{evaluate(DATA, model, iou=iou).map:.1%}" for iou in (0.5, 0.75)),
            f"{model.graph.parameters:,}",
            f"{1000 * statistics.median(laps[name]):.1f}",
        ]
        for name, model in models.items()
    ]
    markdown(["Model", "mAP50", "mAP75", "Parameters", "ms per image"], rows)


{"recipes": recipes, "ablation": ablation}[(sys.argv[1:] or ["recipes"])[0]]()
