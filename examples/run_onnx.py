"""Run an exported model with ONNX Runtime and OpenCV alone.

pydarknet convert examples/shapes.pt shapes.onnx
python examples/run_onnx.py examples/shapes.jpg shapes.onnx
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime

image, model = cv2.imread(sys.argv[1]), onnxruntime.InferenceSession(sys.argv[2])
about = {key: json.loads(text) for key, text in model.get_modelmeta().custom_metadata_map.items()}
steps = about["preprocessing"]

canvas = image
if steps["fit"] == "letterbox":  # Padding only after the image leaves its coordinates as they are.
    zoom = max(np.divide(image.shape[1::-1], steps["size"]))
    right, below = (
        np.multiply(steps["size"], zoom).round().astype(int) - image.shape[1::-1]
    ).tolist()
    canvas = cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_CONSTANT, value=[127] * 3)
blob = cv2.dnn.blobFromImage(canvas, steps["scale"], steps["size"], swapRB=True)
(boxes,), (scores,) = model.run(["boxes", "scores"], {"images": blob})

rows, classes = np.nonzero(scores > 0.25)
boxes, scores = boxes[rows] * (canvas.shape[1::-1] * 2), scores[rows, classes]
boxes[:, :2] -= boxes[:, 2:] / 2
for i in cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.45):
    print(f"{about['names'][classes[i]]} {scores[i]:.0%} at {boxes[i].round()}")
