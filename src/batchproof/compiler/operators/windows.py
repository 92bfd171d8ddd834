"""Convolution and pooling, from slices: the CPU has no float64 Conv or AveragePool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import numpy as np

from batchproof.compiler.exact import quantize
from batchproof.compiler.exact.accuracy import balance, require_bytes_hold, weighted_sums
from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.ir.builder import END, Value, integers
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.dense import add_constant, weights_bound
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Rounding,
    Use,
    always,
    first_bound,
    within_a_row,
)
from batchproof.tensors import Array


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one spatial axis. With an open length, that and `steps` are -1."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    @property
    def overhang(self) -> int:
        """The padding that the last step needs. With `ceil_mode` it can exceed `after`."""
        if self.steps < 0:
            return self.after
        reach = (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(0, reach - self.before - self.length)

    def taps(self, x: Value, axis: int) -> list[Value]:
        """For each entry of the kernel, the padded values that it meets."""
        if self.kernel == self.stride == 1 and self.before + self.length <= self.steps:
            return [x]
        starts = [tap * self.dilation for tap in range(self.kernel)]
        if self.steps < 0:  # The ends are counted back from the last value.
            return [x.cut(axis, start, start - starts[-1] or END, self.stride) for start in starts]
        span = (self.steps - 1) * self.stride + 1
        if axis == -1 and 1 < self.stride < self.kernel:
            # A slice that skips along the last axis is slow, so the taps share as few as they can.
            phases = [x.cut(axis, start, END, self.stride) for start in range(self.stride)]
            shifts = (divmod(start, self.stride) for start in starts)
            return [phases[phase].cut(axis, shift, shift + self.steps) for shift, phase in shifts]
        return [x.cut(axis, start, start + span, self.stride) for start in starts]

    def counts(self, *, with_padding: bool) -> Array:
        """How many values each step averages."""
        if self.steps < 0:
            if (self.before or self.after) and not with_padding:
                raise NoExactFormError("it leaves out its padding, and has an open length")
            return np.array([self.kernel])
        places = np.add.outer(
            np.arange(self.steps) * self.stride, np.arange(self.kernel) * self.dilation
        )
        low, high = self.before, self.before + self.length
        if with_padding:
            low, high = 0, high + self.after
        counts: Array = ((places >= low) & (places < high)).sum(axis=1)
        return counts


def conv(context: Context, node: Node) -> Value:
    weights = context.constant(node.inputs[1])
    windows = _windows(context, node, weights.shape[2:])
    return _convolve(context, node, context.value(node.inputs[0]), weights, windows)


def conv_transpose(context: Context, node: Node) -> Value:
    """A convolution, with the kernel turned round, of the input with zeros between its values."""
    (x, layout), weights = context.first(node), context.constant(node.inputs[1])
    channels, width, *kernel = weights.shape
    count, groups = len(kernel), node.attrs.get("group", 1)
    weights = np.flip(weights, tuple(range(2, weights.ndim)))
    weights = weights.reshape(groups, -1, width, *kernel).swapaxes(1, 2)
    strides, dilations = (node.attrs.get(key, [1] * count) for key in ("strides", "dilations"))
    extra, mode = node.attrs.get("output_padding", [0] * count), node.attrs.get("auto_pad", b"")
    lengths, windows = layout.shape[2:], []
    if -1 in lengths:
        raise NoExactFormError("its input has an open length")
    for i, steps in enumerate(context.layouts[node.output].shape[2:]):
        reach, cut = (kernel[i] - 1) * dilations[i], node.attrs.get("pads", [0] * count)[i]
        if "output_shape" in node.attrs or mode.startswith(b"SAME"):
            total = max(0, strides[i] * (lengths[i] - 1) + extra[i] + reach + 1 - steps)
            cut = total // 2 if mode == b"SAME_UPPER" else total - total // 2
        length = lengths[i] * strides[i]
        windows.append(Window(length, kernel[i], 1, dilations[i], reach - cut, 0, steps))
    if max(strides) > 1:
        apart = x.reshape(-1, channels, *(size for length in lengths for size in (length, 1)))
        gaps = [0] * (2 * count + 4) + [gap for stride in strides for gap in (0, stride - 1)]
        x = apart.op("Pad", integers(gaps)).reshape(-1, channels, *(w.length for w in windows))
    return _convolve(context, node, x, weights.reshape(groups * width, -1, *kernel), windows)


def _convolve(
    context: Context, node: Node, x: Value, weights: Array, windows: list[Window]
) -> Value:
    outputs, width, *kernel = weights.shape
    groups, steps = node.attrs.get("group", 1), [window.steps for window in windows]

    # Each group has its own sums, and so its own units: [rows, groups, channels, ...].
    lead = (groups,) if groups > 1 else ()
    if lead:
        x = x.reshape(0, groups, width, *(window.length for window in windows))
    weights = weights.reshape(groups, outputs // groups, width, prod(kernel))
    site = context.site(node)
    factors = site.byte_input.factors if site.byte_input else None
    x, weights = _balanced(x, weights, (*lead, width, *[1] * len(kernel)), factors)
    matrix = weights.swapaxes(2, 3).reshape(*lead, outputs // groups, -1)
    channel_axis, is_open = -len(kernel) - 1, -1 in steps

    def patches(x: Value) -> Value:
        join = partial(x.builder.concat, axis=channel_axis)
        taps = _slide(x, windows, join, multiplies=prod(kernel) > 1)
        return taps.reshape(0, *lead, matrix.shape[-1], -1)

    def columns(x: Value) -> Value:
        return x if is_open else patches(x)

    def multiply(x: Value, w: Array) -> Value:
        return x.builder.op("MatMul", w, columns(x))

    # One grid for a whole image is quickest, but along an open length it would see the padding.
    # There, each patch gets a grid of its own.
    x = _padded(x, windows, 0.0, 2 + len(lead))
    if is_open:
        x, axes, rank = patches(x), [-2], len(lead) + 3
    else:
        axes, rank = list(range(channel_axis, 0)), len(lead) + 2 + len(kernel)
    rows = context.layouts[node.inputs[0]].reshaped(lambda shape: (shape[0], *[1] * (rank - 1)))
    if site.byte_input:
        require_bytes_hold(site, site.byte_input.limit, x, axes, rows)
        places = None if is_open else prod(steps)
        product = quantize.weights_times(matrix, x, axes, site.bytes, columns, places)
    else:
        product = weighted_sums(site, x, axes, matrix, multiply, rows=rows, windowed=not is_open)
    bias = context.constant(node.input(2), 0.0).reshape(-1, *[1] * len(kernel))
    return add_constant(product.reshape(0, outputs, *steps), bias)


def max_pool(context: Context, node: Node) -> Value:
    if any(node.outputs[1:]):
        raise NoExactFormError("it returns indices")
    x, layout = context.first(node)
    if layout.dtype.kind != "f":
        raise NoExactFormError("it pools integers")
    windows = _windows(context, node, node.attrs["kernel_shape"])
    padded = _padded(x, windows, context.lowest, 2)
    pooled = _slide(padded, windows, lambda taps: reduce(lambda a, b: a.op("Max", b), taps))
    return pooled.known_nonnegative(x.nonnegative)


def average_pool(context: Context, node: Node) -> Value:
    """A chain of Add nodes has one order, so its roundings are the same everywhere."""
    x = context.value(node.inputs[0])
    windows = _windows(context, node, node.attrs["kernel_shape"])
    total = _slide(_padded(x, windows, 0.0, 2), windows, lambda taps: reduce(Value.__add__, taps))
    with_padding = bool(node.attrs.get("count_include_pad"))
    counts = reduce(
        np.multiply.outer, [window.counts(with_padding=with_padding) for window in windows]
    )
    return (total / np.maximum(counts, 1.0)).known_nonnegative(x.nonnegative)


def _balanced(
    x: Value, weights: Array, shape: tuple[int, ...], given: Array | None
) -> tuple[Value, Array]:
    """Balance the channels of each group. `weights` is [groups, outputs, channels, taps]."""
    found = [balance(np.abs(group).max(axis=2)) if given is None else given for group in weights]
    if all(factors is None for factors in found):
        return x, weights
    factors = np.array([np.ones(weights.shape[2]) if f is None else f for f in found])
    divisor = factors[:, None, :, None]
    weights = np.divide(weights, divisor, out=np.zeros_like(weights), where=divisor > 0)
    return (x * factors.reshape(shape)).known_nonnegative(x.nonnegative), weights


def _padded(x: Value, windows: Sequence[Window], fill: float, leading: int) -> Value:
    untouched = [0] * leading
    pads = [*untouched, *(w.before for w in windows), *untouched, *(w.overhang for w in windows)]
    if not any(pads):
        return x
    return x.op("Pad", integers(pads), fill).known_nonnegative(x.nonnegative and fill >= 0)


def _slide(
    x: Value,
    windows: Sequence[Window],
    combine: Callable[[list[Value]], Value],
    *,
    multiplies: bool = False,
) -> Value:
    """Combine the kernel's taps along one axis at a time.

    The last axis is the slowest to slice. So it goes first if the values multiply, and else last.
    """
    by_axis = list(enumerate(windows, start=-len(windows)))
    for axis, window in reversed(by_axis) if multiplies else by_axis:
        x = combine(window.taps(x, axis))
    return x


def _windows(context: Context, node: Node, kernel: Sequence[int]) -> list[Window]:
    count, mode = len(kernel), node.attrs.get("auto_pad", b"NOTSET")
    lengths, steps = (context.layouts[name].shape[2:] for name in (node.inputs[0], node.output))
    strides, dilations = (node.attrs.get(key, [1] * count) for key in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * count)
    windows = []
    for i in range(count):
        before, after = pads[i], pads[i + count]
        uneven = node.attrs.get("ceil_mode") or (mode.startswith(b"SAME") and strides[i] > 1)
        if lengths[i] < 0 and (uneven or lengths.count(-1) > 1):
            raise NoExactFormError("its padding depends on an open length")
        if mode.startswith(b"SAME"):
            reach = (steps[i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1
            total = max(0, reach - lengths[i])
            before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            after = total - before
        windows.append(
            Window(lengths[i], kernel[i], strides[i], dilations[i], before, after, steps[i])
        )
    return windows


def _conv_bound(use: Use) -> float:
    weights = use.constant(1)
    if weights is None:
        return np.inf
    if use.node.op == "ConvTranspose":
        weights = weights.swapaxes(0, 1)
    return use.bound(0) * weights_bound(weights.reshape(len(weights), -1), 1) + use.bound(2)


_IMAGE = (2, 4, 5)

OPERATORS = {
    "AveragePool": Operator(
        Kind.SUM,
        average_pool,
        Example("y = AveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>(x)", x=_IMAGE),
        first_bound,
        axes=within_a_row,
        float64_reference=False,
    ),
    "Conv": Operator(
        Kind.PRODUCT,
        conv,
        Example("y = Conv<pads=[1,1,1,1]>(x, w, c)", x=_IMAGE, w=(3, 2, 3, 3), c=(3,)),
        _conv_bound,
        axes=within_a_row,
    ),
    "ConvTranspose": Operator(
        Kind.PRODUCT,
        conv_transpose,
        Example("y = ConvTranspose<strides=[2,2]>(x, w, c)", x=_IMAGE, w=(2, 3, 2, 2), c=(3,)),
        _conv_bound,
        axes=within_a_row,
        float64_reference=False,
    ),
    "MaxPool": Operator(
        Kind.PICK,
        max_pool,
        Example("y = MaxPool<kernel_shape=[2,2]>(x)", x=_IMAGE),
        lambda use: np.inf if any(use.node.outputs[1:]) else use.bound(0),
        axes=within_a_row,
        rounding=Rounding.NEVER,
        in_float32=always,
        float64_reference=False,
    ),
}
