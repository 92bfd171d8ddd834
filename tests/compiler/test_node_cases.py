"""ONNX's own cases for every operator with an exact form: right, or refused in words.

exact_node_cases.txt lists those that are exact, each with its form. Add a case when it becomes so.
"""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from batchproof import BatchproofError, load
from batchproof.compiler import operators
from batchproof.compiler.export import export_model
from batchproof.compiler.frontend.opsets import BY_DEFINITION
from batchproof.compiler.operators import EXACT_OPERATORS

OPERATORS = {*EXACT_OPERATORS, *BY_DEFINITION, "Dropout"}
EXACT = Path(__file__).with_name("exact_node_cases.txt").read_text().splitlines()

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases()
    return [
        case
        for case in found
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS
    ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_weights(case):
    """The case as a model: its first input holds rows, and the others are constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, outputs = (list(map(as_array, side)) for side in case.data_sets[0])
    for declared, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
    del model.graph.input[1:]
    return model, inputs[:1], outputs


def as_written(case):
    return case.model, *(list(map(as_array, side)) for side in case.data_sets[0])


def outcome(model, inputs, outputs, out):
    try:
        onnx.save(model, file := out.with_name("case.onnx"))
        bundle, notes = export_model(file, out)
        loaded = load(bundle.path, device="cpu")
        answers = loaded.run({v.name: x for v, x in zip(model.graph.input, inputs, strict=True)})
    except BatchproofError:
        return "refused"
    for declared, truth in zip(model.graph.output, outputs, strict=True):
        moved = re.search(rf"'{declared.name}' from axis (\d+)", " ".join(notes))
        ours = np.moveaxis(answers[declared.name], 0, int(moved[1]) if moved else 0)
        tolerance = 4e-3 if truth.dtype == np.float16 else 1e-3  # ONNX's own is 1e-3.
        if (ours.shape, ours.dtype) != (truth.shape, truth.dtype) or not np.allclose(
            ours, truth, rtol=tolerance, atol=tolerance / 100
        ):
            return "wrong"
    return loaded.arithmetic


def outcomes_of(cases, folder):
    outcomes = {}
    for case in cases:
        forms = [as_written, with_weights][: len(case.model.graph.input)]
        for form in forms:
            name = f"{case.name} {form.__name__}"
            try:
                outcomes[name] = outcome(*form(case), folder / name)
            except Exception as error:
                outcomes[name] = repr(error)
    return outcomes


def no_longer_exact(outcomes):
    return [name for name in EXACT if outcomes.get(name) != "exact"]


def test_a_case_is_right_or_refused_and_one_that_was_exact_stays_so(cases, tmp_path):
    outcomes = outcomes_of(cases, tmp_path)
    assert {n: o for n, o in outcomes.items() if o not in ("exact", "float32", "refused")} == {}
    assert no_longer_exact(outcomes) == []


def test_control_an_operator_that_loses_its_exact_form_is_found(cases, monkeypatch, tmp_path):
    monkeypatch.setitem(operators._ALL, "Abs", replace(EXACT_OPERATORS["Abs"], lower=None))
    two = [case for case in cases if case.name in ("test_abs", "test_neg")]
    outcomes = dict.fromkeys(EXACT, "exact") | outcomes_of(two, tmp_path)
    assert no_longer_exact(outcomes) == ["test_abs as_written"]
