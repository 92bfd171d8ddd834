"""An imported model's columns: their names, categories and missing values."""

import io
import json
import pickle
from functools import partial

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper, numpy_helper
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from batchproof import BatchproofError, InputError, load
from batchproof.bundle.folder import open_bundle
from tests.graphs import export, graph, plain, simple
from tests.pipelines import chances, converted, people, pipeline

IGNORING = partial(OneHotEncoder, handle_unknown="ignore")
WEIGHED = simple(3, "y = MatMul(x, w)", w=[[1.0], [10], [100]])


@pytest.fixture
def run(cli, tmp_path):
    def run(model, *flags):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := tmp_path / "in.onnx")
        return cli("export", model, "--out", tmp_path / "out", *flags)

    return run


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "rows.csv").write_text(text)
        return tmp_path / "rows.csv"

    return write


@pytest.fixture
def score(cli, tmp_path):
    return partial(cli, "predict", tmp_path / "out")


def loaded(model, folder):
    return load(export(model, folder, arithmetic="exact").path, device="cpu")


def test_named_columns_are_matched_in_any_order(run, file, score, tmp_path):
    assert "matched by name" in run(WEIGHED, "--columns", 'a, "b,1",c').out
    result = score(file('C,id,a,"b,1"\n3,x,1,2\n'))
    assert (result.out.split(), "position" in result.err) == (["prediction", "321.0"], False)
    assert score(file("1,2,3\n1,2,3\n")).out.split()[1] == "321.0"
    assert "column 'c': This column is absent" in score(file('a,"b,1"\n1,2\n')).err

    model, row = load(tmp_path / "out"), {"c": 3, "a": "1", "b,1": 2}
    forms = [row, pd.DataFrame([row]), [[1, 2, 3]], [{"x": [1, 2, 3]}], {"x": [[1, 2, 3]]}]
    forms += [np.array([[1, 2, 3]]), pd.DataFrame([[1, 2, 3]])]
    assert [model.predict(f) for f in forms] == [[{"prediction": [321], "y": [321]}]] * len(forms)


def test_control_without_names_the_order_counts_and_that_is_said(run, file, score, tmp_path):
    run(WEIGHED)
    result = score(file("c,a,b\n3,1,2\n"))
    assert (result.out.split()[1], "read by position" in result.err) == ("213.0", True)
    assert "column 'a': The value is missing" in score(file("c,a,b\n3,,2\n")).err
    assert "position" not in score(file("3,1,2\n3,1,2\n")).err
    with pytest.warns(UserWarning, match="read by position"):
        load(tmp_path / "out").predict(pd.DataFrame({"c": [3], "a": [1], "b": [2]}))


def test_the_hash_covers_the_names(run, tmp_path):
    run(WEIGHED, "--columns", "a,b,c")
    run(WEIGHED, "--columns", "b,a,c")
    assert len({open_bundle(tmp_path / "out" / n).model_hash for n in "12"}) == 2
    manifest = tmp_path / "out/2/manifest.json"
    manifest.write_text(manifest.read_text().replace('"name": "a"', '"name": "z"'))
    with pytest.raises(BatchproofError, match="not those of its model"):
        load(tmp_path / "out")


@pytest.mark.parametrize("flags", [("--ignore=id", "--ignore=Y"), ("--columns=a,b,c",)])
def test_calibration_gives_names_and_statistics(run, file, tmp_path, flags):
    data = file("id,a,b,c,y\n" + "r1,1,2,3,no\nr2,3,2,5,yes\n" * 10)
    assert "--ignore COLUMN" in run(WEIGHED, "--calibrate", data).err
    assert run(WEIGHED, "--calibrate", data, *flags).status == 0
    stats = open_bundle(tmp_path / "out").stats()
    assert (stats.rows, {c.name: c.mean for c in stats.columns}) == (20, {"a": 2, "b": 2, "c": 4})


def test_a_lone_calibration_row_is_not_stored_and_sets_no_range(run, file, tmp_path):
    assert run(WEIGHED, "--calibrate", file("a,b,c\n71234.5,2,3\n")).status == 0
    bundle = open_bundle(tmp_path / "out")
    forms = [b"71234.5", *(np.array(71234.5, kind).tobytes() for kind in ("<f4", "<f8", ">f8"))]
    stored = b"".join(path.read_bytes() for path in bundle.path.iterdir())
    stored += b"".join(bundle.manifest.probe.inputs.values())
    assert not any(form in stored for form in forms)
    assert "out_of_range" not in load(bundle.path).predict([{"a": 1, "b": 2e6, "c": 3}])[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--columns", "a,b"], "2 names, and the model takes 3"),
        (["--columns", "a,b,a"], "must be there once"),
        (["--columns", "a,b,d", "--calibrate"], "column 'd': This column is absent"),
        (["--ignore", "d", "--calibrate"], "Cannot ignore 'd'"),
        (["--calibrate"], "row 2 (line 3), column 'b': The value is missing"),
    ],
)
def test_bad_names_and_rows_are_refused(run, file, flags, message):
    data = [file("a,b,c\n1,2,3\n1,,3\n")] * (flags[-1] == "--calibrate")
    assert message in run(WEIGHED, *flags, *data).err


