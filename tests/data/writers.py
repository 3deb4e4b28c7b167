"""One set of boxes, written as each tool writes it."""

import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np

NAMES = ["circle", "square", "triangle"]
SIZE = np.array([480, 320, 480, 320])


def read_shapes(folder):
    """By split: each picture, with rows of class, left, top, right and bottom in whole pixels."""
    splits = {}
    for split in ("train", "valid"):
        splits[split] = {}
        for path in sorted(Path(folder, split).glob("*.jpg")):
            rows = np.loadtxt(path.with_suffix(".txt"), ndmin=2)
            corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
            splits[split][path] = np.c_[rows[:, 0], corners * SIZE].round().astype(int).tolist()
    return splits


def put(path, contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, Path):
        shutil.copyfile(contents, path)
    else:
        Path(path).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def darknet_text(boxes):
    return "".join(
        f"{c} {(x1 + x2) / 960} {(y1 + y2) / 640} {(x2 - x1) / 480} {(y2 - y1) / 320}\n"
        for c, x1, y1, x2, y2 in boxes
    )


def voc_text(boxes, size=(480, 320), filename="stale.jpg", extra="", difficult=0, names=NAMES):
    objects = "".join(
        f"<object>\n<name>{escape(names[c])}</name><difficult>{difficult}</difficult>\n<bndbox>"
        f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n"
        "<part><name>head</name></part></object>\n"
        for c, x1, y1, x2, y2 in boxes
    )
    return (
        f"<annotation>\n<filename>{filename}</filename><path>C:\\old\\{filename}</path>{extra}\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>\n"
    )


def coco_document(pictures, ids=(3, 7, 90)):
    images = []
    annotations = []
    for number, (path, boxes) in enumerate(pictures.items()):
        images.append({"id": 500 - 7 * number, "file_name": path.name, "width": 480, "height": 320})
        for c, x1, y1, x2, y2 in boxes:
            place = {"image_id": images[-1]["id"], "category_id": ids[c], "iscrowd": 0}
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1) / 2}
            annotations.append({"id": len(annotations) + 1} | place | shape)
    categories = [
        {"id": i, "name": n, "supercategory": "shapes"} for i, n in zip(ids, NAMES, strict=True)
    ]
    return {"images": images, "annotations": annotations[::-1], "categories": categories[::-1]}


def data_file(splits):
    for split, pictures in splits.items():
        for path, boxes in pictures.items():
            put(f"out/obj/{split}{path.name}", path)
            put(f"out/obj/{split}{path.stem}.txt", darknet_text(boxes))
        put(f"out/{split}.txt", "".join(f"/content/data/obj/{split}{x.name}\n" for x in pictures))
    put("out/obj.names", "\n".join(NAMES))
    put("out/obj.data", "train=data/train.txt\nvalid=data/valid.txt\nnames=data/obj.names")
    return "out/obj.data"


def ultralytics(splits):
    for folder, pictures in zip(("train", "val"), splits.values(), strict=True):
        for path, boxes in pictures.items():
            put(f"out/images/{folder}/{path.name}", path)
            put(f"out/labels/{folder}/{path.stem}.txt", darknet_text(boxes))
    put(
        "out/shapes.yaml",
        "path: ../datasets/shapes # root\ntrain: images/train\nval: [images/val]\ntest:\n"
        "names:\n  2: triangle\n  0: circle\n  1: square\ndownload: |\n  open('ran', 'w')\n",
    )
    return "out/shapes.yaml"


def roboflow_yaml(splits):
    for split, pictures in splits.items():
        for path, boxes in pictures.items():
            put(f"out/{split}/images/{path.name}", path)
            put(f"out/{split}/labels/{path.stem}.txt", darknet_text(boxes))
    lines = [
        f"{key}: ../{x}/images" for key, x in [("train",) * 2, ("val", "valid"), ("test",) * 2]
    ]
    put("out/data.yaml", "\n".join([*lines, "nc: 3", f"names: {NAMES}"]))
    return "out"


def coco(splits):
    for folder, pictures in zip(("train2017", "val2017"), splits.values(), strict=True):
        for path in pictures:
            put(f"out/{folder}/{path.name}", path)
        for task in ("instances", "person_keypoints"):
            put(f"out/annotations/{task}_{folder}.json", json.dumps(coco_document(pictures)))
    return "out"


def roboflow_coco(splits):
    for split, pictures in splits.items():
        for path in pictures:
            put(f"out/{split}/{path.name}", path)
        document = coco_document(pictures, ids=(1, 2, 3))
        document["categories"].insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})
        put(f"out/{split}/_annotations.coco.json", json.dumps(document))
    return "out"


def devkit(splits):
    source = "<source><database>The VOC2007 Database</database></source>"
    for split, pictures in zip(("train", "val"), splits.values(), strict=True):
        for path, boxes in pictures.items():
            from_one = [(c, x1 + 1, y1 + 1, x2, y2) for c, x1, y1, x2, y2 in boxes]
            put(f"out/VOC2007/JPEGImages/{split}{path.name}", path)
            put(f"out/VOC2007/Annotations/{split}{path.stem}.xml", voc_text(from_one, extra=source))
        put(f"out/VOC2007/ImageSets/Main/{split}.txt", "\n".join(split + x.stem for x in pictures))
    return "out"


def label_img(splits):
    for split, pictures in splits.items():
        for number, (path, boxes) in enumerate(pictures.items()):
            put(f"out/{split}/{path.name}", path)
            size = [(480, 320), (0, 0), (320, 480)][number % 3]
            put(f"out/{split}/{path.stem}.xml", voc_text(boxes, size))
    return "out"


def darknet_folder(splits):
    for split, pictures in splits.items():
        for path, boxes in pictures.items():
            put(f"out/{split}/{path.name}", path)
            put(f"out/{split}/{path.stem}.txt", darknet_text(boxes))
        put(f"out/{split}/_darknet.labels", "\n".join(NAMES))
    return "out"


WRITERS = [
    data_file,
    ultralytics,
    roboflow_yaml,
    coco,
    roboflow_coco,
    devkit,
    label_img,
    darknet_folder,
]
