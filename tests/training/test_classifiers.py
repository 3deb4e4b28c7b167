"""Classifiers: their data, augmentation, gradients, runs and commands."""

import io
import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import dataset_of, graph_of, random_network, same, samples_of, slow

from pydarknet import Classifier, DarknetError, Loss, Network, TrainingSet, evaluate, train
from pydarknet.data.training_set import Scenes
from pydarknet.zoo.loading import load_weights

COLOURS = {"blue": (200, 40, 40), "green": (40, 200, 40), "red": (40, 40, 200)}
NET = "width=16 height=16 channels=3 batch=8 max_batches=200 learning_rate=0.05 policy=poly power=1"
CONV = "[conv] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky"
ENDINGS = {
    "convolution": "[conv] filters=10 activation=linear [avgpool] [softmax] [cost]",
    "connected": "[avgpool] [dropout] [connected] output=10 activation=linear [softmax]",
}


def write_image(path, colour=(0, 0, 0), seed=0):
    noise = np.random.default_rng(seed).integers(0, 40, (24, 30, 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), (noise + colour).astype(np.uint8))
    return str(path)


@pytest.fixture
def folders():
    for name, colour in COLOURS.items():
        for number in range(15):
            write_image(f"colours/{name}/{number}.png", colour, number)
    return Path("colours")


def data_file(paths, labels, extra=""):
    Path("list.txt").write_text("\n".join(paths))
    Path("labels.txt").write_text("\n".join(labels))
    keys = f"classes={len(labels)}\ntrain=list.txt\nvalid=list.txt\nlabels=labels.txt\ntop=2\n"
    Path("a.data").write_text(keys + extra)
    return "a.data"


def classes_of(data, split="train"):
    dataset = dataset_of(data, classifier=True, splits=[split])
    return [dataset.names[int(sample.labels[0, 0])] for sample in dataset.require(split)]


@pytest.mark.parametrize(
    ("ending", "gain"),
    [("[softmax]", 1), ("[softmax] [cost]", 2), ("[softmax] noloss=1 [cost] scale=3", 3)],
)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_gradient_is_the_output_less_the_truth(ending, gain, smoothing):
    net = f"width=1 height=1 channels=4 label_smooth_eps={smoothing}"
    network = random_network(graph_of(f"[empty] {ending}", net))
    logits = torch.randn(2, 4, 1, 1, requires_grad=True)
    truth = torch.tensor([[0, 1, 0.5, 0.5, 1, 1], [1, 2, 0, 0, 0.25, 1], [1, 3, 0, 0, 1, 0.75]])
    loss = Loss(network)(network(logits), truth)
    loss.backward()
    shares = torch.tensor([[0, 1, 0, 0], [0, 0, 0.25, 0.75]])
    target = shares * (1 - smoothing) + (1 - shares) * smoothing / 3
    expected = gain * (logits.flatten(1).softmax(1) - target) / 2
    torch.testing.assert_close(logits.grad.flatten(1), expected)
    torch.testing.assert_close(loss, F.cross_entropy(logits.flatten(1), target))


def test_class_numbers_serve_as_truth():
    network = random_network(graph_of("[softmax]", "width=1 height=1 channels=4"))
    logits = torch.randn(3, 4, 1, 1)
    class_ids = torch.tensor([3, 0, 2])
    expected = F.cross_entropy(logits.flatten(1), class_ids)
    torch.testing.assert_close(Loss(network)(network(logits), class_ids), expected)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["cat", "dog"], {"x/1_cat.png": "cat", "x/dog/2.png": "dog"}),
        (["cat", "dog"], {"cats_and_dogs/dog.1.png": "dog", "cats_and_dogs/cat.1.png": "cat"}),
        (["1", "10", "3"], {"x/3/11.png": "3", "x/10/3.png": "10", "x/1/10.png": "1"}),
        (["truck", "pickup truck"], {"a pickup truck.png": "pickup truck", "truck.png": "truck"}),
    ],
)
def test_a_path_names_its_class(labels, expected):
    assert classes_of(data_file(list(map(write_image, expected)), labels)) == list(
        expected.values()
    )


@pytest.mark.parametrize(("path", "held"), [("cat_on_dog.png", "cat and dog"), ("a.png", "none")])
def test_a_path_that_does_not(path, held):
    with pytest.raises(DarknetError, match=f"list.txt:2: .* holds {held}"):
        classes_of(data_file([write_image("cat.png"), write_image(path)], ["cat", "dog"]))


def test_folders_with_splits_and_a_class_called_train():
    for number, path in enumerate(["train/train", "train/bus/red", "val/train", "val/boat"]):
        write_image(f"x/{path}/a.png", seed=number)
    assert classes_of("x") == ["bus", "train"] and classes_of("x", "valid") == ["boat", "train"]
    assert dataset_of("x/train", classifier=True).names == ["bus", "train"]
    with pytest.raises(DarknetError, match="has only red"):
        dataset_of("x/train/bus", classifier=True)