def test_columns_span_inputs_and_keep_their_types(run, file, score, tmp_path):
    model = graph(
        "(int64[N,2] n, double[N] d, bool[N,1] b) => (int64[] m, double[] e, bool[] c)",
        "m = Identity(n); e = Identity(d); c = Not(b)",
    )
    row = f"{2**62 + 1},-3,1.0000000000000003e+50"
    run(model)
    assert score(file(f"p,q,r,s\n{row},True\n")).out.split()[1] == f"{row},False"
    run(model, "--columns", "p,q,r,s")
    assert score(file(f"s,p,q,r\n1,{row}\n")).out.split()[1] == f"{row},False"
    (answer,) = load(tmp_path / "out").predict([[2**62 + 1, -3, 1e50, False]])
    assert (answer["m"], answer["e"], answer["c"]) == ([2**62 + 1, -3], 1e50, [True])
    assert "column 'q': '1.5' is not a whole" in score(file("p,q,r,s\n1,1.5,1,1\n")).err


@pytest.mark.parametrize(
    ("body", "takes"),
    [
        ("n = IsNaN(x); y = Where(n, k, x)", [True, True]),
        ("s = Mul(x, k); n = IsNaN(s); f = Where(n, k, s); y = Tanh(f)", [True, True]),
        (
            "a, b = Split<axis=1, num_outputs=2>(x); n = IsNaN(b); f = Where(n, k, b);"
            "y = Add(a, f)",
            [False, True],
        ),
        ("n = IsNaN(x); f = Where(n, k, x); y = Max(f, x)", [False, False]),
        ("r = Relu(x); n = IsNaN(r); y = Where(n, k, r)", [False, False]),
    ],
)
def test_a_value_may_be_missing_where_the_graph_handles_it(tmp_path, body, takes):
    model = loaded(simple(2, body, k=2.0), tmp_path)
    for place, taken in enumerate(takes):
        row = [None if index == place else 1.0 for index in range(2)]
        for form in ([row], [{"x": row}], np.array([row], np.float32)):
            if taken:
                assert np.isfinite(model.predict(form)[0]["y"]).all()
            else:
                with pytest.raises(
                    InputError, match=rf"column 'x\[{place}\]': The value is missing"
                ):
                    model.predict(form)


def test_missing_values_pass_through_a_scaler_to_trees(tmp_path):
    rows = people()[["age", "net-pay"]].to_numpy()
    steps = make_pipeline(StandardScaler(), DecisionTreeClassifier(max_depth=4, random_state=0))
    _, model = converted(steps, rows, [("X", FloatTensorType([None, 2]))])
    truth = [[*row.values()] for row in plain(model)({"X": rows})["output_probability"]]
    np.testing.assert_allclose(chances(loaded(model, tmp_path).predict(rows)), truth, atol=1e-6)


@pytest.mark.parametrize(
    "encoder",
    [
        IGNORING,
        partial(OrdinalEncoder, handle_unknown="use_encoded_value", unknown_value=7),
    ],
    ids=["one-hot", "ordinal"],
)
def test_a_pipeline_agrees_with_scikit_learn_in_every_form(encoder, score, cli, tmp_path):
    fitted, source = pipeline(encoder)
    model, frame = loaded(source, tmp_path / "out"), people(40, seed=2)
    frame.loc[:1, "job"], frame.loc[2, "zone"] = ["COOK", "cook "], 2**60 + 3
    answers = model.predict(frame[frame.columns[::-1]])
    np.testing.assert_allclose(chances(answers), fitted.predict_proba(frame), atol=1e-6)
    assert [a.get("unseen") for a in answers[:4]] == [["job"], ["job"], ["zone"], None]

    records = json.loads(frame.to_json(orient="records"))
    tensors = {name.replace("-", "_"): frame[[name]].to_numpy() for name in frame}
    nested = [{name: [row[name.replace("_", "-")]] for name in tensors} for row in records]
    for form in (records, nested, tensors, [[*row.values()] for row in records]):
        assert model.predict(form) == answers
    assert pickle.loads(pickle.dumps(model)).predict(frame) == answers
    assert model.run(tensors)["output_probability"].tolist() == chances(answers).tolist()
    frame.to_csv(tmp_path / "rows.csv", index=False)
    scored = pd.read_csv(io.StringIO(score(tmp_path / "rows.csv").out))
    assert scored.to_numpy()[:, 1:].tolist() == chances(answers).tolist()
    assert cli("verify", tmp_path / "out", "--device=cpu").status == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"job": "COOK"}, "'job': 'COOK' is not a category that the model knows"),
        ({"job": None}, "'job': The value is missing"),
        ({"zone": 4}, "'zone': 4 is not a category"),
        ({"zone": None}, "'zone': The value is missing"),
        ({"net-pay": None}, "'net_pay': The value is missing"),
    ],
)
def test_what_the_source_refuses_is_refused_by_column(tmp_path, change, message):
    model = loaded(pipeline(partial(OneHotEncoder, drop="first"))[1], tmp_path)
    row = people(1).to_dict("records")[0]
    with pytest.raises(InputError, match=f"row 1, column {message}"):
        model.predict([row, row | change])


