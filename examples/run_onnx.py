"""Run an exported model with ONNX Runtime and OpenCV alone.

pydarknet convert examples/shapes.pt shapes.onnx
python examples/run_onnx.py examples/shapes.jpg shapes.onnx
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime

image = cv2.imread(sys.argv[1])
model = onnxruntime.InferenceSession(sys.argv[2])
about = {key: json.loads(text) for key, text in model.get_modelmeta().custom_metadata_map.items()}
steps = about["preprocessing"]

canvas = image
if steps["fit"] == "letterbox":  # Padding only after the image leaves its coordinates as they are.
    height, width = image.shape[:2]
    zoom = max(width / steps["size"][0], height / steps["size"][1])
    right = round(steps["size"][0] * zoom) - width
    below = round(steps["size"][1] * zoom) - height
    canvas = cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_CONSTANT, value=[127] * 3)
blob = cv2.dnn.blobFromImage(canvas, steps["scale"], steps["size"], swapRB=True)
(boxes,), (scores,) = model.run(["boxes", "scores"], {"images": blob})

rows, classes = np.nonzero(scores > 0.25)
height, width = canvas.shape[:2]
boxes = boxes[rows] * (width, height, width, height)
scores = scores[rows, classes]
boxes[:, :2] -= boxes[:, 2:] / 2
for i in cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.45):
    print(f"{about['names'][classes[i]]} {scores[i]:.0%} at {boxes[i].round()}")
