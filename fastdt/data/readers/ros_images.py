"""Decodes ROS images to uint8 arrays of [height, width, channels], in RGB or grey."""

import io
from typing import Any

import numpy as np

from fastdt._util.extras import require
from fastdt.data.arrays import Array
from fastdt.spec import MAX_VALUES

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_RGB, _BGR = slice(3), slice(2, None, -1)
# The bytes of a pixel, and which of them to take. OpenCV's three channels are BGR.
_ENCODINGS = {
    "rgb8": (3, _RGB),
    "rgba8": (4, _RGB),
    "bgr8": (3, _BGR),
    "bgra8": (4, _BGR),
    "8UC3": (3, _BGR),
    "mono8": (1, _RGB),
    "8UC1": (1, _RGB),
}


def decode_image(topic: str, message: Any) -> Array:
    if hasattr(message, "format"):
        return _decompress(topic, message)
    if message.encoding not in _ENCODINGS:
        raise ValueError(
            f"{topic} has the encoding {message.encoding!r}, "
            f"but only {', '.join(_ENCODINGS)} can be read"
        )
    depth, channels = _ENCODINGS[message.encoding]
    height, width, step = message.height, message.width, message.step  # rows may be padded
    if not 0 < width * depth <= step or not 0 < height * step == len(message.data):
        raise ValueError(
            f"{topic} has an image of {width} x {height} pixels, in rows of {step} bytes, "
            f"with {len(message.data):,} bytes of data"
        )
    rows = message.data.reshape(height, step)[:, : width * depth]
    return rows.reshape(height, width, depth)[..., channels]


def _decompress(topic: str, message: Any) -> Array:
    require("PIL", extra="ros")
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(message.data), formats=["JPEG", "PNG"])
    except UnidentifiedImageError:
        raise ValueError(f"{topic} is {message.format!r}, which is no JPEG or PNG image") from None
    if image.mode not in ("L", "RGB", "RGBA") or "bayer" in message.format:
        raise ValueError(f"{topic} is {message.format!r}, which is not 8-bit colour or grey")
    if image.height * image.width > MAX_VALUES:
        raise ValueError(f"{topic} has an image of over {MAX_VALUES:,} pixels")
    # image_transport compresses with OpenCV, which takes its input for BGR even if it was RGB.
    channels = _BGR if "compressed rgb" in message.format else _RGB
    return np.atleast_3d(np.asarray(image))[..., channels]
