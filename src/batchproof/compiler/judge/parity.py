"""The user's own ONNX file in plain onnxruntime, against the graph that export made of it.

Each row is run alone. One that lies too far from the source's answer has only three excuses:

- The source's own answer moves about as far when its arithmetic is disturbed in the last bit. That
  is float32's noise, which cancellation or a tie can make large.
- onnxruntime departs from the standard there. `onnx.reference` must then give our answer, or
  onnxruntime must, once a tree ensemble is spelled so as to avoid its two known faults.
- The row was made to be hard, and the source gives our answer once it is widened to float64. Beside
  a huge value, float32 can lose a result so wholly that disturbing it changes little.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from math import erf, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from batchproof.bundle.stats import Parity
from batchproof.compiler.judge.distance import distances, rms
from batchproof.compiler.onnx_file import RUNTIME_ERRORS, read_onnx
from batchproof.compiler.options import Dense, LayerNorm, Options
from batchproof.tensors import Array, Tensors

Run = Callable[[Tensors], dict[str, Any]]
Answerer = Callable[[Tensors], Tensors | None]

# The mean over the rows may be this share of the limit for one.
_MEAN_SHARE = 0.2
# The source is disturbed this many times, and a row may lie this many times as far off as it moves.
_DRAWS, _NOISE_MARGIN = 8, 8
_LAST_BIT = 2.0**-22
# The judge's own lists of operators: by a part of the name, the whole name, and its start.
_SUMS = ("Conv", "Gemm", "Linear", "MatMul", "Normaliz", "Pool", "Reduce", "Softmax", "GRU", "LSTM")
_STEPS = {"Add", "Div", "Erf", "Exp", "Log", "Mul", "Pow", "Sigmoid", "Sqrt", "Sub", "Tanh"}
_DECISIONS = ("Arg", "Ceil", "Equal", "Floor", "Greater", "Less", "Round", "Sign", "TopK", "Tree")
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
    "max": lambda x: x.max(axis=0),
    "mean": lambda x: x.sum(axis=0) / max(1, len(x)),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * (1 + np.vectorize(erf)(x / sqrt(2))) / 2,
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
    "tanh": np.tanh,
}


@dataclass(frozen=True)
class Original:
    """A model as the user gave it, and the little that export was asked to change."""

    file: Path | onnx.ModelProto
    batch: int = 1  # the size that the file fixes
    # The mean and variance that calibration gave to a batch norm, by its output.
    frozen: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)
    # The axis that counts rows, in the outputs where it is not the first.
    row_axes: Mapping[str, int] = field(default_factory=dict)
    # Turns the file's outputs for a row into those that export was asked for.
    head: Callable[[Tensors, Tensors], Tensors] = lambda row, outputs: outputs

    def load(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(read_onnx(self.file) if isinstance(self.file, Path) else self.file)
        for node in model.graph.node:
            if node.output[0] in self.frozen:
                names = [f"{node.output[0]}/mean", f"{node.output[0]}/variance"]
                values = self.frozen[node.output[0]]
                model.graph.initializer.extend(map(numpy_helper.from_array, values, names))
                node.input[3:] = names
                del node.output[1:]
                for attribute in node.attribute:
                    if attribute.name == "training_mode":
                        attribute.i = 0
        return model


@dataclass(frozen=True)
class Judged:
    parity: Parity
    departing: int | None  # the smallest row whose difference nothing excuses
    nonstandard: int  # rows on which onnxruntime departs from the standard, and we do not


class _Gap(NamedTuple):
    """Between two answers for one row."""

    distance: float  # the largest of any float output
    label_differs: bool  # whether any other output does


def judge(
    source: Original,
    rows: Sequence[Tensors],
    ours: Sequence[Tensors],
    limit: float,
    usual: int,
    *,
    labels: bool = True,
) -> Judged | None:
    """None if the source answers none of the usual rows, as when onnxruntime cannot load it.

    The first `usual` rows give the figures. The others are made to be hard, and must only be within
    the limit. Without `labels`, one that differs is counted, and needs no excuse.
    """
    answers = list(map(_answerer(source, partial(_plain, source)), rows))
    theirs = {i: answer for i, answer in enumerate(answers) if answer}
    counted = [i for i in theirs if i < usual]
    if not counted:
        return None
    scales = _scales([theirs[i] for i in counted])
    gaps = {i: _gap(ours[i], theirs[i], scales) for i in theirs}
    usual_limit = limit
    if np.mean([gaps[i].distance for i in counted]) > limit * _MEAN_SHARE:
        usual_limit = limit * _MEAN_SHARE

    excuses = _Excuses(source, scales)
    departing, nonstandard = None, 0
    for i in sorted(gaps, key=lambda i: sum(x.size for x in rows[i].values())):
        row_limit = usual_limit if i < usual else limit
        wrong_label = labels and gaps[i].label_differs and not _ties(theirs[i], limit)
        if gaps[i].distance <= row_limit and not wrong_label:
            continue
        if excuses.is_noise(rows[i], theirs[i], gaps[i], row_limit):
            continue
        gap = excuses.gap_to_another_runtime(rows[i], ours[i], row_limit, hard=i >= usual)
        if gap is None:
            departing = i
            break
        gaps[i] = gap
        if i < usual:
            nonstandard += 1

    found = [gaps[i].distance for i in counted]
    changed = sum(gaps[i].label_differs for i in counted)
    mean, worst = sum(found) / len(found), max(found)
    figures = Parity("the source in onnxruntime", len(counted), mean, worst, changed)
    return Judged(figures, departing, nonstandard)


class _Excuses:
    """The cases above. Each runtime is opened only when a row needs it."""

    def __init__(self, source: Original, scales: Mapping[str, float]) -> None:
        self._scales = scales
        self._disturbed = _answerer(source, lambda: _session(_disturbed(source.load())))
        self._standard = [
            _answerer(source, lambda: _session(_with_plain_trees(source.load()))),
            _answerer(source, lambda: _reference(_with_plain_trees(source.load())), Exception),
        ]
        self._in_float64 = _answerer(
            source, lambda: _reference_in_float64(source.load()), Exception
        )

    def is_noise(self, row: Tensors, theirs: Tensors, gap: _Gap, limit: float) -> bool:
        for _ in range(_DRAWS):
            if answer := self._disturbed(row):
                noise = _gap(answer, theirs, self._scales)
                explains_label = noise.label_differs or not gap.label_differs
                if explains_label and gap.distance <= limit + _NOISE_MARGIN * noise.distance:
                    return True
        return False

    def gap_to_another_runtime(
        self, row: Tensors, ours: Tensors, limit: float, *, hard: bool
    ) -> _Gap | None:
        """None unless one of them gives our answer."""
        runtimes = [*self._standard, self._in_float64] if hard else self._standard
        for run in runtimes:
            if answer := run(row):
                gap = _gap(ours, answer, self._scales)
                if gap.distance <= limit and not gap.label_differs:
                    return gap
        return None


def first_departure(
    source: Original, row: Tensors, ours: Tensors, limit: float
) -> onnx.NodeProto | None:
    """The first node whose result for a row is not in `ours`, which has tensors by their names."""
    model = source.load()
    del model.graph.output[:]
    made = [name for node in model.graph.node for name in node.output if name in ours]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    values = _session(model)(_repeated(row, source.batch))
    for node in model.graph.node:
        for name in values.keys() & node.output:
            theirs = np.asarray(values[name])
            if theirs.shape == ours[name].shape and theirs.dtype.kind in "fiub":
                # What is not finite, such as log(0), is on its way to being dropped.
                kept = np.abs(theirs.astype(float)) < 1e18
                gap = _gap({name: ours[name][kept]}, {name: theirs[kept]}, {name: 0})
                if gap.distance > limit * _MEAN_SHARE or gap.label_differs:
                    return node
    return None


def with_head(options: Options, row: Tensors, outputs: Tensors) -> Tensors:
    """What export was asked to add after the model, in numpy. It has one output, of any name."""
    if not (options.pooling or options.normalize or options.activation):
        return outputs
    rank = 3 if options.pooling else 2
    fitting = (x for x in outputs.values() if x.ndim == rank and x.dtype == np.float32)
    x = next(fitting)[0].astype(float)
    masks = [value[0] != 0 for name, value in row.items() if "mask" in name.lower()]
    if options.pooling:
        if masks and options.pooling != "cls":
            x = x[masks[0]]
        x = _POOLINGS[options.pooling](x)
    for layer in options.dense:
        x = _layer(x, layer)
    if options.normalize:
        x = x / (np.linalg.norm(x) or 1.0)
    x = _ACTIVATIONS[options.activation or "identity"](x[: options.keep_dimensions])
    return dict.fromkeys(("embedding", "probabilities", "value"), x[None])


def _layer(x: Array, layer: Dense | LayerNorm) -> Array:
    if isinstance(layer, LayerNorm):
        return np.asarray((x - x.mean()) / sqrt(x.var() + 1e-5) * layer.scale + layer.bias)
    y = _ACTIVATIONS[layer.activation](x @ layer.weights + layer.bias)
    return y if layer.residual is None else np.asarray(y + x @ layer.residual)


def _answerer(
    source: Original,
    opener: Callable[[], Run],
    failures: type[Exception] | tuple[type[Exception], ...] = RUNTIME_ERRORS,
) -> Answerer:
    """A function from one row to its outputs, or to None if the runtime has no finite answer.

    `failures` is what that runtime raises. `onnx.reference` has no exceptions of its own.
    """

    @cache
    def opened() -> Run | None:
        try:
            return opener()
        except failures:
            return None

    model = cache(source.load)

    def answer(row: Tensors) -> Tensors | None:
        if (run := opened()) is None:
            return None
        try:
            with np.errstate(all="ignore"):
                outputs = run(_repeated(row, source.batch))
        except failures:
            return None
        arrays = {
            name: np.moveaxis(_as_array(value, model), source.row_axes.get(name, 0), 0)[:1]
            for name, value in outputs.items()
        }
        try:
            arrays = source.head(row, arrays)
        except (IndexError, ValueError):  # The row is all padding.
            return None
        finite = all(np.isfinite(x).all() for x in arrays.values() if x.dtype.kind == "f")
        return arrays if finite else None

    return answer


def _plain(source: Original) -> Run:
    if isinstance(source.file, Path) and not source.frozen:
        with suppress(*RUNTIME_ERRORS):  # `load` also lowers an IR version that onnxruntime lacks.
            return _session(source.file)
    return _session(source.load())


def _session(model: Path | onnx.ModelProto) -> Run:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    content = model if isinstance(model, Path) else model.SerializeToString()
    session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda row: dict(zip(names, session.run(names, row), strict=True))


def _reference(model: onnx.ModelProto) -> Run:
    evaluator = ReferenceEvaluator(model)
    return lambda row: dict(zip(evaluator.output_names, evaluator.run(None, row), strict=True))


def _reference_in_float64(model: onnx.ModelProto) -> Run:
    """With each float32 widened, until an output is narrowed again."""

    def widened(x: Array) -> Array:
        return x.astype(np.float64) if x.dtype == np.float32 else x

    float32 = onnx.TensorProto.FLOAT
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", float32):
                attribute.i = onnx.TensorProto.DOUBLE
    for tensor in tensors:
        if tensor.data_type == float32:
            values = widened(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    narrow = [x.name for x in model.graph.output if x.type.tensor_type.elem_type == float32]
    run_wide = _reference(model)

    def run(row: Tensors) -> dict[str, Any]:
        outputs = run_wide({name: widened(x) for name, x in row.items()})
        return outputs | {name: outputs[name].astype(np.float32) for name in narrow}

    return run


def _repeated(row: Tensors, count: int) -> Tensors:
    return {name: x.repeat(count, axis=0) for name, x in row.items()}


def _as_array(value: Any, model: Callable[[], onnx.ModelProto]) -> Array:
    """ZipMap gives a map for each row. Its node has the order of the classes."""
    if not isinstance(value, list):
        return np.atleast_1d(value)
    orders: list[list[Any]] = []
    for node in model().graph.node:
        if node.op_type == "ZipMap":
            classes = node.attribute[0]
            orders.append([*classes.ints] or [text.decode() for text in classes.strings])
    keys = next(order for order in orders if set(order) == value[0].keys())
    return np.array([[row[key] for key in keys] for row in value], np.float32)


def _disturbed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with noise in the last bit of what its arithmetic reads.

    Steps between a sum and a decision are left alone: there float32's result is the meaning.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    floats = {name for name, kind in types.items() if kind == onnx.TensorProto.FLOAT}
    deciding, rng = set[str](), np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    for node in reversed(graph.node):
        nodes.append(node)
        op, first = node.op_type, node.input[0] if node.input else ""
        for leaves in (a.floats for a in node.attribute if a.name.endswith("_weights")):
            leaves[:] = np.multiply(leaves, 1 + _LAST_BIT * rng.uniform(-1, 1, len(leaves)))
        sums = any(part in op for part in _SUMS)
        to_whole = op == "Cast" and node.output[0] not in floats
        if not sums and (to_whole or op.startswith(_DECISIONS) or deciding & {*node.output}):
            deciding.update(floats.intersection(node.input))
        elif first in floats and (sums or op in _STEPS):
            node.input[0], noise = f"disturbed {len(nodes)}", f"noise {len(nodes)}"
            low, high, seed = 1 - _LAST_BIT, 1 + _LAST_BIT, float(len(nodes))
            nodes.append(helper.make_node("Mul", [first, noise], node.input[:1]))
            nodes.append(
                helper.make_node(
                    "RandomUniformLike", [first], [noise], low=low, high=high, seed=seed
                )
            )
    del model.graph.node[:]
    model.graph.node.extend(nodes[::-1])
    return model


def _with_plain_trees(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same trees, spelled so that onnxruntime computes what docs/how-to/trees.md says."""
    for index, node in reversed(list(enumerate(model.graph.node))):
        attrs = {attribute.name: attribute for attribute in node.attribute}
        transform = attrs.get("post_transform", onnx.AttributeProto())
        if node.op_type == "TreeEnsemble" and transform.i in (1, 2):  # It swaps these.
            op = "Softmax" if transform.i == 1 else "Sigmoid"
            raw = f"{node.output[0]}/raw"
            model.graph.node.insert(index + 1, helper.make_node(op, [raw], node.output))
            node.output[0], transform.i = raw, 0
        booster = transform.s == b"LOGISTIC" and "class_weights" in attrs
        if booster and len({*attrs["class_ids"].ints}) == 1:
            # It takes a lone score for a probability unless some leaf is negative.
            attrs["class_ids"].ints[:] = [0] * (len(attrs["class_ids"].ints) + 1)
            attrs["class_weights"].floats.append(-1e-30)
            for name in ("class_treeids", "class_nodeids"):
                attrs[name].ints.append(attrs[name].ints[0])
    if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 18))
    return model


