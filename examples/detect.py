"""Detect from Python.

python examples/detect.py examples/shapes.jpg examples/shapes.pt
python examples/detect.py photo.jpg cfg/yolov4.cfg weights/yolov4.weights
"""

import sys

from pydarknet import Detector

image, *model = sys.argv[1:]
detector = Detector.load(*model)
found = detector(image)
print(found)

sure = found[found.scores > 0.5]
for name, score, (left, top, right, bottom), _ in sure:
    print(f"{name} {score:.0%} from ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})")
sure.save("predictions/sure.jpg")
