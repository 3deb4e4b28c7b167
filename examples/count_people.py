"""Count the people who cross the middle of a video, with supervision and ByteTrack.

pip install supervision && pip install --no-deps trackers  # or it brings a second OpenCV
python examples/count_people.py clip.mp4 [MODEL [WEIGHTS]]
"""

import sys

import supervision
from trackers import ByteTrackTracker

from pydarknet import Detector

source, *model = sys.argv[1:]
detector = Detector.load(*model or ["yolov4-tiny"], classes=["person"])
tracker = ByteTrackTracker(track_activation_threshold=0.4, high_conf_det_threshold=0.4)
line = None

for found in detector.stream(source, thresh=0.1):  # ByteTrack puts the weak boxes to use.
    if line is None:
        width, height = found.size
        bottom = supervision.Point(width / 2, height)
        top = supervision.Point(width / 2, 0)
        line = supervision.LineZone(top, bottom, triggering_anchors=[supervision.Position.CENTER])
    tracked = tracker.update(found.to_supervision())
    line.trigger(tracked[tracked.tracker_id >= 0])
print(f"to the right: {line.in_count}, to the left: {line.out_count}")
