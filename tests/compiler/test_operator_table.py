"""Tests made from the table of operators, so that a new entry is tested as it is added."""

import numpy as np
import pytest

from batchproof import BatchproofError, load
from batchproof.compiler.analysis.batch_axis import find_layouts
from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.ir.execute import open_graph
from batchproof.compiler.lowering.lower import make_exact
from batchproof.compiler.lowering.ranges import find_bounds
from batchproof.compiler.onnx_file import RUNTIME_ERRORS
from batchproof.compiler.operators import _ALL, EXACT_OPERATORS, FAMILIES
from batchproof.compiler.operators.operator import Kind, Operator, at_most
from batchproof.compiler.options import Options
from batchproof.compiler.pipeline import fold, read, trace
from tests.graphs import export, plain, rows_for, simple
from tests.operators import example

# Of a row's RMS. At full precision it is what float32 itself loses on these rows.
ERRORS = {"full": 1e-4, "int16": 2.5e-2, "int8": 0.3}
WIDTH, OUTPUTS = 32, 1024


def float_inputs(op):
    return [name for name, x in EXACT_OPERATORS[op].example.inputs.items() if isinstance(x, tuple)]


def runs_from_rows(op, name):
    """Not every input can have an axis of rows: a convolution's weights cannot."""
    model = example(op, from_rows=list(dict.fromkeys(["x", name])))
    try:
        return len(plain(model)(rows_for(model, 7))["y"]) == 7
    except RUNTIME_ERRORS:
        return False


def inputs_from_rows(op):
    return [name for name in float_inputs(op) if runs_from_rows(op, name)]


