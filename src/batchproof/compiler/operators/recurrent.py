"""RNN, GRU and LSTM, unrolled. Every step reads the same copy of the weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchproof.compiler.exact.context import Context, NoExactFormError, Site
from batchproof.compiler.exact.functions import sigmoid, tanh
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.row_checks import require
from batchproof.compiler.operators.dense import times_weights
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Use,
)
from batchproof.tensors import Array

Function = Callable[[Value], Value]
State = list[Value]  # the hidden values and, for an LSTM, the cell's

_FUNCTIONS: dict[bytes, Function] = {
    b"relu": lambda x: x.op("Relu"),
    b"sigmoid": sigmoid,
    b"tanh": tanh,
}
_DEFAULTS = {"GRU": [b"sigmoid", b"tanh"], "LSTM": [b"sigmoid", b"tanh", b"tanh"], "RNN": [b"tanh"]}
_MOST_STEPS = 2048
# What enters a gate is of about this size, or the gate would always be open or shut.
_ORDINARY = 8.0


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. `x`, in each step, is already multiplied by its weights."""

    node: Node
    width: int
    functions: list[Function]  # ONNX calls them f, g and h
    weights: Array  # [gates * width, width]
    bias: Array
    times: Callable[[Value, Array], Value]

    def rnn(self, x: Value, state: State) -> State:
        return [self.functions[0](x + self._recur(state[0], slice(None)))]

    def gru(self, x: Value, state: State) -> State:
        """The gates lie side by side, each `n` wide: update, reset and hidden."""
        (h,), (f, g), n = state, self.functions, self.width
        gates = f(x.cut(1, 0, 2 * n) + self._recur(h, slice(2 * n)))
        update, reset = gates.cut(1, 0, n), gates.cut(1, n)
        if self.node.attrs.get("linear_before_reset"):
            recurred = reset * self._recur(h, slice(2 * n, None))
        else:
            recurred = self._recur(reset * h, slice(2 * n, None))
        return [(1.0 - update) * g(x.cut(1, 2 * n) + recurred) + update * h]

    def lstm(self, x: Value, state: State) -> State:
        """The gates lie side by side, each `n` wide: input, output, forget and cell."""
        (hidden, cell), (f, g, h), n = state, self.functions, self.width
        sums = x + self._recur(hidden, slice(None))
        gates = f(sums.cut(1, 0, 3 * n))
        input_gate, output_gate, forget_gate = x.builder.several(
            3, "Split", gates, axis=1, num_outputs=3
        )
        cell = forget_gate * cell + input_gate * g(sums.cut(1, 3 * n))
        return [output_gate * h(cell), cell]

    def _recur(self, h: Value, gates: slice) -> Value:
        return self.times(h, self.weights[gates].T) + self.bias[gates]


def recurrent(context: Context, node: Node) -> list[Value]:
    steps = context.layouts[node.inputs[0]].shape[0]
    if steps < 0:
        raise NoExactFormError("its number of steps is open")
    if steps > _MOST_STEPS:
        raise NoExactFormError(f"it has over {_MOST_STEPS} steps")
    if node.input(7) and context.constant(node.inputs[7]).any():
        raise NoExactFormError("it has peepholes")
    if unknown := [key for key in ("clip", "input_forget", "layout") if node.attrs.get(key)]:
        raise NoExactFormError(f"it has {unknown[0]} set")
    direction = node.attrs.get("direction", b"forward")
    backwards = [False, True] if direction == b"bidirectional" else [direction == b"reverse"]
    results = [_unroll(context, node, index, back) for index, back in enumerate(backwards)]
    outputs = []
    for index, by_direction in enumerate(zip(*results, strict=True)):
        axis = 1 if index == 0 else 0  # The first output has its steps before its directions.
        outputs.append(context.builder.concat([x.unsqueeze(axis) for x in by_direction], axis))
    return outputs


