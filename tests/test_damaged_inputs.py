"""Damaged models and data end in a message that names the file and the cause."""

import copy
import json
import random
from pathlib import Path

import onnx
import pytest
import torch
from conftest import SHAPES, SHAPES_PICTURE

from pydarknet import DarknetError, Detector, evaluate
from pydarknet.export.convert import convert
from pydarknet.model.formats.pt import read_pt

GONE = object()
NAN = float("nan")
ODD_VALUES = [None, "x", "1", [1], {"a": 1}, True, -1, 10**400, NAN, "\ud800", "a\0b", GONE]
HEAD_BIAS = "6.conv.bias"


def changed(document, place, value):
    """A copy with another value at a place, which is a tuple of keys."""
    result = parent = copy.deepcopy(document)
    for key in place[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return result


def places_in(value):
    """The place of every field, and of the first item of every list."""
    keys = value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in places_in(value[key]))


def mutations(document, count):
    every = [(place, value) for place in places_in(document) for value in ODD_VALUES]
    return [changed(document, *each) for each in random.Random(0).sample(every, count)]


def count_refusals(read, inputs, file_name):
    """Any other exception, or a message without the file's name, fails the test."""
    messages = []
    for each in inputs:
        try:
            read(each)
        except DarknetError as error:
            messages.append(str(error))
    assert [message for message in messages if file_name not in message] == []
    return len(messages)


@pytest.fixture
def coco(detector):
    """Two copies of the bundled picture, labelled with just what the model finds."""
    found = detector(SHAPES_PICTURE)
    images = []
    annotations = []
    for image_id in (1, 2):
        Path(f"{image_id}.jpg").write_bytes(SHAPES_PICTURE.read_bytes())
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": 480, "height": 320})
        for (x1, y1, x2, y2), class_id in zip(found.boxes.tolist(), found.class_ids, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(class_id)}
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 2000, "iscrowd": 0}
            annotations.append(ids | shape)
    categories = [{"id": number, "name": name} for number, name in enumerate(detector.names)]
    return {"images": images, "annotations": annotations, "categories": categories}


@pytest.fixture
def measure(detector):
    def run(document):
        Path("a.json").write_text(json.dumps(document))
        return evaluate("a.json", detector, coco=True).coco

    return run


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("annotations", 1, "area"), "big", "annotations[1].area must be a number, 0 or more"),
        (("annotations", 1, "area"), NAN, "annotations[1].area must be a number, 0 or more"),
        (("annotations", 1, "area"), -1, "annotations[1].area must be a number, 0 or more"),
        (("annotations", 0, "iscrowd"), -1, "annotations[0].iscrowd must be 0 or 1, not -1."),
        (("annotations", 0, "id"), [1], "annotations[0].id must be a whole number or text"),
        (("annotations", 0, "bbox"), "1234", "annotation 1: its bbox is not"),
        (("annotations",), {}, "annotations must be a list of objects."),
        (("images", 0, "id"), None, "images[0].id must be a whole number or text, not None."),
        (("images", 0, "height"), [320], "images[0].height must be a number, not [320]."),
        (("images", 0, "file_name"), 1, "images[0].file_name must be a path, not 1."),
        (("images", 0, "file_name"), "a\0b", "images[0].file_name must be a path"),
        (("categories", 0, "name"), "\ud800", "categories[0].name must be text"),
        (("categories", 0, "id"), "a", "its category ids mix numbers and text."),
    ],
)
def test_coco_field_of_a_wrong_kind(place, value, message, coco, cli):
    Path("a.json").write_text(json.dumps(changed(coco, place, value)))
    assert f"a.json: {message}" in cli("map", "a.json", SHAPES, "--coco", status=1).err


def test_coco_as_other_tools_spell_it(coco, measure):
    expected = measure(coco)
    assert expected["ap"] == expected["ap_medium"] == pytest.approx(1)
    assert expected["ap_large"] == -1
    coco["images"][0].update(id="first", width="480", height=None)
    for each in coco["annotations"]:
        each.update(id=f"box {each['id']}", area="2000", bbox=list(map(str, each["bbox"])))
        each.update({"image_id": "first", "iscrowd": None} if each["image_id"] == 1 else {})
    assert measure(coco) == expected


def test_coco_area_of_null_is_the_boxs(coco, measure):
    for each in coco["annotations"]:
        each["area"] = None
    assert measure(coco)["ap_large"] == pytest.approx(1)


def test_mutated_coco(coco, measure):
    assert 0 < count_refusals(measure, mutations(coco, 80), "a.json") < 80


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('names: ["\\ud800"]', "a.yaml has an escape, such as \\ud800, that is no character."),
        ('names: [a]\nval: "\\udfff"', "a.yaml has an escape, such as \\ud800, that is no"),
        ("names: true", "a.yaml: its names file, true, is not there."),
    ],
)
def test_damaged_yaml(text, message, cli):
    Path("a.yaml").write_text(f"train: .\n{text}\n")
    assert message in cli("check", "a.yaml", status=1).err