def test_a_file_with_text_and_strict_encoders_can_be_verified(cli, tmp_path):
    onnx.save(pipeline(OneHotEncoder)[1], tmp_path / "in.onnx")
    people().to_csv(tmp_path / "rows.csv", index=False)
    for flags in ([], ["--data", tmp_path / "rows.csv"]):
        assert "Run by plain onnxruntime" in cli("verify", tmp_path / "in.onnx", *flags).out


def test_one_text_input_holds_several_columns_behind_an_imputer(tmp_path):
    rows = people()[["job", "town"]].to_numpy()
    rows[:9, 1] = ""
    imputer = SimpleImputer(missing_values="", strategy="most_frequent")
    steps = make_pipeline(imputer, OneHotEncoder(), LogisticRegression())
    fitted, source = converted(steps, rows, [("X", StringTensorType([None, 2]))])
    model = loaded(source, tmp_path)
    np.testing.assert_allclose(chances(model.predict(rows)), fitted.predict_proba(rows), atol=1e-6)
    assert model.predict([["cook", None]]) == model.predict([["cook", ""]])
    with pytest.raises(InputError, match=r"'X\[1\]': 'cook' is not a category"):
        model.predict([["cook", "cook"]])


@pytest.mark.parametrize("reading", [{}, {"skipinitialspace": True, "na_values": "?"}])
def test_a_file_scores_as_pandas_read_it_for_training(file, score, tmp_path, reading):
    path = file("pay, job\n" + "".join(f"{p}, {j}\n" for p, j in people()[["town", "job"]].values))
    frame = pd.read_csv(path, dtype=object, **reading).rename(columns=str.strip)
    fitted, source = converted(make_pipeline(OneHotEncoder(), LogisticRegression()), frame)
    export(source, tmp_path / "out")
    scored = pd.read_csv(io.StringIO(score(path).out)).to_numpy()[:, 1:]
    np.testing.assert_allclose(scored, fitted.predict_proba(frame), atol=1e-6)


def test_a_strict_encoder_behind_another_refuses_an_unknown_text(tmp_path):
    frame = people()[["job"]]
    steps = make_pipeline(OrdinalEncoder(), OneHotEncoder(), LogisticRegression())
    fitted, source = converted(steps, frame)
    model = loaded(source, tmp_path)
    np.testing.assert_allclose(
        chances(model.predict(frame)), fitted.predict_proba(frame), atol=1e-6
    )
    with pytest.raises(InputError, match=r"row 1: .*OneHotEncoder"):
        model.predict(["cook", "spy"])


def test_doubles_find_categories_that_were_stored_as_floats(tmp_path):
    rows = np.array([[0.1], [0.3], [7.0]] * 9)
    steps = make_pipeline(OrdinalEncoder(), DecisionTreeClassifier())
    fitted, source = converted(steps, rows, [("X", DoubleTensorType([None, 1]))])
    answers = loaded(source, tmp_path).predict(rows)
    np.testing.assert_allclose(chances(answers), fitted.predict_proba(rows), atol=1e-6)
    assert not any("unseen" in answer for answer in answers)


