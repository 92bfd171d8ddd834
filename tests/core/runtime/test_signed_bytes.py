"""The form in which a device multiplies bytes, and the check that allows it."""

import numpy as np
import onnx
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import MODEL
from batchproof.runtime import integers, session
from batchproof.runtime.integers import CHECK, LEFT, OPERATIONS, RIGHT, SEVEN_BIT_RIGHT, with_signs
from batchproof.tensors import changed_rows
from tests.graphs import export, in_reference, plain, rows_for
from tests.operators import NARROW_CASES

FORMS = [(), (SEVEN_BIT_RIGHT,), (RIGHT,), (LEFT, RIGHT)]


@pytest.fixture(scope="module", params=["dense int16", "dense int8", "convolution int8"])
def bundle(request, tmp_path_factory):
    name, precision = request.param.split()
    return export(NARROW_CASES[name](), tmp_path_factory.mktemp("m"), precision=precision)


@pytest.fixture
def runtime(monkeypatch):
    """Gives this process an onnxruntime that opens `change(model)`. Returns what it was given."""

    def install(change):
        def faulty(model, options, **rest):
            opened.append(onnx.load_from_string(model))
            return real(change(model), options, **rest)

        real, opened = session.Session, []
        monkeypatch.setattr(session, "Session", faulty)
        integers.failures.cache_clear()
        return opened

    yield install
    integers.failures.cache_clear()


def has_signs(model):
    return any(tensor.data_type == onnx.TensorProto.INT8 for tensor in model.graph.initializer)


def test_the_device_multiplies_bytes_rightly(device):
    assert integers.miscomputed(0 if device == "cuda" else None) == ()


def test_the_stored_graph_is_the_one_that_the_code_describes():
    assert CHECK.file.read_bytes() == CHECK.build()


@pytest.mark.parametrize("sides", FORMS)
def test_the_expected_values_are_onnxs_own_in_every_form(sides):
    inputs, expected = CHECK.cases()
    assert not changed_rows(expected, in_reference(with_signs(CHECK.build(), sides), inputs)).any()
    assert expected.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("sides", FORMS)
def test_signs_change_no_bit_of_a_model(bundle, sides):
    model = onnx.load_from_string(with_signs(bundle.read(MODEL), sides))
    rows = rows_for(model, 4)
    unchanged = not sides or (sides, bundle.manifest.precision) == ((SEVEN_BIT_RIGHT,), "int16")
    assert has_signs(model) != unchanged
    assert not changed_rows(
        plain(onnx.load(bundle.path / MODEL))(rows), in_reference(model, rows)
    ).any()


def test_a_processor_that_gets_signs_right_is_given_them(bundle, runtime):
    # A sign on both sides takes a kernel that is right everywhere.
    def rightly(model):
        return with_signs(model, [LEFT]) if has_signs(onnx.load_from_string(model)) else model

    opened = runtime(rightly)
    load(bundle.path, device="cpu")
    assert has_signs(opened[-1])


def test_a_processor_whose_signed_kernel_saturates_gets_it_for_seven_bits_only(bundle, monkeypatch):
    monkeypatch.setattr(
        integers, "failures", lambda card, sides: ("dense",) if RIGHT in sides else ()
    )
    model = onnx.load_from_string(integers.for_device(bundle.read(MODEL), None))
    signed = [x.name for x in model.graph.initializer if x.data_type == onnx.TensorProto.INT8]
    assert all(name.startswith(SEVEN_BIT_RIGHT) for name in signed)
    assert bool(signed) == (bundle.manifest.precision == "int8")


def without_the_top_bit(content):
    """The largest weights come out too small, as they do in a kernel that saturates."""
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        if tensor.name.startswith(RIGHT) and tensor.dims:
            tensor.raw_data = (np.frombuffer(tensor.raw_data, np.uint8) & 0xBF).tobytes()
    return model.SerializeToString()


def test_control_a_processor_that_gets_signs_wrong_keeps_the_stored_form(bundle, runtime):
    opened = runtime(lambda m: without_the_top_bit(m) if has_signs(onnx.load_from_string(m)) else m)
    load(bundle.path, device="cpu")
    assert not has_signs(opened[-1])


def test_control_a_processor_that_gets_both_wrong_serves_only_full_precision(
    bundle, runtime, ready
):
    runtime(without_the_top_bit)
    with pytest.raises(BatchproofError, match=r"serves no int\d+ model.* a product of bytes"):
        load(bundle.path, device="cpu")
    assert load(ready, device="cpu").arithmetic == "exact"