def _unroll(context: Context, node: Node, index: int, backwards: bool) -> list[Value]:
    """One direction's hidden values at every step, and its last state."""
    (x, layout), builder = context.first(node), context.builder
    weights = context.constant(node.inputs[1])[index]
    bias = context.constant(node.inputs[3])[index] if node.input(3) else np.zeros(2 * len(weights))
    steps, cell = layout.shape[0], _cell(context, node, index, bias[len(weights) :])
    bound = context.bounds[node.inputs[0]]
    site = Site(node, steps * len(weights), (bound,), _ORDINARY, context.split)
    sums = times_weights(site, x, layout, weights.T) + bias[: len(weights)]
    by_step = [sums.op("Gather", np.array(step), axis=0) for step in range(steps)]
    zeros = builder.op("Expand", np.zeros((1, cell.width)), by_step[0].cut(1, 0, 1).op("Shape"))
    state = [
        context.value(name).op("Gather", np.array(index), axis=0) if name else zeros
        for name in map(node.input, (5, 6) if node.op == "LSTM" else (5,))
    ]
    lengths, hidden = _lengths(context, node, steps), {}
    for step in reversed(range(steps)) if backwards else range(steps):
        new = getattr(cell, node.op.lower())(by_step[step], state)
        hidden[step] = new[0]
        if lengths:
            live = lengths.op("Greater", float(step))
            new = [live.op("Where", now, before) for now, before in zip(new, state, strict=True)]
            hidden[step] = live.op("Where", new[0], 0.0)
        state = new
    if lengths:
        state = [lengths.op("Greater", 0.0).op("Where", part, 0.0) for part in state]
    return [builder.concat([hidden[step].unsqueeze(0) for step in range(steps)], 0), *state]


def _cell(context: Context, node: Node, index: int, bias: Array) -> _Cell:
    weights, count = context.constant(node.inputs[2])[index], len(_DEFAULTS[node.op])
    names = _activations(node)
    if not _FUNCTIONS.keys() >= {*names}:
        raise NoExactFormError("its activations are not Relu, Sigmoid or Tanh")
    width, layout = weights.shape[1], context.layouts[node.inputs[0]]
    rows = layout.reshaped(lambda shape: (shape[1], width))
    hidden = context.bounds[next(name for name in node.outputs if name)]
    site = Site(node, len(weights), (hidden,), _ORDINARY, context.split)
    functions = [_FUNCTIONS[name] for name in names[index * count : (index + 1) * count]]
    return _Cell(
        node, width, functions, weights, bias, lambda h, w: times_weights(site, h, rows, w)
    )


def _lengths(context: Context, node: Node, steps: int) -> Value | None:
    if not node.input(4):
        return None
    lengths = context.value(node.inputs[4]).cast(np.float64)
    layout = context.layouts[node.inputs[4]]
    if layout.from_rows:
        valid = lengths.op("Equal", lengths.clip(0.0, float(steps)))
        require(valid, layout, f"A length is out of range for {node}, which takes 0 to {steps}.")
    return lengths.unsqueeze(1)


def _activations(node: Node) -> list[bytes]:
    return [name.lower() for name in node.attrs.get("activations", _DEFAULTS[node.op] * 2)]


def _bound(use: Use) -> float:
    """Hidden values stay within 1, or their start. An LSTM's cell grows by at most 1 a step."""
    node = use.node
    if not set(_activations(node)) <= {b"sigmoid", b"tanh"}:
        return np.inf
    if node.op == "GRU" and set(_activations(node)[::2]) != {b"sigmoid"}:
        return np.inf  # Only a gate from 0 to 1 takes a mean of the old value and the new.
    cell = use.bound(6) + use.x.terms([0]) if any(node.outputs[2:]) else 0.0
    return max(1.0, use.bound(5), cell)


def _layer(op: str, gates: int) -> Operator:
    example = Example(
        "t = Transpose<perm=[1,0,2]>(x); u = Add(x, start); m = ReduceMax(u, steps); "
        f"h = Transpose<perm=[1,0,2]>(m); all, last = {op}<hidden_size=4>(t, w, r, , , h); "
        "y = Transpose<perm=[1,0,2]>(last)",
        x=(3, 4),
        start=(3, 4),
        steps=[1],
        w=(1, 4 * gates, 4),
        r=(1, 4 * gates, 4),
    )
    return Operator(
        Kind.RECURRENT,
        recurrent,
        example,
        _bound,
        axes=lambda use: [use.node.attrs.get("layout", 0), 2],
        float64_reference=False,
    )


OPERATORS = {"GRU": _layer("GRU", 3), "LSTM": _layer("LSTM", 4), "RNN": _layer("RNN", 1)}