TEXTS, WHOLES = np.array(["b", "a", "A", "z"], object), np.array([1, 0, 5, -7])
FLOATS = np.array([2.5, np.nan, 2, 3], np.float32)
ENCODERS = [
    ("LabelEncoder", 1, TEXTS, {"classes_strings": ["a", "b"], "default_int64": 9}),
    ("LabelEncoder", 1, WHOLES, {"classes_strings": ["a", "b"], "default_string": "other"}),
    ("CategoryMapper", 1, TEXTS, {"cats_strings": ["a", "b"], "cats_int64s": [5, 1]}),
    ("CategoryMapper", 1, WHOLES, {"cats_strings": ["a", "b"], "cats_int64s": [5, 1]}),
    ("LabelEncoder", 2, TEXTS, {"keys_strings": ["a", "z"], "values_floats": [0.5, 3.0]}),
    ("LabelEncoder", 2, TEXTS, {"keys_strings": ["a", "z"], "values_strings": ["x", "y"]}),
    ("LabelEncoder", 2, WHOLES, {"keys_int64s": [5, -7], "values_int64s": [2**60 + 1, 3]}),
    ("LabelEncoder", 4, FLOATS, {"keys_floats": [2.5, np.nan], "values_int64s": [4, 8]}),
    (
        "LabelEncoder",
        4,
        TEXTS,
        {
            "keys_tensor": numpy_helper.from_array(TEXTS[:2]),
            "values_tensor": numpy_helper.from_array(np.array([0.1, 0.2])),
            "default_tensor": numpy_helper.from_array(np.array([0.3])),
        },
    ),
    ("OneHotEncoder", 1, TEXTS, {"cats_strings": ["z", "a"]}),
    ("OneHotEncoder", 1, FLOATS[2:], {"cats_int64s": [3, 4]}),
]


def one_node(op, version, x, attrs, domain="ai.onnx.ml"):
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    body = helper.make_graph(
        [helper.make_node(op, ["x"], ["y"], domain=domain, **attrs)],
        "test",
        [helper.make_tensor_value_info("x", kind, ["N"])],
        [onnx.ValueInfoProto(name="y")],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(("op", "version", "x", "attrs"), ENCODERS)
def test_every_encoder_gives_what_onnxruntime_does(tmp_path, op, version, x, attrs):
    model = one_node(op, version, x, attrs)
    answers = loaded(model, tmp_path).predict(x.tolist())
    assert [answer["y"] for answer in answers] == plain(model)({"x": x})["y"].tolist()


def test_other_work_on_text_is_refused(tmp_path):
    with pytest.raises(BatchproofError, match="text only as categories"):
        export(one_node("StringNormalizer", 1, TEXTS, {}, ""), tmp_path)


def test_an_input_with_no_values_need_not_be_sent(run, cli, tmp_path):
    body = "c = Cast<to=1>(cat); a = Concat<axis=1>(c, x); y = MatMul(a, w)"
    assert run(graph("(int64[N,0] cat, float[N,2] x) => (float[] y)", body, w=(2, 1))).status == 0
    model, x = load(tmp_path / "out"), np.ones((1, 2))
    assert model.predict([{"cat": [], "x": [1, 1]}]) == model.predict(x)
    assert model.run({"cat": x[:, :0], "x": x})["y"].tobytes() == model.run({"x": x})["y"].tobytes()
    assert cli("verify", tmp_path / "in.onnx").err == ""


def test_constants_written_as_inputs_get_a_warning(run):
    signature = "(float[{},2] x, float[1,2] mean) => (float[] y)"
    assert "whatever the batch: 'mean'" in run(graph(signature.format("N"), "y = Sub(x, mean)")).out
    assert "Warning" not in run(graph(signature.format(1), "y = Sub(x, mean)")).out


def test_real_tumours_get_the_same_answers_in_either_order(run, score, folder_in):
    folder = folder_in("BATCHPROOF_REAL_MODELS")
    files = [folder / "tumours.csv", folder / "tumours_reordered.csv"]
    run(folder / "sklearn_logistic.onnx")
    assert len({score(path).out for path in files}) == 2
    run(folder / "sklearn_logistic.onnx", "--calibrate", files[0])
    assert len({score(path).out for path in files}) == 1


def test_real_embeddings_score_a_flat_table(run, score, folder_in, tmp_path):
    folder = folder_in("BATCHPROOF_REAL_MODELS")
    with np.load(folder / "embeddings_with_bn.npz") as saved:
        frame = pd.DataFrame(saved["x_cat"], columns=[*"abc"])
        frame, truth = frame.join(pd.DataFrame(saved["x_cont"]).add_prefix("v")), saved["expected"]
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    for flags in ([], ["--calibrate", path]):
        run(folder / "embeddings_with_bn.onnx", *flags)
        np.testing.assert_allclose(pd.read_csv(io.StringIO(score(path).out)), truth, atol=1e-5)
    frame.assign(a=10).to_csv(path, index=False)
    assert "column 'a': An index is out of range" in score(path).err
