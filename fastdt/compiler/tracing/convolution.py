"""Writes a convolution into a trace, as a linear map of each patch."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastdt.compiler import ops
from fastdt.compiler.tracing.symbolic import Symbolic
from fastdt.compiler.tracing.trace import (
    Affine,
    Ids,
    Line,
    PatchAffine,
    UnsupportedError,
    constant_ids,
)


def patches_of(
    ids: Ids, kernel: Any, stride: Any, padding: Any, dilation: Any, fill: float = 0
) -> Ids:
    """[batch, channels, *sides] -> [batch, channels, *output sides, *kernel]"""
    n_sides = ids.ndim - 2
    kernel, stride, padding, dilation = (
        np.resize(x, n_sides) for x in (kernel, stride, padding, dilation)
    )
    pads = [(0, 0), (0, 0), *((x, x) for x in padding)]
    padded = np.pad(ids, pads, constant_values=constant_ids(fill))
    views = sliding_window_view(
        padded, tuple((kernel - 1) * dilation + 1), tuple(range(2, ids.ndim))
    )
    every: Any = (..., *(slice(None, None, step) for step in (*stride, *dilation)))
    return views[every]


def convolution(
    x: Symbolic,
    weight: Symbolic,
    bias: Symbolic | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Symbolic:
    if transposed:
        raise UnsupportedError("it has a transposed convolution", Line.running())
    kernels = weight.constant("a convolution's kernel")
    shifts = bias.constant("a bias") if bias else np.zeros(len(kernels), np.float32)
    sides = kernels.shape[2:]
    if groups == 1 and len(sides) == 2 and max(np.subtract(sides, stride)) > 0:
        return _image_convolution(x, kernels, shifts, stride, padding, dilation)
    if len(sides) == 1 == len(x.ids):
        x.trace.sequences.append(x.ids[0].T.copy())
    # [batch, *output sides, channels, values of one channel's patch]
    patches = np.moveaxis(patches_of(x.ids, sides, stride, padding, dilation), 1, 1 + len(sides))
    patches = patches.reshape(*patches.shape[: 2 + len(sides)], -1)
    if groups == len(kernels) == x.ids.shape[1] > 1:  # depthwise
        taps = zip(np.moveaxis(patches, -1, 0), kernels.reshape(groups, -1).T, strict=True)
        total = reduce(Symbolic.__add__, (x.new(values) * tap for values, tap in taps))
        result = (total + shifts).ids
    else:
        parts = zip(
            np.split(patches, groups, -2),
            np.split(kernels, groups),
            np.split(shifts, groups),
            strict=True,
        )
        mapped = [
            x.trace.apply(
                x.trace.intern(PatchAffine, w.reshape(len(w), -1), b),
                rows.reshape(*rows.shape[:-2], -1),
                len(w),
            )
            for rows, w, b in parts
        ]
        result = np.concatenate(mapped, -1)
    return x.new(np.moveaxis(result, -1, 1))


def _image_convolution(
    x: Symbolic, kernels: ops.Floats, bias: ops.Floats, stride: Any, padding: Any, dilation: Any
) -> Symbolic:
    """A row is a whole image, so that its patches, which overlap, are not copied."""
    images = np.pad(x.ids, [(0, 0), (0, 0), *((n, n) for n in np.resize(padding, 2))])
    # The image keeps the order in which it was computed. After a convolution, channels are last.
    first = x.ids[0]
    channels_last = len(first) > 1 and abs(first[1, 0, 0] - first[0, 0, 0]) == 1
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    rows = images.transpose(order)
    places = np.arange(rows[0].size).reshape(1, *rows.shape[1:])
    places = places.transpose(np.argsort(order).tolist())
    # [channels, *output sides, *kernel]
    patches = patches_of(places, kernels.shape[2:], stride, 0, dilation)[0]
    offsets = patches[None, :, 0, 0].transpose(order).ravel()
    run_length = int(np.gcd.reduce([len(offsets), *(np.flatnonzero(np.diff(offsets) != 1) + 1)]))
    layout = ops.Patches(
        patches[0, :, :, 0, 0].ravel().astype(np.int32),
        offsets[::run_length].astype(np.int32),
        run_length,
    )
    function = Affine(kernels.transpose(order).reshape(len(kernels), -1), bias, layout)
    ids = x.trace.apply(function, rows.reshape(len(rows), -1), len(layout.origins) * len(bias))
    return x.new(ids.reshape(len(rows), *patches.shape[1:3], -1).transpose(0, 3, 1, 2))
