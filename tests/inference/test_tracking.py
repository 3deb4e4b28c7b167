"""Tracking, on made-up scenes whose truth is known, and beside the `trackers` library."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import SHAPES, slow, write_video
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from pydarknet import Detections, Detector
from pydarknet.inference.criteria import Criteria
from pydarknet.inference.tracking import WEAKEST, Tracker


def frame(time, *rows):
    """Rows are left, top, score and class, of boxes 50 wide and 100 high."""
    table = np.array(rows, np.float32).reshape(-1, 4)
    boxes = np.hstack([table[:, :2], table[:, :2] + np.float32([50, 100])])
    return Detections(boxes, table[:, 2], table[:, 3].astype(int), "ab", (999, 999), time=time)


def ids_of(*frames):
    tracker = Tracker(Criteria(0.5, 0.45))
    return [tracker(each).track_ids.tolist() for each in frames]


@pytest.mark.parametrize("rate", [5, 30])
@pytest.mark.parametrize(("hidden", "last_id"), [(0.6, 1), (1.5, 2)])
def test_an_id_survives_a_short_occlusion_at_any_frame_rate(rate, hidden, last_id):
    times = np.arange(0, 4, 1 / rate)
    frames = [frame(t) if 1 < t < 1 + hidden else frame(t, (120 * t, 0, 0.9, 0)) for t in times]
    assert ids_of(*frames)[-1] == [last_id]


def test_weak_boxes_continue_a_track_and_start_none():
    weak = [frame(n / 10, (n, 0, 0.2, 0), (500, 0, 0.2, 0)) for n in range(1, 30)]
    assert ids_of(frame(0, (0, 0, 0.9, 0)), *weak) == [[1]] * 30


def test_a_flicker_gets_no_id():
    box = (0, 0, 0.9, 0)
    frames = frame(0), frame(0.1, box), frame(0.2), frame(0.3, box), frame(0.4, box)
    assert ids_of(*frames) == [[], [-1], [], [-1], [1]]


def test_a_box_of_two_classes_is_one_object():
    both = frame(0.1, (0, 0, 0.9, 1), (0, 0, 0.8, 0))
    assert ids_of(frame(0, (0, 0, 0.9, 0)), both, frame(0.2, (0, 0, 0.9, 1))) == [[1]] * 3


@given(st.integers(0, 2**32))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_objects_that_cross_keep_their_ids_though_frames_are_dropped(seed):
    random = np.random.default_rng(seed)
    tracker = Tracker(Criteria(0.5, 0.45))
    for time in np.cumsum(random.choice([0.04, 0.04, 0.08, 0.2], 40)):
        rows = [(100 * time, 0, 0.9, 0), (300 - 100 * time, 30, 0.8, 0), (150, 300, 0.7, 1)]
        noisy = np.array(rows) + random.normal(0, [1, 1, 0, 0], (3, 4))
        assert tracker(frame(time, *noisy)).track_ids.tolist() == [1, 2, 3]


def test_each_video_has_its_own_ids_in_every_output(cli, detector):
    videos = write_video("a.mp4", 6), write_video("b.mp4", 3)
    printed = cli("detect", SHAPES, *videos, "--track", "--json", "a.json", "--csv", "a.csv").out
    assert "a.mp4: 6 frames, distinct objects: 2 square, 1 " in printed
    entries = json.loads(Path("a.json").read_text())
    ids = [[each["track_id"] for each in entry["objects"]] for entry in entries]
    assert list(map(sorted, ids)) == [[1, 2, 3, 4]] * 9
    rows = Path("a.csv").read_text("utf-8").splitlines()[1:]
    assert [int(row.split(",")[-1]) for row in rows] == np.ravel(ids).tolist()
    found = next(detector.stream("a.mp4", track=True))[1:]
    assert found.to_supervision().tracker_id.tolist() == [2, 3, 4]
    assert not np.array_equal(found.draw(), replace(found, track_ids=None).draw())


def idf1(ours, theirs):
    """Of two lists, by frame, of the id that each tracker gave each box."""
    pairs = Counter(
        (a[box], b[box]) for a, b in zip(ours, theirs, strict=True) for box in a.keys() & b.keys()
    )
    counts = np.zeros(np.max(list(pairs), 0) + 1)
    for pair, count in pairs.items():
        counts[pair] = count
    agreed = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return 2 * agreed / sum(map(len, ours + theirs))


def agreement(detector, video, every=1):
    """The IDF1 between our tracker and the reference's ByteTrack, on the same detections."""
    trackers = pytest.importorskip("trackers")
    criteria = detector.criteria()
    tracker = Tracker(criteria)
    reference = trackers.ByteTrackTracker(
        frame_rate=12, track_activation_threshold=0.25, high_conf_det_threshold=0.25
    )

    def by_box(boxes, ids):
        return {tuple(box): n for box, n in zip(boxes, ids, strict=True) if n >= 0}

    ours, theirs = [], []
    for found in detector.stream(video, thresh=WEAKEST, every=every):
        found, _ = tracker._once_each(found)
        tracked = tracker(found)
        ours.append(by_box(tracked.boxes, tracked.track_ids))
        other = reference.update(found.to_supervision(), timestamp=found.time)
        theirs.append(by_box(other.xyxy, other.tracker_id))
    return idf1(ours, theirs)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("car-detection", "256x160"),
        slow("car-detection", 416),
        slow("one-by-one-person-detection", 416),
    ],
)
def test_ids_agree_with_the_reference_on_real_footage(name, size, shared, tiny):
    assert agreement(Detector(*tiny, size=size), shared / f"data/videos/{name}.mp4") >= 0.95
