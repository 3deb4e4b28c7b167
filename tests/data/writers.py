"""One set of boxes, written as each tool writes it."""

import csv
import io
import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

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


def labelme_text(shapes, image="stale.jpg", size=(480, 320), **more):
    head = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": image}
    tail = {"imageData": None, "imageHeight": size[1], "imageWidth": size[0]}
    return json.dumps(head | tail | more, indent=2, ensure_ascii=False)


def labelme_shape(label, points, kind="rectangle", group=None):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, "flags": {}}


def cvat_text(images, names=NAMES):
    labels = "".join(f"<label><name>{escape(x)}</name><type>any</type></label>" for x in names)
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta><project><labels>{labels}</labels></project></meta>\n{images}</annotations>\n"
    )


def cvat_image(name, shapes, subset="default", size=(480, 320)):
    sides = f'width="{size[0]}" height="{size[1]}"'
    return f'<image name={quoteattr(name)} subset="{subset}" {sides}>\n{shapes}</image>\n'


def cvat_boxes(boxes, names=NAMES):
    return "".join(
        f'<box label={quoteattr(names[c])} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>\n'
        for c, x1, y1, x2, y2 in boxes
    )


def csv_text(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def tensorflow_text(pictures, names=NAMES, size=(480, 320)):
    header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    rows = [
        [path.name, *size, names[c], *corners]
        for path, boxes in pictures.items()
        for c, *corners in boxes
    ]
    return csv_text([header, *rows])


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


def labelme(splits, names=NAMES):
    """Rectangles are dragged from any corner, and an image without any gets no file."""
    for split, pictures in splits.items():
        for path, boxes in pictures.items():
            put(f"out/{split}/{path.name}", path)
            shapes = [labelme_shape(names[c], [[x2, y1], [x1, y2]]) for c, x1, y1, x2, y2 in boxes]
            if shapes:
                put(f"out/{split}/{path.stem}.json", labelme_text(shapes, path.name))
    return "out"


def cvat_project(splits, names=NAMES):
    images = ""
    for split, pictures in splits.items():
        subset = {"train": "Train", "valid": "Validation", "test": "Test"}[split]
        for path, boxes in pictures.items():
            put(f"out/images/{subset}/{path.name}", path)
            images += cvat_image(path.name, cvat_boxes(boxes, names), subset)
    put("out/annotations.xml", cvat_text(images, names))
    return "out"


def cvat_tasks(splits, names=NAMES):
    for split, pictures in splits.items():
        images = ""
        for path, boxes in pictures.items():
            put(f"out/{split}/images/day 1/{path.name}", path)
            images += cvat_image(f"day 1/{path.name}", cvat_boxes(boxes, names))
        put(f"out/{split}/annotations.xml", cvat_text(images, names))
    return "out"


def tensorflow_tutorial(splits, names=NAMES):
    for split, pictures in splits.items():
        for path in pictures:
            put(f"out/images/{split}/{path.name}", path)
        put(f"out/annotations/{split}_labels.csv", tensorflow_text(pictures, names))
    return "out"


def roboflow_csv(splits, names=NAMES):
    for split, pictures in splits.items():
        for path in pictures:
            put(f"out/{split}/{path.name}", path)
        put(f"out/{split}/_annotations.csv", tensorflow_text(pictures, names))
    return "out"


def roboflow_classes(splits, names=NAMES):
    """An image's class is that of its first box."""
    for split, pictures in splits.items():
        rows = [["filename", *names]]
        for path, boxes in pictures.items():
            put(f"out/{split}/{path.name}", path)
            rows.append([path.name, *(int(c == boxes[0][0]) for c in range(len(names)))])
        put(f"out/{split}/_classes.csv", csv_text(rows))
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
    labelme,
    cvat_project,
    roboflow_csv,
]
