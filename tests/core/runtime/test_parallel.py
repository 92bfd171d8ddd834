"""float32 runs made side by side keep their bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from batchproof.errors import InputError
from batchproof.runtime.engine import Engine
from batchproof.runtime.parallel import ParallelRuns
from batchproof.tensors import changed_rows, join, split
from tests.batches import alone, changed
from tests.graphs import convolution, export, plain, rows_for
from tests.lengths import LONGEST, masked_mean, rows_of


@pytest.fixture(scope="module", params=["fixed shape", "open length"])
def case(request, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("m"), {"arithmetic": "float32", "run_rows": 8}
    if request.param == "fixed shape":
        bundle, rows = export(convolution(), out, **options), rows_for(convolution(), 75)
    else:
        bundle = export(masked_mean(), out, max_length=LONGEST, **options)
        rows = rows_of(bundle.manifest.inputs, [*range(1, LONGEST)] * 2)
    return bundle, rows, alone(Engine(bundle, device="cpu", threads=1).run, rows)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_any_threads_and_any_callers_give_a_row_its_own_bits(case, threads):
    bundle, rows, expected = case
    engine = Engine(bundle, device="cpu", threads=threads)
    assert engine.threads == threads
    with ThreadPoolExecutor(4) as callers:
        for size in (3, 20, 80):
            outputs = join(list(callers.map(engine.run, split(rows, size))))
            assert not changed_rows(outputs, expected).any()


def test_a_float32_run_keeps_to_one_thread_however_many_the_engine_has(tmp_path):
    """In runs of one row, onnxruntime's threads would split each convolution's sums."""
    bundle = export(convolution(), tmp_path, arithmetic="float32", run_rows=1)
    served, rows = onnx.load(bundle.path / "model.onnx"), rows_for(convolution(), 8)
    expected = alone(plain(served), rows)
    assert changed_rows(alone(plain(served, threads=4), rows), expected).any()
    for bulk in (False, True):
        engine = Engine(bundle, device="cpu", threads=4, bulk=bulk)
        assert not changed_rows(engine.run(rows), expected).any()


def test_control_threads_within_a_run_change_bits():
    assert changed(plain(convolution(), threads=2), rows_for(convolution()))


def test_runs_overlap_and_come_back_in_order():
    all_running = threading.Barrier(3, timeout=60)

    def run(part):
        all_running.wait()
        return {"y": part}

    assert ParallelRuns(3).map(run, range(6)) == [{"y": part} for part in range(6)]


def test_a_failure_in_another_thread_reaches_the_caller():
    both_running, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def run(_):
        both_running.wait()
        if threading.current_thread() is not caller:
            raise InputError("The model fails.")
        return {}

    with pytest.raises(InputError, match="The model fails"):
        ParallelRuns(2).map(run, range(2))
