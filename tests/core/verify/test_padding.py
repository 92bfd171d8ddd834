import json

import onnx
import pytest

from tests.graphs import export, graph
from tests.lengths import LONGEST, masked_mean, plain_mean


def padding_trials(result):
    return [trial for trial in json.loads(result.out)["trials"] if trial["varied"] == "padding"]


@pytest.mark.parametrize(
    ("build", "arithmetic", "trials"),
    [(masked_mean, "exact", 4), (masked_mean, "float32", 1), (plain_mean, "exact", 1)],
)
def test_a_bundle_keeps_its_bits_at_any_padding(cli, tmp_path, build, arithmetic, trials):
    export(build(), tmp_path, max_length=LONGEST, arithmetic=arithmetic)
    result = cli("verify", tmp_path, "--json", "--device=cpu")
    assert result.status == 0, result
    assert len(padding_trials(result)) == trials


def test_control_a_mean_that_counts_the_padding_is_blamed_on_it(cli, tmp_path):
    onnx.save(plain_mean(), tmp_path / "mean.onnx")
    result = cli("verify", tmp_path / "mean.onnx", "--max-length", LONGEST)
    assert result.status == 1
    assert "The answers differ, by padding" in result.out
    assert "--max-length" in cli("verify", tmp_path / "mean.onnx").err


def test_an_output_that_grows_with_the_padding_is_compared_on_the_rows_own_part(cli, tmp_path):
    model = graph("(float[N,3,L] x) => (float[N,3,L] y)", "y = Relu(x)")
    onnx.save(model, tmp_path / "relu.onnx")
    result = cli("verify", tmp_path / "relu.onnx", "--max-length", LONGEST, "--json")
    assert result.status == 0, result
    assert len(padding_trials(result)) == 3
