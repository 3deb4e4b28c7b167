"""A user's own section types: their tensors, `--import`, and the messages for mistakes."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SHAPES,
    SHAPES_PICTURE,
    assert_same,
    cfg_text,
    graph_of,
    random_network,
    run_python,
)
from torch import nn

from pydarknet import Classifier, DarknetError, Detector, Layer, Network, convert, train
from pydarknet.model.importing import import_sections
from pydarknet.model.layers import SECTIONS, Stored
from pydarknet.model.weights import Weights
from pydarknet.zoo.initialization import initialized

OWN = ROOT / "tests/fixtures/own_layers.py"
BRIEFLY = ["--iterations", 2, "--batch", 2, "--size", 64]
HEADER = "import torch\nfrom torch import nn\nfrom pydarknet import Layer\n"


@pytest.fixture(autouse=True)
def forget_sections(monkeypatch):
    """Each test starts as a new process would, with the built-in sections only."""
    builtin = dict(SECTIONS)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        SECTIONS.clear()
        SECTIONS.update(builtin)
        for name in ("own_layers", "mine", "beside"):
            sys.modules.pop(name, None)

    yield forget
    forget()


@pytest.fixture
def cfg():
    """The bundled model's cfg, with both of the fixture's sections."""
    text = (ROOT / "examples/shapes.cfg").read_text()
    Path("own.cfg").write_text(text.replace("# 5", "[mixer]\n[gate]\n"))
    return "own.cfg"


@pytest.fixture
def model(cfg):
    """A .pt of that cfg, in which the new layers have an effect."""
    import_sections(OWN)
    network = Network.load(cfg)
    for ours, theirs in zip([0, 1, 2, 3, 4, 7, 8], Network.load(SHAPES).blocks, strict=False):
        network.blocks[ours].load_state_dict(theirs.state_dict())
    network.blocks[5].gain.data.fill_(1)
    network.save("own.pt")
    return "own.pt"


def started(layers, seed=0):
    graph = graph_of(layers, "width=8 height=8 channels=4")
    return Network(initialized(Weights(graph), torch.Generator().manual_seed(seed))).eval()


def test_a_weights_file_has_the_parts_in_order():
    import_sections(OWN)
    network = started("[mixer] hidden=2")
    block = network.blocks[0]
    conv, norm, _ = block.body
    attend = block.attend
    tensors = [conv.weight, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var]
    tensors += [block.gain, attend.in_proj_weight, attend.in_proj_bias]
    tensors += [attend.out_proj.weight, attend.out_proj.bias]
    tensors += [block.expand.weight, block.order, block.fixed]
    network.save("a.weights")
    expected = torch.cat([x.detach().flatten().float() for x in tensors])
    np.testing.assert_array_equal(np.fromfile("a.weights", "<f4", offset=20), expected)
    assert block.again.weight is conv.weight and block.order.dtype == torch.int64
    assert "fixed" not in dict(block.named_parameters())


def test_modules_initialise_themselves_from_the_seed():
    import_sections(OWN)
    before = torch.get_rng_state()
    first, again, other = (started("[mixer] [mixer]", seed).weights().tensors for seed in (1, 1, 2))
    assert torch.equal(before, torch.get_rng_state())
    assert all(np.array_equal(first[key], again[key]) for key in first)
    kernel = first["0.body.0.weight"]
    assert 0.4 < abs(kernel).max() <= 0.5  # torch's bound is one over the root of the 4 inputs.
    assert first["0.gain"] == np.float32(0.1)
    assert (kernel != other["0.body.0.weight"]).all() and (kernel != first["1.body.0.weight"]).all()


def test_flops_are_counted():
    import_sections(OWN)
    pixels, channels, hidden = 64, 4, 8
    convolutions = 2 * pixels * channels * hidden + 3 * pixels * hidden
    attention = 4 * pixels * hidden**2 + 2 * pixels**2 * hidden
    assert started("[mixer]").graph.flops == 2 * (convolutions + attention)


def test_a_layer_may_list_its_own_tensors():
    class Listed(Layer, names="listed"):
        def stored(self):
            return [*super().stored(), Stored("c.bias", (4,), 7), Stored("c.weight", (4, 4, 1, 1))]

        def parts(self):
            return {"c": nn.Conv2d(4, 4, 1, device="meta")}

        def forward(self, block, x):
            return block.c(x)

    network = started("[listed]")
    assert list(network.weights().tensors) == ["0.c.bias", "0.c.weight"]
    assert (network(torch.zeros(1, 4, 8, 8))[0] == 7).all()


def test_a_layer_may_use_view_and_work_in_place():
    class Rough(Layer, names="rough"):
        def forward(self, block, x):
            return x.view(-1).neg_().view(x.shape)

    images = torch.rand(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    assert not started("[empty] [rough] [shortcut] from=0")(images)[0].any()


def test_every_form_of_a_model_detects_alike(model, cli):
    found = Detector(model, thresh=0.1)(SHAPES_PICTURE)
    assert not np.array_equal(found.scores, Detector(SHAPES, thresh=0.1)(SHAPES_PICTURE).scores)
    convert(model, "out/own.weights")
    with torch.inference_mode():
        pickled = pickle.loads(pickle.dumps(Detector("out/own.cfg", "out/own.weights", thresh=0.1)))
    assert_same(pickled(SHAPES_PICTURE), found)
    assert_same(Detector(copy.deepcopy(Network.load(model)), thresh=0.1)(SHAPES_PICTURE), found)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"opset": 13, "dynamic_size": True}, {"end_to_end": True, "thresh": 0.1}],
    ids=["plain", "dynamic", "end to end"],
)
def test_onnx_needs_no_import(model, options, forget_sections):
    found = Detector(model, thresh=0.1)(SHAPES_PICTURE)
    convert(model, "own.onnx", **options)
    forget_sections()
    assert_same(Detector("own.onnx", thresh=0.1)(SHAPES_PICTURE), found)


@pytest.mark.slow
def test_uneven_chunks_and_whole_means_in_an_old_opset():
    class Chunks(Layer, names="chunks"):
        def forward(self, block, x):
            return torch.cat(x.chunk(3, 1)[::-1], 1) + x.mean()

    network = random_network(graph_of("[conv] filters=8 [chunks] [avgpool] [softmax]"))
    network.save("a.pt")
    convert("a.pt", "a.onnx", opset=13)
    ours, onnx = (Classifier(name)(SHAPES_PICTURE) for name in ("a.pt", "a.onnx"))
    np.testing.assert_allclose([x.score for x in onnx], [x.score for x in ours], atol=1e-5)


@pytest.mark.slow
def test_what_cannot_be_exported_gets_its_line(cli):
    body = "def forward(self, block, x): return x if x.sum() > 0 else -x"
    Path("mine.py").write_text(f"{HEADER}class Mine(Layer, names='mine'):\n    {body}\n")
    import_sections("mine.py")
    random_network(graph_of("[conv] [mine]")).save("a.pt")
    (message,) = cli("convert", "a.pt", "a.onnx", status=1).err.splitlines()
    assert "[mine]" in message and "mine.py:5" in message


def test_a_model_says_what_it_needs(cfg, shapes_data, cli, forget_sections):
    cli("--import", OWN, "train", shapes_data, cfg, SHAPES, *BRIEFLY)
    for model in (cfg, "backup", "backup/own_last.pt"):
        forget_sections()
        message = cli("info", model, status=1).err
        assert "[mixer]" in message and "--import" in message and "own_layers" not in sys.modules
        assert "mixer" in cli("info", model, "--import", OWN).out


@pytest.mark.slow
def test_pruning_narrows_a_channelwise_layer(model, shapes_data):
    network = train(shapes_data, model, prune=0.5, iterations=1, batch=8, size=32).network
    assert network.graph.layers[5].shape.channels == 64
    assert network.graph.layers[3].shape.channels < 64
    graph = graph_of("[conv] filters=3 [gate]")
    kept = np.array([True, False, True])
    scale = np.arange(3).reshape(1, 3, 1, 1)
    assert graph.layers[1].narrowed(scale, kept, kept).tolist() == [[[[0]], [[2]]]]


def test_darknets_commands_and_several_files(model, cli, forget_sections):
    convert(model, "out/own.weights")
    forget_sections()
    Path("beside.py").write_text(HEADER + "class A(Layer, names='a'): pass")
    Path("mine.py").write_text("from beside import *\nclass B(Layer, names='b'): pass")
    Path("json.py").write_text(HEADER + "class C(Layer, names='c'): pass")
    imports = [f"--import={name}" for name in ("mine.py", "beside.py", "json.py", OWN, OWN)]
    output = cli(*imports, "detect", "out/own.cfg", "out/own.weights", SHAPES_PICTURE, "-dont_show")
    assert "class_0: 100%" in output.out and {"a", "b", "c"} < set(SECTIONS)
    assert hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def forward(self block): pass", "mine.py:5: SyntaxError"),
        ("import absent_package", "mine.py:5: ModuleNotFoundError"),
        ("raise SystemExit", "exits when it is imported"),
        ("def parts(self): return {'a': nn.Conv2d(3)}", "mine.py:5: TypeError"),
        ("def forward(self, block, x): return x.view(7, 7)", "mine.py:5: RuntimeError: shape"),
        ("def forward(self, x): return x", "needs Mine.forward(self, block, x)"),
        ("def forward(self, block, x): pass", "one tensor, not NoneType"),
        ("def forward(self, block, x): return x[:, 1:]", "(1, 2, 32, 32), but its output_shape"),
        ("def output_shape(self, s): return 3, 16.5, 16", "whole numbers"),
        ("def parts(self): return nn.ReLU()", "must return a dict"),
        ("def parts(self): return {'layer': nn.ReLU()}", "the name 'layer'"),
        ("def parts(self): return {'a': [nn.PReLU()]}", "nn.ModuleList"),
        ("def parts(self): self.a = nn.PReLU(); return {}", "neither trained nor saved"),
        ("def parts(self): return {'a': nn.LazyLinear(2)}", "lazy module"),
        ("def parts(self): return {'a': nn.PReLU(device='meta')}", "on the CPU"),
        ("def parts(self): return {'a': torch.zeros(1).log()}", "persistent=False"),
        ("class Other(Layer, names='route'): pass", "[route], which"),
    ],
)
def test_mistakes_get_a_message(body, message, cli):
    Path("mine.py").write_text(f"{HEADER}class Mine(Layer, names='mine'):\n    {body}\n")
    Path("mine.cfg").write_text(cfg_text("[mine]"))
    assert message in cli("--import", "mine.py", "info", "mine.cfg", status=1).err


def test_files_that_are_no_import(cfg, cli):
    assert "gone.py" in cli("--import", "gone.py", "info", SHAPES, status=1).err
    assert ".py file" in cli("--import", cfg, "info", SHAPES, status=1).err
    Path("mine.py").write_text("")
    assert "defines no section type" in cli("--import", "mine.py", "info", SHAPES).err


def test_a_shape_is_checked_at_every_size():
    class Half(Layer, names="half"):
        def output_shape(self, source):
            return source.channels, source.height // 2, source.width // 2

        def forward(self, block, x):
            return x[:, :, ::2, ::2]

    network = started("[half]")
    assert network(torch.zeros(1, 4, 6, 6))[0].shape == (1, 4, 3, 3)
    with pytest.raises(DarknetError, match=r"test\.cfg:5: in \[half\].*\(1, 4, 4, 4\)"):
        network(torch.zeros(1, 4, 7, 7))


def test_changed_code_is_named_as_the_cause(model, monkeypatch):
    convert(model, "out/own.weights")
    monkeypatch.setattr(SECTIONS["mixer"], "hidden", 4)
    for files in ([model], ["out/own.cfg", "out/own.weights"]):
        with pytest.raises(DarknetError, match=r"Has the code of \[mixer\], \[gate\] changed"):
            Network.load(*files)


def test_built_in_sections_need_no_torch():
    cfgs = [*ROOT.glob("cfg/*.cfg"), *ROOT.glob("tests/records/layers/*.cfg")]
    script = (
        "import sys; from pydarknet.zoo.loading import load_graph\n"
        "print(sum(load_graph(x).flops > 0 for x in sys.argv[1:]) > 4, 'torch' in sys.modules)"
    )
    assert run_python("-c", script, *cfgs).stdout == "True False\n"
