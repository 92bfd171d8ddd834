"""Small models as PyTorch, scikit-learn and LightGBM write them, against their own answers."""

import numpy as np
import onnx
import pytest

from batchproof import load
from batchproof.bundle.folder import open_bundle
from tests.batches import alone
from tests.graphs import error, plain, rows_for

EXACT = """
    attention_opset23 bert_torchscript class_token embeddings_with_bn
    group_norm half_precision lightgbm_classifier lightgbm_regressor log_and_exp lstm
    rms_norm_opset23 sklearn_forest sklearn_imputer sklearn_input_per_column sklearn_logistic
    sklearn_ridge sklearn_text_column tabnet unet_resize
"""


@pytest.fixture
def exported(cli, folder_in, tmp_path):
    def export(name):
        result = cli(
            "export", folder_in("BATCHPROOF_REAL_MODELS") / f"{name}.onnx", "--out", tmp_path
        )
        assert result.status == 0, result.err
        return load(tmp_path, device="cpu")

    return export


@pytest.mark.parametrize("name", EXACT.split())
def test_a_model_is_exact_and_agrees_with_its_framework(name, exported, folder_in):
    model = exported(name)
    file = folder_in("BATCHPROOF_REAL_MODELS") / f"{name}.npz"
    with np.load(file) as arrays:
        rows = dict(arrays)
    expected = rows.pop("expected")
    *_, together = model.run(rows).values()
    *_, alone = model.run({name: x[1:2] for name, x in rows.items()}).values()
    assert model.arithmetic == "exact"
    assert error(together.reshape(expected.shape), expected) < (2e-3 if "half" in name else 2e-5)
    assert alone.tobytes() == together[1:2].tobytes()


def test_a_class_token_is_freed_from_its_batch_of_one(exported, folder_in):
    source = onnx.load(folder_in("BATCHPROOF_REAL_MODELS") / "class_token_fixed_batch.onnx")
    model, rows = exported("class_token_fixed_batch"), rows_for(source)
    assert model.arithmetic == "exact"
    assert error(model.run(rows)["mean"], alone(plain(source), rows)["mean"]) < 2e-6


def test_tabnets_norms_fold(exported, tmp_path):
    exported("tabnet")
    first, *others = open_bundle(tmp_path).stats().norms
    assert [norm.folded for norm in others] == [True] * 19
    assert "not read by one layer alone" in first.outcome  # Each step masks its result.


def test_a_dilated_pool_keeps_its_width(exported):
    (answer,) = exported("pool_same_dilated").predict(np.ones((1, 1, 7), np.float32))
    assert np.shape(answer["y"]) == (1, 7)


def test_a_quantised_model_says_why_it_is_not_exact(exported, cli, tmp_path):
    assert exported("static_int8").arithmetic == "float32"
    assert "QuantizeLinear, 5 nodes" in cli("inspect", tmp_path).out
