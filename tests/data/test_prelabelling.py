"""`detect --save-dataset`: a model's detections as a data set."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import SHAPES, SHAPES_PICTURE, dataset_of, same, samples_of, write_video

from pydarknet import DarknetError, Detector
from pydarknet.data.writers.prelabelling import Prelabels, save_dataset


def test_videos_and_photos_become_a_set(cli, detector):
    os.mkdir("other")
    videos = write_video("clip.avi", 5), write_video("other/clip.avi", 1)
    options = "--every", 2, "--classes", "square,circle", "--no-save", "--save-dataset", "set"
    said = cli("detect", SHAPES, *videos, SHAPES_PICTURE, *options).err
    assert "labels are a model's" in said and "model-labelled" in Path("set/README.txt").read_text()

    dataset = dataset_of("set", holds_out=False)
    assert dataset.names == ["square", "circle"] and not dataset.findings.notes
    saved = {sample.path.name: sample for sample in dataset.samples}
    frames = [f"clip_frame_00000{number}.jpg" for number in (1, 3, 5)]
    assert set(saved) == {*frames, "2_clip_frame_000001.jpg", "shapes.jpg"}
    assert same("set/images/shapes.jpg", SHAPES_PICTURE)

    *_, last = detector.stream("clip.avi", classes=dataset.names)
    sample = saved[frames[-1]]
    assert [dataset.names[int(number)] for number in sample.labels[:, 0]] == last.names
    np.testing.assert_allclose(sample.labels[:, 1:], last.clipped().relative, atol=1e-4)
    assert cv2.absdiff(cv2.imread(str(sample.path)), last.pixels()).mean() < 3


def test_the_layout_is_what_labelling_tools_open(detector):
    cv2.imwrite("classes.png", np.zeros((32, 32, 3), np.uint8))
    save_dataset(detector, [SHAPES_PICTURE, "classes.png"], "set")
    # Label Studio's converter reads the first, and labelImg the second.
    for path in ("set/classes.txt", "set/labels/classes.txt"):
        assert Path(path).read_text().splitlines() == detector.names
    assert sorted(os.listdir("set/images")) == ["2_classes.png", "shapes.jpg"]
    assert Path("set/labels/2_classes.txt").read_text() == ""


def test_a_blurred_photo_is_never_copied(cli, detector):
    cli("detect", SHAPES, SHAPES_PICTURE, "--blur", "--tile", "--save-dataset", "by-command")
    save_dataset(detector, SHAPES_PICTURE, "by-call", blur=True)
    found = detector(SHAPES_PICTURE)
    for folder in ("by-command", "by-call"):
        saved = cv2.imread(f"{folder}/images/shapes.jpg")
        from_blurred, from_plain = (
            cv2.absdiff(saved, each.pixels()).mean() for each in (found.blurred(), found)
        )
        assert from_blurred < from_plain / 2


def test_one_label_for_a_box_of_two_classes():
    detector = Detector(SHAPES, thresh=0, nms=1, brief=True)
    found = detector(SHAPES_PICTURE)
    (sample,) = samples_of(save_dataset(detector, SHAPES_PICTURE, "set"))
    assert 0 < len(sample.labels) <= len(found) / 3


def test_ctrl_c_ends_a_camera_with_a_whole_set(cli, host, monkeypatch):
    add = Prelabels.__call__
    numbers = []

    def interrupted(sink, found):
        add(sink, found)
        numbers.append(found.frame)
        if len(numbers) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Prelabels, "__call__", interrupted)
    camera = f"http://user:secret@{host}/ok"
    said = cli("detect", SHAPES, camera, "--no-save", "--save-dataset", "set", status=130).err
    names = [sample.path.name for sample in samples_of("set")]
    assert [name.rpartition("_frame_")[2] for name in names] == [f"{n:06}.jpg" for n in numbers]
    assert "Images: 3." in said and "secret" not in "".join(names)


def test_corrected_labels_are_never_replaced(cli, detector):
    assert (
        "missing.jpg" in cli("detect", SHAPES, "missing.jpg", "--save-dataset", "set", status=1).err
    )
    assert not Path("set").exists()
    os.mkdir("set")
    shutil.copy(SHAPES_PICTURE, "set")
    assert "is kept" in cli("detect", SHAPES, "set", "--save-dataset", "set", status=1).err
    with pytest.raises(DarknetError, match="set exists"):
        save_dataset(detector, SHAPES_PICTURE, "set")
    assert os.listdir("set") == ["shapes.jpg"]
