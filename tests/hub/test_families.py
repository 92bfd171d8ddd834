"""Small models of many families, as PyTorch's exporters write them, against PyTorch itself."""

import numpy as np
import pytest

from batchproof import load
from batchproof.compiler.export import export_model


def worst_row(file, out):
    with np.load(file.with_suffix(".npz")) as saved:
        saved = dict(saved)
    text = "lengths" in saved
    options = {"max_length": 128, "pooling": None if "last" in file.name else "mean"}
    export_model(file, out, arithmetic="exact", **options if text else {})
    model = load(out, device="cpu")
    if text:
        ids = [row[:n] for row, n in zip(saved["input_ids"], saved["lengths"], strict=True)]
        rows = {"input_ids": ids, "attention_mask": list(map(np.ones_like, ids))}
    else:
        rows = {"pixel_values": saved["pixel_values"]}
    (ours,) = model.run(rows).values()
    (alone,) = model.run({name: x[:1] for name, x in rows.items()}).values()
    assert alone.tobytes() == ours[:1].tobytes()
    truth = saved["expected"].reshape(len(ours), -1)
    errors = np.mean((ours.reshape(truth.shape) - truth) ** 2, 1) / np.mean(truth**2, 1)
    return np.sqrt(errors.max())


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["BATCHPROOF_TRANSFORMERS", "BATCHPROOF_FAMILIES"])
def test_each_model_is_exact_and_within_2e_5_of_pytorch(variable, folder_in, tmp_path):
    files = sorted(folder_in(variable).glob("*.onnx"))
    errors = {file.stem: worst_row(file, tmp_path / file.stem) for file in files}
    assert errors
    assert {name: error for name, error in errors.items() if not error < 2e-5} == {}


@pytest.mark.slow
def test_mpnet_keeps_its_bits_on_rows_of_its_padding_id(cli, folder_in, tmp_path):
    """`verify` makes its rows of zeros and ones, and 1 is that id."""
    file = folder_in("BATCHPROOF_TRANSFORMERS") / "mpnet_torchscript.onnx"
    export_model(file, tmp_path, max_length=128, pooling="mean")
    assert cli("verify", tmp_path).status == 0
