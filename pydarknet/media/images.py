"""Any image as bytes in OpenCV's layout: height, width, and grey, BGR or BGRA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from PIL import Image, ImageOps

from pydarknet.errors import DarknetError
from pydarknet.util import files, limits

Picture = files.PathLike | np.ndarray | Image.Image
SUFFIXES = frozenset(
    f".{suffix}" for suffix in "jpg jpeg jpe jfif png bmp tif tiff webp ppm pgm gif".split()
)
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
_CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2BGR,
    (1, 4): cv2.COLOR_GRAY2BGRA,
    (3, 1): cv2.COLOR_BGR2GRAY,
    (3, 4): cv2.COLOR_BGR2BGRA,
    (4, 1): cv2.COLOR_BGRA2GRAY,
    (4, 3): cv2.COLOR_BGRA2BGR,
}

if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is too low for aerial scenes.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS)


def rgb_order(channels: int) -> list[int]:
    """The channel numbers that turn OpenCV's order into the network's, and back."""
    return [2, 1, 0, 3][:channels] if channels > 1 else [0]


def to_pixels(image: Picture, channels: int = 3, rgb: bool = False) -> np.ndarray:
    """Decode if need be, upright by the EXIF orientation. `rgb` describes an array."""
    if channels not in (1, 3, 4):
        raise DarknetError(f"Images have 1, 3 or 4 channels, but the cfg has channels={channels}.")
    if isinstance(image, str | os.PathLike):
        with _opened(image) as opened:
            ImageOps.exif_transpose(opened, in_place=True)
            pixels = _from_pillow(opened, channels)
    elif isinstance(image, Image.Image):
        with _decoding("the PIL image"):
            pixels = _from_pillow(ImageOps.exif_transpose(image), channels)
    else:
        pixels = _checked(image)
        pixels = pixels[..., rgb_order(pixels.shape[2])] if rgb else pixels
    pixels = np.ascontiguousarray(pixels)
    if pixels.shape[2] != channels:
        pixels = np.atleast_3d(cv2.cvtColor(pixels, _CONVERSIONS[pixels.shape[2], channels]))
    return pixels


def verify(path: files.PathLike) -> tuple[int, int]:
    """The upright width and height, after proving that the whole file decodes."""
    with _opened(path) as image:
        width, height = image.size
        image.draft("L", (1, 1))  # A JPEG decodes much faster at an eighth of its size.
        image.load()
        _check_depth(image)
        is_sideways = image.getexif().get(0x0112) in (5, 6, 7, 8)
        return (height, width) if is_sideways else (width, height)


@contextmanager
def _decoding(origin: object) -> Iterator[None]:
    try:
        yield
    except DarknetError:
        raise
    except Image.DecompressionBombError as error:
        message = f"{origin} is past the limit of {limits.IMAGE_PIXELS:,} pixels."
        raise DarknetError(message) from error
    except Image.UnidentifiedImageError as error:
        raise DarknetError(f"Cannot read {origin}: it is not an image that we know.") from error
    except Exception as error:  # Pillow's decoders raise many types for damaged files.
        reason = getattr(error, "strerror", None) or error
        raise DarknetError(f"Cannot read {origin}: {reason}.") from error


@contextmanager
def _opened(path: files.PathLike) -> Iterator[Image.Image]:
    with _decoding(path), Image.open(path, formats=FORMATS) as image:
        limits.enforce(path, image.width * image.height, limits.IMAGE_PIXELS, "pixels")
        yield image


def _check_depth(image: Image.Image) -> None:
    is_wide = image.mode == "I" and (np.asarray(image) >> 16).any()
    if is_wide or image.mode == "F":
        raise ValueError("its 32-bit values have no agreed white; convert it to 8 or 16 bits")


def _from_pillow(image: Image.Image, channels: int) -> np.ndarray:
    _check_depth(image)
    if image.mode.startswith("I"):
        return (np.asarray(image) >> 8).astype(np.uint8)[..., None]
    if image.mode == "P" or channels == 4:
        image = image.convert("RGBA")
    elif image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    data = image.tobytes("raw", image.mode.replace("RGB", "BGR"))
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def _checked(array: object) -> np.ndarray:
    if isinstance(array, np.ndarray):
        shaped = array[..., None] if array.ndim == 2 else array
        is_image = shaped.ndim == 3 and shaped.shape[2] in (1, 3, 4) and shaped.size > 0
        if is_image and array.dtype == np.uint8:
            limits.enforce("The array", shaped[..., 0].size, limits.IMAGE_PIXELS, "pixels")
            return shaped
        found = f"{array.dtype} of shape {array.shape}"
    else:
        found = "None (did cv2.imread fail?)" if array is None else type(array).__name__
    raise DarknetError(
        "Expected a path, a PIL image, or a uint8 array of shape (height, width, 3) in BGR order, "
        f"not {found}. For several images, give a list."
    )