def save_with(change, as_port):
    """Write the bundled model as a.pt, with one tensor changed."""
    contents = torch.load(SHAPES)
    tensors = contents["tensors"]
    tensors[HEAD_BIAS] = change(tensors[HEAD_BIAS])
    torch.save({f"blocks.{key}": x for key, x in tensors.items()} if as_port else contents, "a.pt")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("as_port", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to_sparse(), "bias is a sparse tensor"),
        (lambda x: x[None].to_sparse_csr(), "bias is a sparse tensor"),
        (lambda x: x.to("meta"), "bias is a meta tensor"),
        (
            lambda x: torch.nested.nested_tensor([x]),
            "bias is a nested tensor|_rebuild_nested_tensor",
        ),
        (lambda x: x * 1j, "bias is a tensor of torch.complex64"),
        (lambda x: x.to(torch.int8), "bias is a tensor of torch.int8"),
        (lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8), "a tensor of torch.qint8"),
        (lambda x: x[0].expand(10**6, 10**6), "parameters is past the limit"),
        (lambda x: x[0], r"do not fit its cfg|it has \(\), and the cfg needs"),
    ],
)
def test_tensors_that_are_no_weights(change, message, as_port):
    save_with(change, as_port)
    with pytest.raises(DarknetError, match=rf"a\.pt.*({message})"):
        read_pt("a.pt", read_pt(SHAPES).graph)


@pytest.mark.parametrize("as_port", [False, True])
def test_parameters_of_another_precision_are_read(as_port):
    save_with(lambda x: torch.nn.Parameter(x.double()), as_port)
    original = read_pt(SHAPES)
    bias = read_pt("a.pt", original.graph).tensors[HEAD_BIAS]
    assert bias.dtype == "float32" and bias.tolist() == original.tensors[HEAD_BIAS].tolist()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", torch.ones(2), "is damaged: `version` is missing, or of a wrong kind"),
        ("version", 2, "has format 2; upgrade"),
        ("names", "abc", "is damaged: `names` is missing, or of a wrong kind"),
        ("names", ["a", "b", "\ud800"], "is damaged: it holds a value of a wrong kind"),
        ("training", GONE, "is damaged: `training` is missing"),
        ("ranges", {0: [[NAN] * 3] * 2}, "is damaged: its contents do not fit"),
    ],
)
def test_damaged_pt(key, value, message, cli):
    torch.save(changed(torch.load(SHAPES), (key,), value), "a.pt")
    assert f"a.pt {message}" in cli("convert", "a.pt", "a.weights", status=1).err


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "a.onnx"
    convert(SHAPES, path, end_to_end=True)
    return path.read_bytes()


def metadata_of(contents):
    entries = onnx.load_from_string(contents).metadata_props
    return {each.key: json.loads(each.value) for each in entries}


def with_metadata(contents, metadata):
    model = onnx.load_from_string(contents)
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    return model.SerializeToString()


def detect_with(contents):
    Path("a.onnx").write_bytes(contents)
    return Detector.load("a.onnx")(SHAPES_PICTURE)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("names",), "abc", "`names` has a value that is missing or unknown"),
        (("names",), None, "an entry is missing, or of a wrong kind"),
        (("names",), ["one"], "it does not fit the network"),
        (("preprocessing", "fit"), "leterbox", "`preprocessing` has a value that is"),
        (("preprocessing", "scale"), 1, "`preprocessing` has a value that is"),
        (("postprocessing", "nms_distance_power"), NAN, "`nms_distance_power` must be a finite"),
        (("end_to_end", "thresh"), -1, "`thresh` and `nms` must be from 0 to 1"),
    ],
)
def test_damaged_onnx_metadata(place, value, cause, exported):
    with pytest.raises(DarknetError, match=rf"a\.onnx has damaged metadata: {cause}"):
        detect_with(with_metadata(exported, changed(metadata_of(exported), place, value)))


def test_mutated_onnx_metadata(exported):
    files = [with_metadata(exported, each) for each in mutations(metadata_of(exported), 40)]
    assert count_refusals(detect_with, files, "a.onnx") > 30


def test_onnx_cut_short_or_with_a_flipped_byte(exported):
    choose = random.Random(0)
    cut = [exported[:end] for end in choose.sample(range(len(exported)), 5)]
    assert count_refusals(detect_with, cut, "a.onnx") == 5
    among_nodes = choose.sample(range(10_000), 20)
    flipped = [exported[:n] + bytes([exported[n] ^ 0x10]) + exported[n + 1 :] for n in among_nodes]
    assert count_refusals(detect_with, flipped, "a.onnx") > 10


def test_a_size_too_large_for_memory(cli, shapes_data):
    for command in [
        ["detect", SHAPES, SHAPES_PICTURE],
        ["map", shapes_data, SHAPES],
        ["train", shapes_data, SHAPES],
        ["convert", SHAPES, "a.onnx"],
    ]:
        message = cli(*command, "--size", 320_000, status=1).err
        assert "shapes.pt: 4,377,600,000,000 bytes of activations at 320000x320000" in message
