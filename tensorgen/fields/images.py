"""Decoding JPEG and PNG bytes, through simplejpeg, imagecodecs and Pillow."""

from __future__ import annotations

import importlib.util
import io
import struct
from collections.abc import Callable

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.util.arrays import Array, Shape

#: A few bytes can declare any size, so an image with more pixels is refused before anything is allocated.
MOST_PIXELS = 1 << 27

_JPEG_SIGNATURE, _PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# A PNG's width, height and colour type, which follow its signature and the length and the name of its first chunk.
_PNG_HEADER = struct.Struct(">16xIIxB")
_PNG_PALETTE = 3
# The channels of each colour type of PNG.
_PNG_CHANNELS = {0: 1, 2: 3, _PNG_PALETTE: 3, 4: 2, 6: 4}
#: So many bytes tell whether a value is an image.
SIGNATURE_BYTES = len(_PNG_SIGNATURE)
# How much red, green and blue count towards grey, by ITU-R BT.601.
_LUMA = np.array([0.299, 0.587, 0.114])


def require_libraries(purpose: str, *modules: str) -> None:
    """Raise `ConfigError` unless these modules of the `images` extra are installed. None is imported."""
    absent = ["pillow" if module == "PIL" else module for module in modules if importlib.util.find_spec(module) is None]
    if absent:
        raise ConfigError(f"{purpose} needs libraries that are not installed. Run: pip install {' '.join(absent)}")


def decode_image(stored: Array, allocate: Callable[[Shape], Array], keeps_palette_indices: bool) -> Array:
    """The pixels of the JPEG or PNG whose bytes begin `stored`, as (height, width, channels).

    The channels are grey or RGB, and then alpha if a PNG has that. A PNG with 16 bits a channel keeps them. A JPEG is
    decoded into the array of bytes that `allocate` gives for its shape.
    """
    if stored.dtype.kind not in "SV" and stored.itemsize > 1:
        raise ReadError(Cause(FaultKind.VALUE, f"it holds {stored.dtype}, and not the bytes of an image"))
    data = stored.tobytes()
    if data.startswith(_JPEG_SIGNATURE):
        return _decode_jpeg(data, allocate)
    if data.startswith(_PNG_SIGNATURE):
        return _decode_png(data, keeps_palette_indices)
    if not data:
        raise ReadError(Cause(FaultKind.NO_VALUE, "it is empty, so it is not an image"))
    raise ReadError(Cause(FaultKind.VALUE, "it is neither a JPEG nor a PNG", detail=f": it begins {data[:8]!r}"))


def is_image(data: bytes) -> bool:
    """Whether these bytes begin as a JPEG or a PNG does."""
    return data.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE))


def declared_shape(data: bytes) -> Shape | None:
    """The (height, width, channels) in an image's header. None if it is no image, and zeros if they cannot be read."""
    if not is_image(data):
        return None
    try:
        if data.startswith(_PNG_SIGNATURE):
            width, height, colour_type = _PNG_HEADER.unpack_from(data)
            return height, width, _PNG_CHANNELS[colour_type]
        import simplejpeg

        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ImportError, ValueError, KeyError, struct.error):
        return 0, 0, 3
    return height, width, 1 if colorspace == "Gray" else 3


def _decode_jpeg(data: bytes, allocate: Callable[[Shape], Array]) -> Array:
    import simplejpeg

    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        _require_within_limit(height, width)
        is_grey = colorspace == "Gray"
        pixels = allocate((height, width, 1 if is_grey else 3))
        simplejpeg.decode_jpeg(data, "GRAY" if is_grey else "RGB", buffer=pixels)
    except (ValueError, KeyError) as error:
        raise ReadError(Cause(FaultKind.DAMAGED, "its JPEG is damaged", detail=f": {error}")) from None
    return pixels


def _decode_png(data: bytes, keeps_palette_indices: bool) -> Array:
    import imagecodecs

    try:
        width, height, colour_type = _PNG_HEADER.unpack_from(data)
        _require_within_limit(height, width)
        pixels = imagecodecs.png_decode(data)
        if keeps_palette_indices and colour_type == _PNG_PALETTE:
            from PIL import Image

            pixels = np.array(Image.open(io.BytesIO(data)))
    except (RuntimeError, ValueError, OSError, SyntaxError, struct.error) as error:
        raise ReadError(Cause(FaultKind.DAMAGED, "its PNG is damaged", detail=f": {error}")) from None
    return np.atleast_3d(pixels)


def _require_within_limit(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        problem = f"its image has more than the limit of {MOST_PIXELS:,} pixels"
        raise ReadError(Cause(FaultKind.UNREADABLE, problem, detail=f": it declares {height:,} by {width:,}"))


def with_channels(images: Array, channels: int) -> Array:
    """The images as RGB for three channels, or as grey for one, without alpha. They must have any other number."""
    present = images.shape[-1]
    if present == channels:
        return images
    if channels == 3:
        return images[..., :3] if present > 3 else images[..., :1].repeat(3, axis=-1)
    if channels == 1:
        grey = images[..., 0] if present < 3 else np.rint(images[..., :3] @ _LUMA).astype(images.dtype)
        return grey[..., np.newaxis]
    raise ReadError(Cause(FaultKind.SHAPE, f"its image has {present} channels, and not {channels}"))
