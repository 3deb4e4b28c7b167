"""A script written for OpenCV 4, moved over by one line.

python examples/opencv_script.py photo.jpg cfg/yolov4.cfg weights/yolov4.weights
"""

import sys

import cv2

from pydarknet import dnn  # was: from cv2 import dnn

image, cfg, weights = sys.argv[1:]
model = dnn.DetectionModel(dnn.readNetFromDarknet(cfg, weights))
model.setInputParams(size=(416, 416), scale=1 / 255, swapRB=True)
for class_id, score, box in zip(*model.detect(cv2.imread(image), 0.25, 0.45), strict=True):
    print(f"class {class_id} {score:.0%} at {box}")
