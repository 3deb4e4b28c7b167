"""Detect with nothing but ONNX Runtime and OpenCV. The file holds the resize and NMS.

pydarknet convert examples/shapes.pt shapes.onnx --end-to-end
ORT_DISABLE_TELEMETRY=1 python examples/run_onnx.py examples/shapes.jpg shapes.onnx
"""

import json
import sys

import cv2
import onnxruntime

image = cv2.cvtColor(cv2.imread(sys.argv[1]), cv2.COLOR_BGR2RGB)
model = onnxruntime.InferenceSession(sys.argv[2])
names = json.loads(model.get_modelmeta().custom_metadata_map["names"])

boxes, scores, class_ids = model.run(["boxes", "scores", "class_ids"], {"image": image})
for box, score, class_id in zip(boxes, scores, class_ids, strict=True):
    print(f"{names[class_id]} {score:.0%} at {box.round()}")
