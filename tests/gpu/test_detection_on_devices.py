"""Detection on each device, against the plain network on the CPU. Nothing here needs ../shared."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from conftest import CUDA, SHAPES, SHAPES_PICTURE, assert_same, engine_of, graph_of, random_network

from pydarknet import Classifier, Detector, Network, dnn, evaluate
from pydarknet.model.layers import SECTIONS
from pydarknet.model.layers.activations import ACTIVATIONS
from pydarknet.ops.decode import Decoder
from pydarknet.ops.resize import Fit, network_input
from pydarknet.runtime import devices
from pydarknet.zoo.loading import load_graph

PICTURE = cv2.imread(str(SHAPES_PICTURE))
TOLERANCES = {"fp32": 2e-5, "fp16": 5e-3, "bf16": 4e-2}
STEM = "[conv] filters=16 size=3 pad=1 batch_normalize=1 activation=leaky "
DETECTOR = STEM + (
    "[conv] filters=16 size=3 pad=1 groups=16 activation=mish [shortcut] from=0 "
    "[conv] filters=16 size=3 pad=1 dilation=2 activation=swish [conv] filters=16 size=3 pad=1 "
    "share_index=3 activation=leaky [sam] from=-2 [avgpool] "
    "[scale_channels] from=-2 [global_maxpool] [scale_channels] from=-2 [channel_pool] "
    "[route] layers=-2,-1 [conv] filters=16 stride=2 antialiasing=1 activation=relu [batchnorm] "
    "[activation] activation=tanh [dropout] [maxpool] size=3 stride=1 [local_avgpool] size=2 "
    "stride=1 [shortcut] from=-3 weights_type=per_channel weights_normalization=softmax "
    "[reorg] stride=2 [upsample] [reorg3d] stride=2 [route] layers=-1 groups=2 group_id=1 [empty] "
    "[conv] filters=14 activation=linear [yolo] classes=2 num=2 anchors=8,8,16,9 scale_x_y=1.1 "
    "[route] layers=-3 [conv] filters=11 activation=linear [Gaussian_yolo] classes=2 anchors=9,9 "
    "[route] layers=-3 [conv] filters=7 activation=linear [region] classes=2 softmax=1 anchors=2,2"
)
CLASSIFIER = (
    STEM + "[maxpool] size=8 stride=8 [connected] output=7 activation=linear [softmax] [cost]"
)


@pytest.fixture(autouse=True)
def every_capture_succeeds(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "capture" in each.message]


class PlainRunner:
    """Takes the place of a detector's engine, so that the CPU's is not its own reference."""

    batch = 1
    lanes = 0
    overlaps = False
    threads = 1

    def __init__(self):
        self.network = Network.load(SHAPES).eval()
        self.decoder = Decoder(self.network.graph)

    @torch.no_grad()
    def start(self, images, fits, criteria, slots):
        maps = self.network(network_input(images, fits))
        candidates = self.decoder.candidates(maps, self.network.graph.size, criteria.thresh)
        return lambda: criteria.select(candidates, fits)


def plain_detector(**options):
    detector = Detector.load(SHAPES, device="cpu", brief=True, **options)
    detector.runner = PlainRunner()
    return detector


@pytest.fixture(scope="module")
def on_cpu():
    """Like the next two, it is made before any simulation begins."""
    return plain_detector()


@pytest.fixture(scope="module")
def letterboxing_on_cpu():
    return plain_detector(letterbox=True)


@pytest.fixture(scope="module")
def tiling_on_cpu():
    return plain_detector(tile=(300, 200))


def pictures(count):
    """No two alike, in size or in content."""
    sizes = [(480 + 37 * (n % 7), 320 + 51 * (n % 5)) for n in range(count)]
    return [cv2.resize(np.roll(PICTURE, 9 * n, 1), size) for n, size in enumerate(sizes)]


def assert_agrees(engine, network, images, tolerance):
    with torch.no_grad():
        expected = network(images)
    for ours, plain in zip(engine(images), expected, strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm()


def require(precision, device):
    if reason := devices.why_unavailable(precision, devices.choose_device(device)):
        pytest.skip(reason)


def test_the_two_networks_have_every_layer_type():
    kinds = {type(layer) for text in (DETECTOR, CLASSIFIER) for layer in graph_of(text).layers}
    assert kinds == set(SECTIONS.values())


@pytest.mark.parametrize("text", [DETECTOR, CLASSIFIER], ids=["detector", "classifier"])
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES.items())
def test_every_layer_type(text, precision, tolerance, device):
    require(precision, device)
    network = random_network(graph_of(text))
    engine = engine_of(network.weights(), device, precision)
    for count in (1, 3, 1):
        assert_agrees(engine, network, torch.rand(count, 3, 32, 32), tolerance)


def test_every_activation(device):
    layers = "".join(f"[route] layers=0 [activation] activation={name} " for name in ACTIVATIONS)
    network = random_network(graph_of(f"[empty] {layers}"))
    network.results = list(range(2, len(network.blocks), 2))
    images = 4 * torch.randn(2, 3, 32, 32)
    outputs = engine_of(network.weights(), device, results=network.results)(images)
    torch.testing.assert_close(outputs, network.outputs(images, network.results))


@pytest.mark.parametrize("name", ["yolov3", "yolov4", "yolov7-tiny"])
def test_stock_networks_in_true_fp32(name, device):
    """TF32 would be off by about a thousandth."""
    network = random_network(load_graph(name).resized(96))
    assert_agrees(engine_of(network.weights(), device), network, torch.rand(1, 3, 96, 96), 1e-4)


@pytest.mark.parametrize("thresh", [0.5, 0.2, 0])
def test_every_kind_of_head_at_any_count_of_boxes(thresh, device):
    network = random_network(graph_of(DETECTOR, "width=96 height=96 channels=3"))
    found = Detector(network, device=device, thresh=thresh, nms=1)(PICTURE)
    with torch.no_grad():
        maps = network(network_input([PICTURE], [Fit.stretch((480, 320), (96, 96))]))
        scores = Decoder(network.graph).candidates(maps, (96, 96), thresh).scores
    assert len(scores) > 256 or thresh == 0.5
    np.testing.assert_allclose(found.scores, np.sort(scores)[::-1], atol=1e-5)


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("brief", [False, True])
def test_images_of_many_sizes_singly_and_in_batches(
    letterbox, brief, device, on_cpu, letterboxing_on_cpu
):
    images = [*pictures(70), cv2.resize(PICTURE, (4000, 3000)), np.zeros((1, 1, 3), np.uint8)]
    expected = letterboxing_on_cpu if letterbox else on_cpu
    detector = Detector.load(SHAPES, device=device, letterbox=letterbox, brief=brief)
    for found, image in zip(detector(images), images, strict=True):
        assert_same(found, expected(image))
    for image in images[::-9]:
        assert_same(detector(image), expected(image))


def test_earlier_results_outlive_later_calls(device):
    engine = engine_of(Network.load(SHAPES).weights(), device)
    images = torch.rand(1, 3, 128, 192)
    (first,) = engine(images)
    kept = first.clone()
    assert not torch.equal(engine(1 - images)[0], kept) and torch.equal(first, kept)


def test_threads_share_detectors(device, on_cpu):
    detectors = [Detector.load(SHAPES, device=device) for _ in range(2)]
    images = pictures(32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: detectors[n % 2](images[n]), range(32)))
    for found, image in zip(results, images, strict=True):
        assert_same(found, on_cpu(image))


def test_callers_settings_do_not_reach_the_results(device, on_cpu, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with torch.autocast(device, torch.bfloat16):
        detector = Detector.load(SHAPES, device=device)
        first = detector(PICTURE)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    for found in (first, detector(PICTURE)):
        assert_same(found, on_cpu(PICTURE))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_accuracy_in_each_precision(precision, device, shapes_data):
    """The bundled model finds every shape that was drawn, and nothing else."""
    require(precision, device)
    labels = shapes_data.parent.glob("valid/*.txt")
    drawn = sum(len(path.read_text().splitlines()) for path in labels)
    report = evaluate(shapes_data, SHAPES, device=device, precision=precision)
    assert report.map == pytest.approx(1, abs=0.003)
    assert (report.tp, report.fp, report.fn) == (drawn, 0, 0)


def test_compile(real_device, on_cpu):
    detector = Detector.load(SHAPES, device=real_device, compile=True)
    for image in pictures(3):
        assert_same(detector(image), on_cpu(image))


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cards_without_our_kernels(precision, device, monkeypatch):
    monkeypatch.setattr("pydarknet.runtime.engine.prefers_triton", lambda *_: False)
    network = random_network(graph_of(DETECTOR))
    engine = engine_of(network.weights(), device, precision)
    assert_agrees(engine, network, torch.rand(2, 3, 32, 32), TOLERANCES[precision])


def test_tiles(device, tiling_on_cpu):
    found = Detector.load(SHAPES, device=device, tile=(300, 200))(PICTURE)
    assert_same(found, tiling_on_cpu(PICTURE))


def test_tiles_find_each_drawn_circle_once(device):
    """The tiles are 480 by 320, and start every 360 and 240 pixels."""
    centres = [
        (135, 115),  # In one tile.
        (420, 640),  # Whole in two.
        (780, 280),  # Whole in four.
        (1185, 880),  # Whole in one, and cut by the edge of another.
    ]
    scene = np.full((1040, 1560, 3), 60, np.uint8)
    for centre in centres:
        cv2.circle(scene, centre, 35, (80, 255, 160), cv2.FILLED)
    # In the whole scene the circles are specks, which the model takes for triangles.
    detector = Detector.load(SHAPES, device=device, classes=["circle"])
    assert len(detector(scene)) == 0
    detector.tile = 480, 320
    expected = [(x - 35, y - 35, x + 35, y + 35) for x, y in centres]
    np.testing.assert_allclose(sorted(detector(scene).boxes.tolist()), expected, atol=5)


def test_classifier(device):
    network = random_network(graph_of(CLASSIFIER))
    guesses = Classifier(network, device=device)(PICTURE, top=7)
    (expected,) = network(network_input([PICTURE], [Fit.crop((480, 320), (32, 32))]))
    scores = [guess.score for guess in sorted(guesses, key=lambda guess: guess.class_id)]
    assert scores == pytest.approx(expected.flatten().tolist(), abs=1e-5)


def test_dnn(device, shapes):
    net = dnn.readNetFromDarknet(*shapes)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA if device == "cuda" else dnn.DNN_TARGET_CPU)
    network = Network.load(*shapes)
    for image, size in zip(pictures(3), [(192, 128), (96, 64), (192, 128)], strict=True):
        blob = dnn.blobFromImage(image, 1 / 255, size, swapRB=True)
        net.setInput(blob)
        with torch.no_grad():
            expected = Decoder(network.graph)(network(torch.from_numpy(blob)), size)
        # OpenCV's batch norm differs a little from Darknet's.
        np.testing.assert_allclose(net.forward()[:, 4], expected.objectness[0], atol=2e-3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_devices(on_cpu):
    detectors = [Detector.load(SHAPES, device=f"cuda:{number}") for number in range(2)]
    for image in pictures(4):
        for detector in detectors:
            assert_same(detector(image), on_cpu(image))