def test_crops_have_darknets_zoom_and_stay_inside():
    """Each pixel holds its own column and row."""
    columns, rows = np.meshgrid(np.arange(200), np.arange(100))
    for name in "ab":
        Path("x", name).mkdir(parents=True)
        cv2.imwrite(f"x/{name}/0.png", np.dstack([0 * rows + 255, rows, columns]).astype(np.uint8))
    net = "width=32 height=32 channels=3 flip=0 min_crop=40 max_crop=80"
    scenes = Scenes(samples_of("x", "all", classifier=True), graph_of("[softmax]", net))
    crops = [scenes.draw(np.random.default_rng(n), (32, 32)).pixels.astype(int) for n in range(300)]
    short_sides = [100 * 31 / (crop[0, -1, 0] - crop[0, 0, 0]) for crop in crops]
    assert np.percentile(short_sides, [0, 50, 100]) == pytest.approx([40, 60, 80], abs=3)
    assert all((crop[..., 2] == 255).all() for crop in crops)
    assert min(x[..., 0].min() for x in crops) < 3 and max(x[..., 0].max() for x in crops) > 195


@pytest.mark.parametrize("mixing", ["mosaic=1", "cutmix=1", "mixup=1", "cutmix=1 mosaic=1"])
def test_a_mixed_labels_share_is_that_of_its_pixels(mixing, folders):
    graph = graph_of("[conv] filters=3 [avgpool] [softmax]", f"{NET} min_crop=20 {mixing}")
    samples = TrainingSet(folders, random_network(graph))
    counts = []
    for pixels, labels in (samples[n] for n in range(len(samples))):
        areas = torch.zeros(3).index_add(0, labels[:, 0].long(), labels[:, 3] * labels[:, 4])
        shares = (pixels.flip(0).float().mean((1, 2)) - 59.5) / 160
        torch.testing.assert_close(areas / areas.sum(), shares, atol=0.03, rtol=0)
        counts.append(len(labels))
    assert min(counts) == 1 < max(counts)


@pytest.mark.parametrize(
    ("ending", "recipe"),
    [
        *(("convolution", "darknet"), slow("convolution", "fast")),
        *(slow("connected", "darknet"), ("connected", "fast")),
    ],
)
def test_learns_from_folders_and_resumes(ending, recipe, folders, cli):
    Path("a.cfg").write_text(graph_of(f"{CONV} {ENDINGS[ending]}", f"{NET} angle=7").cfg.text)
    printed = cli("train", folders, "a.cfg", "--recipe", recipe, "--iterations", 200).out
    assert "a_best.weights has top-1 100.00%" in printed and "pydarknet classify" in printed
    model = "backup/a.cfg", "backup/a_final.weights"
    report = json.loads(cli("map", folders, *model, "--split", "all", "--json", "-").out)
    assert (report["top1"], report["top5"], report["images"]) == (1, 1, 45)
    assert Classifier.load(*model)("colours/red/0.png")[0].name == "red"

    options = {"recipe": recipe, "iterations": 200, "backup": "halves"}
    train(folders, "a.cfg", callback=lambda progress: progress.iteration == 77, **options)
    assert same(train(folders, "a.cfg", backup="halves", resume=True).weights, model[1])


@pytest.mark.parametrize("ending", ENDINGS)
def test_fine_tuning_keeps_the_rows_of_known_classes(ending, folders):
    network = random_network(graph_of(f"{CONV} {ENDINGS[ending]}", NET))
    Path("a.cfg").write_text(network.graph.cfg.text)
    Path("a.names").write_text("\n".join([*"abcdefgh", "red", "blue"]))
    network.save("a.weights")
    trained = train(folders, "a.cfg", "a.weights", iterations=1, lr=1e-12)
    key = list(network.graph.stored())[-1]
    tensors = load_weights(trained.cfg, trained.weights).tensors
    np.testing.assert_allclose(tensors[key][[0, 2]], network.weights().tensors[key][[9, 8]])


def test_accuracy_and_darknets_commands(folders, cli, monkeypatch):
    """The model ranks red, green and blue by their brightness, but always puts blue last."""
    graph = graph_of("[avgpool] [conv] filters=3 activation=linear [softmax]", NET)
    network = Network.load(Path("a.cfg").write_text(graph.cfg.text) and "a.cfg")
    network.blocks[1].conv.weight.data[..., 0, 0] = torch.diag(torch.tensor([9.0, 9, -9]))
    network.save("a.weights")
    paths = sorted(map(str, folders.glob("*/*")))[10:]
    Path("shown.names").write_text("Rot\nGruen\nBlau")
    data = data_file(paths, ["red", "green", "blue"], "names=shown.names")
    model = data, "a.cfg", "a.weights"

    report = evaluate(*model)
    assert [(x.name, x.images, x.top1) for x in report.classes] == [
        ("Rot", 15, 1),
        ("Gruen", 15, 1),
        ("Blau", 5, 0),
    ]
    assert "Top-1 accuracy: 85.71%. Top-5: 100.00%." in cli("map", *model).out
    assert cli("classifier", "valid", *model).out == "34: top 1: 0.857143, top 2: 0.857143\n"
    assert "are for detectors" in cli("map", *model, "--coco", status=1).err
    assert (
        re.search(r"Blau +5 +5", cli("check", data).out)
        and "No problems" in cli("check", folders).out
    )

    printed = cli("classifier", "predict", *model, paths[-1]).out
    assert re.fullmatch(r".*: Predicted in .*\nRot: 0\.99\d{4}\nGruen: 0\.00\d{4}\n", printed)
    monkeypatch.setattr("sys.stdin", io.StringIO(paths[5]))
    assert cli("classifier", "predict", *model, "-t", 1).out.splitlines()[1].startswith("Gruen")
    cli("classifier", "train", *model, "-topk", "-dont_show", "-clear")
    assert evaluate(data, "backup/a.cfg", "backup/a_final.weights").top1 == 1
