import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import open_bundle, sha256, versions, write_bundle
from batchproof.bundle.history import read_history
from batchproof_training.demo import breast_cancer

# models/breast-cancer/1 is a stored bundle in format 1. These never change.
MODEL_HASH = "c775c36a7b932a3d1fd402eca2f25c1071dce2ec1405d70edf8eb960bf96495c"
ANSWERS_HASH = "ebdf03bec5728c4a3ba9515d47f1d4a4056dec796fbd0267333be4f4599ffe8e"


def test_the_ready_bundle_gives_its_pinned_bits(ready, device):
    model = load(ready, device=device)
    rows = np.column_stack(list(breast_cancer().values())[:-1])
    assert model.model_hash == MODEL_HASH
    assert sha256(model.run({"features": rows})["probabilities"].tobytes()) == ANSWERS_HASH


def test_racing_writers_get_a_version_each(ready, tmp_path):
    bundle = open_bundle(ready).in_memory()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: write_bundle(tmp_path, bundle.manifest, bundle.held), range(12)))
    assert [int(path.name) for path in versions(tmp_path)] == list(range(1, 13))
    assert [int(record.version) for record in read_history(tmp_path).written] == [*range(1, 13)]
    assert load(tmp_path).version == "12"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade batchproof"),
        ({"arithmetic": 3}, "Cannot read"),
        ({"files": {"model.onnx": "", "stats.json": "", "../x": ""}}, "the files of a bundle"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(ready, tmp_path, change, message):
    file = shutil.copytree(ready, tmp_path / "1") / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BatchproofError, match=message):
        load(tmp_path)


def test_a_finished_version_is_never_written_to(cli, ready):
    assert "never changed" in cli("export", ready / "source.onnx", "--out", ready).err
