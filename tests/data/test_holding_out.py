"""Which images are held out for validation."""

import hashlib
import itertools
from pathlib import Path

import pytest
import torch
from conftest import SMALL, write_shapes

from pydarknet import evaluate, train
from pydarknet.data.holding_out import held_out
from pydarknet.data.samples import Sample, no_labels
from pydarknet.evaluation.run_split import kept_groups
from pydarknet.training import loop


def digest(text):
    return hashlib.md5(text.encode()).hexdigest()


def are_held(names, **options):
    samples = [Sample(Path(name), no_labels(), digest=digest(name)) for name in names]
    valid = {sample.path for sample in held_out(samples, **options)["valid"]}
    return [Path(name) in valid for name in names]


def cuts(held):
    return sum(a != b for a, b in itertools.pairwise(held))


@pytest.mark.parametrize(
    "pattern",
    [
        "my.clip_frame_{:06}.jpg",
        "frame_{:06}.PNG",
        "frame{}.jpg",
        "out{:04}.png",
        "clip_MP4-{:04}_jpg.rf.{}.jpg",
        "clip_frame_{:06}_jpg.rf.{}.jpg",
        "clip_mov-{:04}_jpg.rf.{}(1).jpg",
        "youtube-{}_jpg.rf.{}.jpg",
    ],
)
@pytest.mark.parametrize(("count", "every"), [(2, 1), (40, 1), (60, 10), (400, 1), (900, 15)])
def test_one_video_gives_both_splits_in_stretches(pattern, count, every):
    held = are_held([pattern.format(n * every, digest(str(n))) for n in range(count)])
    assert 0.1 * count <= sum(held) <= 0.5 * count
    assert cuts(held) <= 2 * (1 + count * every // 1500)


def test_more_footage_moves_no_frame_and_short_clips_stay_whole():
    clips = [f"clip{clip}_frame_{n:06}.jpg" for clip in range(100) for n in range(1, 200, 20)]
    held = are_held(clips)
    assert 100 < sum(held) < 300
    assert all(len(set(held[start : start + 10])) == 1 for start in range(0, 1000, 10))
    longer = [f"long_frame_{n:06}.jpg" for n in range(0, 6000, 5)]
    assert are_held(clips + longer)[:1000] == held


@pytest.mark.parametrize("picture", ["IMG_{}", "clip_mp4-{}"])
def test_augmented_copies_stay_together(picture):
    originals = [picture.format(n) for n in range(200)]
    held = are_held([f"{x}_jpg.rf.{digest(x + copy)}.jpg" for x in originals for copy in "abc"])
    assert held[::3] == held[1::3] == held[2::3] and 60 < sum(held) < 180


@pytest.mark.parametrize(
    "pattern", ["IMG_{:04}.jpg", "{:06}.jpg", "trout-{}.jpg", "image_jpg.rf.{:032}.jpg"]
)
def test_photos_are_held_out_by_their_bytes(pattern):
    names = [pattern.format(n) for n in range(100)]
    assert are_held(names) == [int(digest(name), 16) % 5 == 0 for name in names]


def test_identical_frames_stay_together():
    frames = [Sample(Path(f"frame_{n}.jpg"), no_labels(), digest=f"{n % 9}") for n in range(10)]
    assert [sample.path.name for sample in held_out(frames)["valid"]] == ["frame_8.jpg"]


def test_a_run_from_before_groups_keeps_its_split(monkeypatch):
    write_shapes(Path("set"), train=20, valid=0)
    for path in list(Path("set/train").iterdir()):
        path.rename(path.with_name(f"frame_{path.name}"))
    images = sorted(Path("set/train").glob("*.jpg"))
    Path("set.data").write_text("classes = 3\ntrain = list.txt\n")
    Path("list.txt").write_text("\n".join(map(str, images)))
    measured = []

    def validate(weights, samples, device):
        measured.append({sample.path.stem for sample in samples})
        return {"map": 1, "ap": 1}

    monkeypatch.setattr(loop, "validate", validate)
    trained = train("set.data", SMALL, recipe="fast", iterations=1, batch=2)
    assert measured[-1] == {f"frame_{n}" for n in range(16, 20)}
    assert kept_groups("backup", None)

    checkpoint = torch.load("backup/small_last.pt")
    del checkpoint["training"]["overrides"]["keeps_groups"]
    torch.save(checkpoint, "backup/small_last.pt")
    hashes = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest()[:32] for path in images}
    for iterations in (2, 3):
        train("set.data", SMALL, resume=True, iterations=iterations)
        assert measured[-1] == {name for name, x in hashes.items() if int(x, 16) % 5 == 0}
        assert not kept_groups("backup", None) and not kept_groups(SMALL, trained.weights)

    def measure(predictor, dataset, **options):
        measured.append({sample.path.stem for sample in dataset.samples})

    monkeypatch.setattr("pydarknet.evaluation.evaluate.measure", measure)
    evaluate("set/train", "backup")
    assert measured[-1] == measured[-2] != measured[0]