def before_a_product(op, name):
    """`name` is as the row has it, and `x` is otherwise small. The product ignores one value."""
    steps = {"x": "x = Tanh(given_x);", name: f"{name} = Identity(given_{name});"}
    alone = example(op, from_rows=list(steps))
    size = plain(alone)(rows_for(alone, 1))["y"].size
    picks = np.arange(max(WIDTH, size)) % size
    weights = np.random.default_rng(0).normal(size=(len(picks), OUTPUTS))
    weights[picks == 0, : OUTPUTS // 2] = 0
    after = (
        "as_float = Cast<to=1>(y); flat = Flatten(as_float); "
        "wide = Gather<axis=1>(flat, wide_picks); out = MatMul(wide, last_weights)"
    )
    before = " ".join(steps.values())
    return example(
        op,
        from_rows=list(steps),
        before=before,
        after=after,
        wide_picks=picks,
        last_weights=weights,
    )


def hard_rows(model, name):
    """Four ordinary rows, and then ones with huge, tiny, equal and missing values."""
    rows = rows_for(model, 20)
    flat = rows[f"given_{name}"].reshape(20, -1)
    flat[4:12, 0] = [50, -1e3, 1e5, -1e8, 99999999, 1e12, -1e20, 1e30]
    flat[12:16] *= np.float32([1e-30, 1e-6, 1e3, 1e9])[:, None]
    flat[16:19] = np.float32([0, 1, -3])[:, None]
    flat[19, 0] = np.nan
    return rows


def row_errors(op, name, precision):
    """The error of each hard row that is answered, beyond that of the source's own last bit."""
    model = before_a_product(op, name)
    source = read(model, Options())
    folded, rows = fold(trace(source)), hard_rows(model, name)
    graph = make_exact(folded.graph, folded.traced.rows.sample, precision=precision).graph
    graph.outputs = [*graph.outputs, *graph.checks]
    results = open_graph(graph, threads=1)(rows)
    ours, theirs = results.pop("out").astype(float), plain(model)(rows)["out"].astype(float)
    refused = np.any([x[:, 0] != 0 for x in results.values()] or [np.zeros(20)], axis=0)
    refused |= ~np.isfinite(ours).all(axis=1)  # The server refuses those too.
    refused |= ~np.isfinite(theirs).all(axis=1)  # The source has no answer to compare with.
    refused[19] |= not (source.table and all(column.missing for column in source.table.columns))
    assert not refused[:4].all()
    halves = np.split(np.stack([ours[~refused] - theirs[~refused], theirs[~refused]]), 2, axis=2)
    sizes = [np.sqrt(np.mean(half**2, axis=2)) for half in halves]
    return np.concatenate([error / np.maximum(size, 1) for error, size in sizes])


@pytest.mark.parametrize(
    "precision", ["full", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int16", "int8"))]
)
@pytest.mark.parametrize("op", EXACT_OPERATORS)
def test_a_hard_row_gets_the_sources_answer_or_is_refused(op, precision):
    names = inputs_from_rows(op)
    assert "x" in names
    for name in names:
        try:
            errors = row_errors(op, name, precision)
        except (BatchproofError, NoExactFormError):  # Then the model is refused, or is float32.
            assert name != "x"
        else:
            assert errors.max() < ERRORS[precision], name


@pytest.mark.parametrize("name", ["scale", "bias"])
def test_control_a_bound_that_forgets_an_input_gives_other_answers(name, monkeypatch):
    entry = _ALL["LayerNormalization"]
    monkeypatch.setitem(_ALL, "LayerNormalization", Operator(**vars(entry) | {"bound": at_most(3)}))
    assert row_errors("LayerNormalization", name, "full").max() > 0.1


def error_near_zero(op):
    """The largest error of a value, as a share of that value itself."""
    model = example(op)
    # Near 1e-6, onnxruntime's own Elu has only two digits.
    rows = {"x": np.float32([1e-2, 1e-12, 1e-15, 1e-18])[:, None] * rows_for(model, 4)["x"]}
    folded = fold(trace(read(model, Options())))
    ours = open_graph(make_exact(folded.graph, folded.traced.rows.sample).graph, threads=1)(rows)
    theirs = plain(model)(rows)["y"].astype(float)
    answered = np.isfinite(theirs) & (theirs != 0)
    return np.abs(ours["y"][answered] / theirs[answered] - 1).max(initial=0)


@pytest.mark.parametrize(
    "op", [op for op, entry in EXACT_OPERATORS.items() if entry.kind is Kind.ELEMENTWISE]
)
def test_a_function_keeps_its_digits_near_zero(op):
    assert error_near_zero(op) < 1e-3


def test_control_the_plain_formula_for_tanh_loses_them(monkeypatch):
    monkeypatch.setattr(functions, "odd_function", lambda x, size, slope: size * x.op("Sign"))
    assert error_near_zero("Tanh") > 0.1


@pytest.mark.parametrize("op", EXACT_OPERATORS)
def test_no_value_exceeds_its_bound(op):
    names = inputs_from_rows(op)
    for sizes in (np.full(len(names), 0.01), *(1 + 59 * np.eye(len(names)))):
        before = " ".join(f"t_{n} = Tanh(given_{n}); {n} = Mul(t_{n}, size_{n});" for n in names)
        factors = {f"size_{name}": size for name, size in zip(names, sizes, strict=True)}
        model = example(op, from_rows=names, before=before, **factors)
        rows = {name: x * np.float32(3) for name, x in rows_for(model, 200).items()}
        graph = read(model, Options()).graph
        bound = find_bounds(graph, find_layouts(graph, rows))["y"]
        assert np.nanmax(np.abs(plain(model)(rows)["y"].astype(float))) <= bound * (1 + 1e-6)


@pytest.mark.parametrize("op", [op for op, entry in EXACT_OPERATORS.items() if entry.moves])
def test_a_missing_value_may_be_moved_before_it_is_filled(op):
    after = "gone = IsNaN(y); out = Where(gone, filler, y)"
    table = read(example(op, after=after, filler=0.0), Options()).table
    picks_by_value = "ArgMax" in EXACT_OPERATORS[op].example.body
    assert picks_by_value or all(column.missing for column in table.columns)


def test_a_missing_value_that_went_through_a_tile_is_answered(tmp_path):
    body = "t = Tile(x, twice); gone = IsNaN(t); f = Where(gone, zero, t); y = MatMul(f, w)"
    model = simple(3, body, twice=[1, 2], zero=0.0, w=(6, 2))
    rows = {"x": np.float32([[1, np.nan, 2]])}
    answer = load(export(model, tmp_path).path).run(rows)["y"]
    assert answer == pytest.approx(plain(model)(rows)["y"], abs=1e-6)


def test_an_operator_that_the_table_lacks_has_no_bound():
    model = simple(4, "t = Tanh(x); y = Atan(t)")
    graph = read(model, Options()).graph
    bounds = find_bounds(graph, find_layouts(graph, rows_for(model)))
    assert (bounds["t"], bounds["y"]) == (1, np.inf)


def test_each_example_uses_its_operator():
    for op in EXACT_OPERATORS:
        assert op in {node.op_type for node in example(op).graph.node}


def test_the_docs_list_the_operators_that_the_table_has(root):
    lines = [f"| {name} | {', '.join(sorted(family))} |" for name, family in FAMILIES.items()]
    table = "\n".join(["| Family | Operators |", "| --- | --- |", *lines])
    page = (root / "docs/reference/operators.md").read_text()
    assert f"{table}\n\n" in page, f"Put this there:\n{table}"
