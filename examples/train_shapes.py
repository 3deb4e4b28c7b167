"""Draw a data set of shapes, and train a detector on it from scratch. This made shapes.pt.

python examples/train_shapes.py [ITERATIONS]
"""

import logging
import sys
from pathlib import Path

import cv2
import numpy as np

import pydarknet

CORNERS = {"circle": 60, "square": 4, "triangle": 3}
WIDTH = 480
HEIGHT = 320


def scene(random):
    """A picture, and its labels in Darknet's format."""
    backdrop = random.integers(0, 130, (3, 4, 3), np.uint8)
    picture = cv2.resize(backdrop, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    labels = []
    for cell in random.permutation(6)[: random.integers(2, 6)]:
        class_id = random.integers(3)
        radius = random.uniform(30, 70)
        corners = list(CORNERS.values())[class_id]
        angles = 2 * np.pi * (np.arange(corners) / corners + random.random())
        centre = 160 * np.array([cell % 3, cell // 3]) + random.uniform(radius, 160 - radius, 2)
        outline = (centre + radius * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)
        colour = random.permutation([255, *random.integers(40, 256, 2)]).tolist()
        cv2.fillPoly(picture, [outline], colour, cv2.LINE_AA)
        x, y, w, h = np.divide(cv2.boundingRect(outline), (WIDTH, HEIGHT) * 2)
        labels.append(f"{class_id} {x + w / 2:.4f} {y + h / 2:.4f} {w:.4f} {h:.4f}\n")
    return picture, "".join(labels)


def write_data_set(folder, train=600, valid=60, seed=0):
    random = np.random.default_rng(seed)
    for split, count in {"train": train, "valid": valid}.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture, labels = scene(random)
            cv2.imwrite(str(folder / split / f"{number}.jpg"), picture)
            (folder / split / f"{number}.txt").write_text(labels)
    (folder / "shapes.names").write_text("\n".join(CORNERS))
    (folder / "shapes.data").write_text("train = train\nvalid = valid\nnames = shapes.names\n")
    return folder / "shapes.data"


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pydarknet").setLevel(logging.INFO)
    data = write_data_set(Path("shapes"))
    cfg = Path(__file__).with_name("shapes.cfg")
    iterations = int(sys.argv[1]) if sys.argv[1:] else None
    trained = pydarknet.train(data, cfg, iterations=iterations, backup="shapes/backup", clear=True)
    trained.network.save("shapes/shapes.pt")
    print(
        f"mAP50 {trained.best_map:.1%}. Try: pydarknet detect shapes/shapes.pt shapes/valid/0.jpg"
    )
