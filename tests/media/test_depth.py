"""Images deeper than 8 bits."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import SHAPES, SHAPES_PICTURE, SMALL, assert_same
from PIL import Image

from pydarknet import DarknetError, Detector, evaluate, train
from pydarknet.media.images import to_pixels

GREY = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
GREY[0, :2] = 0, 255


def deepened(pixels, black, white):
    return np.round(black + pixels / 255 * (white - black)).astype(np.uint16)


def write_png(name, values, bits):
    data = cv2.imencode(".png", values)[1].tobytes()
    chunk = b"sBIT" + bytes([bits])
    sbit = struct.pack(">I", 1) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path(name).write_bytes(data[:33] + sbit + data[33:])


def write_pgm(name, values, bits):
    header = f"P5\n# a camera\n30 20\n{2**bits - 1}\n".encode()
    Path(name).write_bytes(header + values.astype(">u2").tobytes())


def write_tiff(name, values, bits):
    Image.fromarray(values).save(name, tiffinfo={281: 2**bits - 1})


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize(
    ("name", "write"), [("a.png", write_png), ("a.pgm", write_pgm), ("a.tif", write_tiff)]
)
def test_depth_that_the_file_states(name, write, bits):
    write(name, deepened(GREY, 0, 2**bits - 1), bits)
    assert np.array_equal(to_pixels(name, 1)[..., 0], GREY)


def test_png_that_states_its_depth_and_fills_16_bits():
    write_png("a.png", deepened(GREY, 0, 65535), 12)
    assert np.array_equal(to_pixels("a.png", 1)[..., 0], GREY)


@pytest.mark.parametrize("levels", [(0, 1023), (0, 4095), (0, 16383), (27_000, 31_000)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_ambiguous_white(levels, suffix):
    name = f"a.{suffix}"
    cv2.imwrite(name, deepened(GREY, *levels))
    for image in (name, Image.open(name)):
        with pytest.raises(DarknetError, match=r"white is ambiguous.*--levels"):
            to_pixels(image)
        for given in (levels, "auto"):
            assert np.array_equal(to_pixels(image, 1, levels=given)[..., 0], GREY)


def test_floats_need_levels():
    cv2.imwrite("a.tif", GREY.astype(np.float32) / 10 - 5)
    with pytest.raises(DarknetError, match="--levels"):
        to_pixels("a.tif")
    assert np.array_equal(to_pixels("a.tif", 1, levels=(-5, 20.5))[..., 0], GREY)


def test_thermal_case(case, cli):
    command = case("thermal-16-bit")
    assert "--levels" in cli(*command, status=1).out
    assert "No problems" in cli(*command, "--levels", "auto").out


def test_levels_give_the_8_bit_results(cli, shapes_data, detector):
    expected = evaluate(shapes_data, SHAPES)
    for path in Path("set").glob("*/*.jpg"):
        cv2.imwrite(str(path.with_suffix(".png")), deepened(cv2.imread(str(path)), 7000, 9000))
        path.unlink()
    for command in (["map", shapes_data, SHAPES], ["train", shapes_data, SMALL]):
        assert "--levels" in cli(*command, status=1).err
    assert evaluate(shapes_data, SHAPES, levels=(7000, 9000)).map == expected.map

    deep = deepened(cv2.imread(str(SHAPES_PICTURE)), 7000, 9000)
    cli("convert", SHAPES, "deep.pt", "--levels", "7000,9000")
    assert_same(Detector.load("deep.pt")(deep), detector(SHAPES_PICTURE))
    trained = train(shapes_data, SMALL, levels="7000,9000")
    assert Detector.load(trained.cfg, trained.weights).levels == (7000, 9000)
    assert train(shapes_data, SMALL, resume=True, iterations=7).network.graph.net.levels
