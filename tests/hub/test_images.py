"""Models of images, against timm and transformers."""

import subprocess

import numpy as np
import pytest

from batchproof import load
from tests.graphs import error


@pytest.mark.slow
def test_dinov2_is_exact_and_agrees_with_pytorch(cli, folder_in, tmp_path):
    folder = folder_in("BATCHPROOF_HUB") / "dinov2"
    result = cli("export", folder / "dynamo.onnx", "--out", tmp_path, "--arithmetic=exact")
    assert result.status == 0, result.err
    model, rows = load(tmp_path, device="cpu"), np.load(folder / "rows.npz")
    with rows:
        (together,) = model.run({"pixel_values": rows["pixel_values"]}).values()
        (alone,) = model.run({"pixel_values": rows["pixel_values"][1:]}).values()
        assert error(together, rows["expected"]) < 1e-5
    assert alone.tobytes() == together[1:].tobytes()


@pytest.mark.slow
def test_files_get_the_pixels_and_answers_of_timm_and_transformers(hub_python, root, tmp_path):
    command = [hub_python, "-W", "ignore", "-m", "tests.hub.in_image_libraries", tmp_path]
    subprocess.run(command, cwd=root, check=True)
