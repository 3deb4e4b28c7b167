"""One detection through each interface, in milliseconds, for a small and a large photo."""

import statistics
import tempfile
from pathlib import Path

import cv2
import torch
from common import DOG, interleaved, markdown, model_files, timed
from PIL import Image

from pydarknet import Detector, darknet, dnn
from pydarknet.export.convert import convert

MODEL = model_files("yolov4-tiny", ".")


def contenders(pixels, folder):
    detector = Detector.load(*MODEL, device="cpu")
    rgb = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    jpeg = cv2.imencode(".jpg", pixels)[1].tobytes()
    net = dnn.readNetFromDarknet(*MODEL)
    model = dnn.DetectionModel(*MODEL)
    model.setInputParams(1 / 255, swapRB=True)
    (folder / "names").write_text("\n".join(detector.names))
    (folder / "coco.data").write_text(f"names = {folder / 'names'}")
    network, names, _ = darknet.load_network(MODEL[0], folder / "coco.data", MODEL[1])
    found = detector(pixels)

    def forward():
        net.setInput(dnn.blobFromImage(pixels, 1 / 255, (416, 416), swapRB=True))
        net.forward(net.getUnconnectedOutLayersNames())

    def detect_image():
        image = darknet.make_image(*rgb.shape[1::-1], 3)
        darknet.copy_image_from_bytes(image, rgb.tobytes())
        darknet.detect_image(network, names, image)

    return {
        "A BGR array": timed(detector, pixels),
        "An RGB array": timed(lambda: detector(rgb, rgb=True)),
        "A tensor": timed(detector, torch.from_numpy(rgb).permute(2, 0, 1)[None].contiguous()),
        "A PIL image": timed(detector, Image.fromarray(rgb)),
        "A JPEG's bytes": timed(detector, jpeg),
        "`dnn`'s `forward`": timed(forward),
        "`dnn.DetectionModel`": timed(model.detect, pixels, 0.25, 0.45),
        "`darknet.detect_image`": timed(detect_image),
        "A plain ONNX file": timed(Detector.load(folder / "plain.onnx"), pixels),
        "An end-to-end ONNX file": timed(Detector.load(folder / "whole.onnx"), pixels),
        "`draw` alone": timed(found.draw),
    }


with tempfile.TemporaryDirectory() as scratch:
    convert(*MODEL, Path(scratch, "plain.onnx"))
    convert(*MODEL, Path(scratch, "whole.onnx"), end_to_end=True)
    photo = cv2.imread(str(DOG))
    photos = [photo, cv2.resize(photo, (4000, 3000))]
    small, large = (interleaved(contenders(x, Path(scratch)), rounds=3) for x in photos)
rows = [
    [name, *(f"{1000 * statistics.median(x[name]):.1f}" for x in (small, large))] for name in small
]
markdown(["yolov4-tiny", "768×576", "4000×3000"], rows)