def _scales(answers: list[Tensors]) -> dict[str, float]:
    """Each float output's RMS over the rows, but for huge ones, which would hide any error."""
    scales = {}
    for name, values in answers[0].items():
        if values.dtype.kind == "f":
            sizes = np.array([rms(answer[name]) for answer in answers])
            scales[name] = rms(sizes[sizes <= max(1.0, 100 * np.quantile(sizes, 0.25))])
    return scales


def _gap(ours: Tensors, theirs: Tensors, scales: Mapping[str, float]) -> _Gap:
    distance, label_differs = 0.0, False
    for name, values in ours.items():
        if values.shape != theirs[name].shape:
            return _Gap(np.inf, label_differs)
        if values.dtype.kind == "f":
            (found,) = distances(values[None], theirs[name][None], scales[name])
            # This passes over a NaN of ours, which is no wrong answer: serving refuses the row.
            distance = max(distance, float(found))
        elif (values != theirs[name]).any():
            label_differs = True
    return _Gap(distance, label_differs)


def _ties(answer: Tensors, limit: float) -> bool:
    """Whether the two best scores are so close that either label is the source's."""
    for scores in answer.values():
        if scores.dtype.kind == "f" and scores.ndim == 2 and scores.size > 1:
            second, best = np.sort(scores[0])[-2:]
            if best - second <= limit * abs(best):
                return True
    return False
