"""Cfgs as users write them."""

import pytest
from conftest import RESAVED, ROOT, cfg_text, graph_of

from pydarknet import DarknetError
from pydarknet.model.cfg import Cfg
from pydarknet.zoo.loading import load_graph

CLEAN = (ROOT / "examples/shapes.cfg").read_text()
HEAD = "[conv] filters=6 [yolo] classes=1 anchors=8,8"


def reading(graph):
    sections = [graph.net, *graph.layers]
    return [{key: getattr(s, key) for key in s.declared()} for s in sections]


def load(tmp_path, data):
    path = tmp_path / "a.cfg"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_graph(path)


FORMS = RESAVED | {
    "comment after a number": lambda text: text.replace("width=192", "width=192#608,1"),
    "comment after a section": lambda text: text.replace("[yolo]", "[yolo] # the head"),
    "semicolon": lambda text: text.replace("# ", "; "),
    "spaces": lambda text: text.replace("=", " = ").replace(",", " , "),
    "bare point": lambda text: text.replace("=0.", "=."),
    "comma after anchors": lambda text: text.replace("52,52", "52,52,"),
    "Latin-1 comment": lambda text: b"# caf\xe9\n" + text.encode(),
    "aliases": lambda text: text.replace("[convolutional]", "[conv]").replace("[net]", "[network]"),
}


@pytest.mark.parametrize("form", FORMS)
def test_reads_as_the_clean_file(form, tmp_path, caplog):
    assert reading(load(tmp_path, FORMS[form](CLEAN))) == reading(load(tmp_path, CLEAN))
    assert not caplog.records


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[convolutionl]", r":5: unknown section.*Did you mean convolutional"),
        ("[conv] activation=leeky", r":6: .*Did you mean leaky"),
        ("policy=step5 [conv]", r":5: .*Did you mean step"),
        ("[conv] activation=leaky#was_mish", r":6: .*ambiguous.*relu"),
        ("[conv] Filters=4", r":6: Filters is ambiguous.*ignores"),
        ("[conv] filters=1e3", r":6: .*whole number"),
        ("[conv] filters=0", r":6: .*at least 1"),
        ("[conv] filters", r":6: expected \[section\] or key=value"),
        ("[conv] groups=2", r":6: groups=2 must divide"),
        ("[conv] [route] layers=-2", r":7: .*out of range"),
        ("[conv] [route] layers=1", r":7: .*out of range"),
        ("[conv] [conv] stride=2 [route] layers=0,1", r":9: .*unequal sizes"),
        (f"{HEAD} mask=1", r":10: mask goes beyond"),
        (f"{HEAD} num=2", r":9: num=2 needs 4 numbers"),
        ("[conv] filters=255 [yolo] classes=1 anchors=8,8", r":6: .*needs filters=6"),
        ("[lstm]", r":5: \[lstm\]: recurrent"),
        ("[detection]", r":5: \[detection\]: YOLOv1"),
        ("[conv] xnor=1", r":6: xnor: XNOR"),
        ("[conv] [region] tree=9k.tree", r":7: tree: YOLO9000"),
        ("", "no layers"),
    ],
)
def test_mistake_names_its_line(layers, message):
    with pytest.raises(DarknetError, match=f"^test.cfg.*{message.lstrip(':')}"):
        graph_of(layers)


def test_size_that_the_strides_cannot_take():
    with pytest.raises(DarknetError, match=r"400x400; the nearest sizes .* 384x384 and 416x416"):
        load_graph("yolov3").resized(400)


def test_unread_key_warns_once(tmp_path, caplog):
    load(tmp_path, cfg_text("[conv] filter=4"))
    (warning,) = caplog.messages
    assert "a.cfg:6" in warning and "Did you mean filters?" in warning


@pytest.mark.parametrize(
    ("name", "warning"), [("unused-anchors-missing", "anchors"), ("nms-kind-typo", "nms_kind")]
)
def test_slips_that_darknet_forgives(name, warning, case, cli):
    output = cli(*case(name))
    assert warning in output.err and output.err.count("Warning") == 1
    (head,) = load_graph("m.cfg").heads
    assert head.distance_power is None and "square: 47%" in output.out


def test_first_of_two_values_wins(tmp_path, caplog):
    assert load(tmp_path, cfg_text("[conv] filters=4 filters=5")).layers[0].filters == 4
    assert "a.cfg:7: filters is repeated" in caplog.text


def test_edit_changes_only_the_lines_concerned():
    text = "[net]\r\nwidth = 32 # was 64\r\nheight=32\r\n[conv]\r\n"
    edited = Cfg(text).edited({-1: {"width": 32, "height": 64}, 0: {"size": 3}})
    assert edited.text == "[net]\r\nwidth = 32 # was 64\r\nheight=64\r\n[conv]\r\nsize=3\r\n"


def test_missing_cfg_is_not_replaced_by_the_stock_one(cli):
    assert "pydarknet new yolov4 cfg/yolov4.cfg" in cli("info", "cfg/yolov4.cfg", status=1).err
