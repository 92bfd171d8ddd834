"""Resize, one axis at a time: each new value is a fixed mix of a few old ones."""

from collections.abc import Callable
from functools import reduce
from math import ceil

import numpy as np

from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.ir.builder import Value, integers
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.portable import total
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Use,
)
from batchproof.tensors import Array

_ROUNDINGS: dict[bytes, Callable[[Array], Array]] = {
    b"ceil": np.ceil,
    b"floor": np.floor,
    b"round_prefer_ceil": lambda place: np.floor(place + 0.5),
    b"round_prefer_floor": lambda place: np.ceil(place - 0.5),
}


def resize(context: Context, node: Node) -> Value:
    (x, layout), mode = context.first(node), node.attrs.get("mode", b"nearest")
    if node.attrs.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NoExactFormError("it keeps the aspect ratio")
    if layout.is_open(*range(layout.rank)):
        raise NoExactFormError("its input has an open length")
    if mode != b"nearest" and layout.dtype.kind != "f":
        raise NoExactFormError("it interpolates integers")
    axes = [axis % layout.rank for axis in node.attrs.get("axes", range(layout.rank))]
    given = dict(zip(axes, context.constant(node.input(2), 1.0).ravel(), strict=False))
    for axis, new in enumerate(context.layouts[node.output].shape):
        old = layout.shape[axis]
        scale = np.float32(new / old if node.input(3) else given.get(axis, 1))
        if scale == 1:
            continue
        places = _places(node, old, new, scale)
        if mode == b"nearest":
            nearest = _ROUNDINGS[node.attrs.get("nearest_mode", b"round_prefer_floor")](places)
            x = x.op("Gather", integers(nearest.clip(0, old - 1)), axis=axis)
            continue
        picks, weights = _taps(node, places.astype(np.float64), old, float(scale))
        along = weights.reshape(*weights.shape, *[1] * (layout.rank - 1 - axis))
        taps = (x.op("Gather", p, axis=axis) * w for p, w in zip(picks, along, strict=True))
        x = reduce(Value.__add__, taps)  # A chain of Add nodes has one order.
    return x


def _places(node: Node, old: int, new: int, scale: np.float32) -> Array:
    """Where each new value lies among the old. In float32, so that ties fall as the source's do."""
    index, mode = np.arange(new, dtype=np.float32), node.attrs.get("coordinate_transformation_mode")
    centred: Array = (index + 0.5) / scale - 0.5
    match mode or b"half_pixel":
        case b"half_pixel":
            return centred
        case b"pytorch_half_pixel":
            return centred if new > 1 else index
        case b"half_pixel_symmetric":
            return centred + np.float32(old / 2 * (1 - new / (old * float(scale))))
        case b"align_corners":
            return index * (old - 1) / max(1, new - 1)
        case b"asymmetric":
            return index / scale
    raise NoExactFormError("it crops")


def _taps(node: Node, places: Array, old: int, scale: float) -> tuple[Array, Array]:
    """The old places and their weights, as [taps, new places]."""
    cubic, a = node.attrs["mode"] == b"cubic", node.attrs.get("cubic_coeff_a", -0.75)
    narrowing = min(1.0, scale) if node.attrs.get("antialias") else 1.0
    reach = ceil((2 if cubic else 1) / narrowing)
    picks = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    d = np.abs(picks - places) * narrowing
    weights = np.maximum(0, 1 - d)
    if cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    if node.attrs.get("exclude_outside"):
        weights = weights * ((picks >= 0) & (picks < old))
    return integers(picks.clip(0, old - 1)), weights / total(weights)


def _bound(use: Use) -> float:
    """A cubic's weights can overshoot, and a crop is filled with any value."""
    attrs = use.node.attrs
    crops = attrs.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return np.inf if attrs.get("mode") == b"cubic" or crops else use.bound(0)


OPERATORS = {
    "Resize": Operator(
        Kind.OTHER,
        resize,
        Example('y = Resize<mode="linear">(x, , scales)', x=(2, 3, 4), scales=[1.0, 1, 2, 0.5]),
        _bound,
        takes_sizes=True,
        float64_reference=False,
    ),
}
