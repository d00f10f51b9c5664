"""Resizing a dataset's images as it is read."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fastdt._util.extras import require
from fastdt.data.arrays import Array, Parts
from fastdt.data.episodes import EpisodeBlock
from fastdt.spec import Space

Size = tuple[int, int]  # height, width


def resized_space(space: Space, size: Size) -> Space:
    if space.kind != "image":
        return space
    axis = _row_axis(space)
    return dataclasses.replace(space, shape=(*space.shape[:axis], *size, *space.shape[axis + 2 :]))


def resized_block(block: EpisodeBlock, spaces: Sequence[Space]) -> EpisodeBlock:
    """Gives each image the size of its space."""
    images = {space.name: space for space in spaces if space.kind == "image"}

    def resized(parts: Parts) -> Parts:
        return {
            key: resized_images(x, images[key]) if key in images else x for key, x in parts.items()
        }

    finals = block.final_observations
    return dataclasses.replace(
        block,
        observations=resized(block.observations),
        final_observations=finals and resized(finals),
    )


def resized_frame(frame: Array, size: Size | None) -> Array:
    """One image of [height, width, channels]. Without a size it stays as it is."""
    if not size:
        return frame
    space = Space("", (*size, frame.shape[2]), "image", channels_last=True)
    return resized_images(frame[None], space)[0]


def _row_axis(space: Space) -> int:
    return 0 if len(space.shape) == 2 or (len(space.shape) == 3 and space.channels_last) else 1


def resized_images(images: Array, space: Space) -> Array:
    """[rows, ...] of any height and width -> [rows, *space.shape]."""
    axis, (_, height, width, inner) = _row_axis(space), space.image_shape
    shape = images.shape[1:]
    if shape == space.shape or (*shape[:axis], height, width, *shape[axis + 2 :]) != space.shape:
        return images  # done by the reader, or of a shape that the layout refuses
    require("PIL", extra="data")
    from PIL import Image

    dtype = np.uint8 if images.dtype == np.uint8 else np.float32
    pictures = images.astype(dtype, copy=False).reshape(-1, *shape[axis : axis + 2], inner)
    result = np.empty((len(pictures), height, width, inner), dtype)
    # Pillow takes RGB bytes whole. It would read a fourth channel as transparency.
    planes = [slice(None)] if inner == 3 and dtype == np.uint8 else range(inner)
    for picture, target in zip(pictures, result, strict=True):
        for plane in planes:
            image = Image.fromarray(picture[..., plane])
            target[..., plane] = image.resize((width, height), Image.Resampling.BILINEAR)
    return result.reshape(len(images), *space.shape)
