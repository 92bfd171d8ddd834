import hashlib
from dataclasses import fields

import numpy as np
import onnx

from batchproof.bundle.folder import open_bundle
from batchproof.bundle.stats import Input
from batchproof.bundle.summary import origin_lines
from batchproof.compiler.export import export_model
from batchproof.compiler.origin import file_input
from batchproof.options.training import TrainingOptions
from batchproof_training import train
from tests.graphs import simple
from tests.loans import OUTCOME, loans

BRIEF = OUTCOME | {"epochs": 1}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_record_is_enough_to_train_the_model_again_under_another_name(tmp_path):
    loans().to_csv(data := tmp_path / "loans.csv", index=False)
    first = open_bundle(train(data, out=tmp_path / "m", seed=np.int64(7), **BRIEF).path)
    origin = first.stats().origin
    assert origin.inputs == (Input("data", "loans.csv", sha256(data), 600),)
    assert origin.libraries["numpy"] == np.__version__
    assert list(origin.options) == [field.name for field in fields(TrainingOptions)]
    assert sha256(data) in first.read("report.html").decode()
    assert not any(str(tmp_path).encode() in first.read(name) for name in first.manifest.files)

    again = train(data.rename(tmp_path / "other.csv"), out=tmp_path / "m", **origin.options)
    assert open_bundle(again.path).model_hash == first.model_hash


def test_a_table_in_memory_is_known_by_its_content(models, tmp_path):
    changed = loans()
    changed.loc[599, "children"] += "0"
    path = train(loans(), test=changed, out=tmp_path, **BRIEF).path
    data, test = open_bundle(path).stats().origin.inputs
    assert (data,) == open_bundle(models / "batch-exact").stats().origin.inputs
    assert (data.name, test.role) == (None, "test")
    assert data.sha256 != test.sha256


def test_export_records_every_file_that_it_read(tmp_path):
    files = [tmp_path / name for name in ("net.onnx", "net.data", "rows.npy")]
    model = simple(30, "y = Gemm(x, w)", w=(30, 20))
    onnx.save(model, files[0], save_as_external_data=True, location="net.data")
    np.save(files[2], np.ones((9, 30), np.float32))
    bundle, _ = export_model(files[0], tmp_path / "m", calibrate=files[2], run_rows=8)
    origin = bundle.stats().origin
    assert [(x.name, x.sha256) for x in origin.inputs] == [(f.name, sha256(f)) for f in files]
    assert (origin.inputs[-1].rows, origin.options["run_rows"]) == (9, 8)


def test_exporting_a_trained_source_keeps_the_record_of_its_training(models, tmp_path):
    trained = open_bundle(models / "batch-exact")
    bundle, _ = export_model(trained.path / "source.onnx", tmp_path)
    assert bundle.stats().origin.earlier == trained.stats().origin
    assert "Its source was made by train:" in origin_lines(bundle.stats())


def test_an_older_bundle_has_nothing_to_show(ready):
    assert origin_lines(open_bundle(ready).stats()) == []


def test_a_folder_of_parquet_files_is_recorded_by_its_content(tmp_path):
    found = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        loans(seed=seed).to_parquet(
            tmp_path / name, partition_cols=["children"], basename_template="{i}.parquet"
        )
        found.append(file_input("data", tmp_path / name).sha256)
    assert found[0] == found[1] != found[2]
