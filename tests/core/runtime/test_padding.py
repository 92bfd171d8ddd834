"""Rows of any length get the bits that they get alone."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import Length
from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.errors import BatchproofError, InputError
from batchproof.runtime.binding import run_shapes
from batchproof.runtime.engine import Engine, padded_sizes
from batchproof.runtime.padding import fixed_width, fixed_widths, for_a_card, plan_runs
from batchproof.tensors import changed_rows, first_non_finite_row, join, pad, ragged, split, take
from tests.graphs import export, graph, plain, simple
from tests.lengths import LONGEST, masked_mean, plain_mean, rows_of

LENGTHS = [5, 40, 1, 7, 5, 33, 8, 9, 16, 17, 5, 2, 40, 6]
GRAPHS = {"masked": masked_mean, "plain": plain_mean}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return {
        (name, arithmetic): export(
            build(), tmp_path_factory.mktemp(name), max_length=LONGEST, arithmetic=arithmetic
        )
        for name, build in GRAPHS.items()
        for arithmetic in ("exact", "float32")
    }


def edited(bundle, **changes):
    return replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, **changes))


@pytest.mark.parametrize("arithmetic", ["exact", "float32"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_row_among_other_lengths_gets_its_own_bits(bundles, name, arithmetic, device):
    bundle = bundles[name, arithmetic]
    assert bundle.manifest.length.padding == (name == "masked")
    engine, rows = Engine(bundle, device=device), rows_of(bundle.manifest.inputs, LENGTHS)
    together = engine.run(rows)
    assert not changed_rows(together, join([engine.run(row) for row in split(rows, 1)])).any()
    source = plain(GRAPHS[name]())
    for index, row in enumerate(split(rows, 1)):
        for output, truth in source({key: array[0][None] for key, array in row.items()}).items():
            np.testing.assert_allclose(together[output][index], truth[0], atol=1e-5, strict=True)


def test_control_a_model_wrongly_said_to_take_padding_fails_its_probe(bundles):
    bundle = bundles["plain", "exact"]
    length = msgspec.structs.replace(bundle.manifest.length, padding=True)
    with pytest.raises(BatchproofError, match="other bits"):
        Engine(edited(bundle, length=length), device="cpu")


def test_control_in_float32_the_width_changes_bits_so_a_rows_own_length_must_decide_it(tmp_path):
    model = graph(
        "(float[N,L] x) => (float[N] y)", "y = ReduceSum<keepdims=0>(x, along)", along=[1]
    )
    bundle = export(model, tmp_path, max_length=LONGEST, arithmetic="float32")
    assert bundle.manifest.length.padding
    rng, engine = np.random.default_rng(0), Engine(bundle, device="cpu")
    rows = {"x": ragged(rng.standard_normal(size, np.float32) for size in LENGTHS)}
    source, singles = plain(model), list(split(rows, 1))
    alone = join([source({"x": row["x"][0][None]}) for row in singles])
    assert changed_rows(alone, source(pad(rows, {"x": (0,)}, LONGEST))).any()
    assert not changed_rows(engine.run(rows), join([engine.run(row) for row in singles])).any()


def test_no_rows_give_no_rows_and_a_long_row_is_refused(bundles):
    bundle = bundles["masked", "exact"]
    engine, rows = Engine(bundle, device="cpu"), rows_of(bundle.manifest.inputs, [3, LONGEST + 1])
    assert {len(array) for array in engine.run(take(rows, slice(0))).values()} == {0}
    with pytest.raises(InputError, match="length is from 1 to 40"):
        engine.run(rows)
    assert engine.first_failing_row(rows) == 1


@given(st.lists(st.integers(3, 300), min_size=1), st.booleans(), st.booleans())
def test_runs_hold_each_row_once_within_their_budget(sizes, padding, fixed):
    length = Length(3, 300, padding, (), 256)
    runs = list(plan_runs(np.array(sizes), length, 8, fixed=fixed))
    assert sorted(row for rows, _ in runs for row in rows) == list(range(len(sizes)))
    for rows, width in runs:
        assert len(rows) == 1 or (len(rows) <= 8 and len(rows) * width <= 256)
        for size in (sizes[row] for row in rows):
            assert size <= width if padding else size == width
            assert not fixed or width == fixed_width(size, length)
        assert not (fixed and padding) or width in fixed_widths(length)


def test_similar_lengths_share_a_run_and_a_long_row_does_not_join_them():
    runs = plan_runs(np.array([9, 200, 7, 12]), Length(1, 512, True, (), 1024), 64, fixed=False)
    assert list(runs) == [([2, 0, 3], 12), ([1], 200)]


def test_a_gpu_captures_few_shapes_and_none_without_padding(bundles):
    manifest = edited(bundles["masked", "exact"], length=Length(1, 512, True, (), 256)).manifest
    assert len(run_shapes(manifest, padded_sizes(1024))) <= 20
    assert run_shapes(bundles["plain", "exact"].manifest, [1, 4]) == []


def test_ragged_rows_are_compared_by_shape_and_bytes():
    ours = {"y": ragged([np.zeros(2), np.zeros(2), np.zeros((1, 2)), np.array([np.inf])])}
    theirs = {"y": ragged([np.zeros(2), -np.zeros(2), np.zeros((2, 1)), np.array([np.inf])])}
    assert changed_rows(ours, theirs).tolist() == [False, True, True, False]
    assert first_non_finite_row(ours) == 3


def test_the_models_hash_covers_its_tokenizer(tmp_path):
    compiled = compile_model(simple(3, "y = Relu(x)"))
    first, second = (
        publish(pack(compiled, {"tokenizer.json": text}), tmp_path) for text in (b"1", b"2")
    )
    assert first.manifest.tokenizer
    assert first.model_hash != second.model_hash
    (first.path / "tokenizer.json").write_bytes(b"2")
    files = second.manifest.files | {"model.onnx": first.model_hash}
    with pytest.raises(BatchproofError, match="not the one that its model was exported with"):
        Engine(edited(first, files=files), device="cpu")


def test_a_card_gets_longer_runs_than_the_processor(text_models):
    manifest = open_bundle(text_models / "bert").manifest
    small = structs.replace(manifest, length=structs.replace(manifest.length, run_places=256))
    on_the_cpu, on_a_card = dict(run_shapes(small, [64])), dict(run_shapes(for_a_card(small), [64]))
    assert on_a_card.keys() == on_the_cpu.keys()
    assert all(on_the_cpu[width] < rows <= 64 for width, rows in on_a_card.items())
