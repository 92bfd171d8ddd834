"""Texts and rows of an open length, from Python and from files."""

import csv
import json

import numpy as np
import onnx
import pandas as pd
import pytest

from batchproof import InputError, load
from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.compiler.export import export_model
from batchproof.schema import (
    schema_for,
)
from batchproof.schema.text_input import LONGEST_TEXT
from tests.bert import VOCABULARY, WIDTH, texts, tokenizer_json, write_bert
from tests.graphs import graph

LONG = "the loan " * 40
AWKWARD = ["text", "007", "N/A", "", ' 1,5; "late"', "1.50", LONG]


@pytest.fixture(scope="module")
def model(text_models):
    return load(text_models / "bert", device="cpu")


@pytest.fixture(scope="module")
def signal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signal")
    source = graph("(float[N,L,2] x) => (float[N,L,3] y)", "y = MatMul(x, w)", w=(2, 3))
    onnx.save(source, folder / "in.onnx")
    return export_model(folder / "in.onnx", folder / "m", max_length=6)[0].path


def scored(cli, model, data, *flags):
    result = cli("predict", model, data, "--out", data.with_name("out.jsonl"), *flags)
    assert result.status == 0, result.err
    return [json.loads(line) for line in data.with_name("out.jsonl").read_text().splitlines()]


def vectors(lines):
    return [[line[f"prediction_{place}"] for place in range(WIDTH)] for line in lines]


def test_a_text_has_one_answer_in_every_form_and_company(model):
    rows = texts(20)
    alone = [model.predict([text])[0] for text in rows]
    assert model.arithmetic == "exact"
    for form in (rows, np.array(rows), pd.DataFrame({"a": rows}), [{"a": text} for text in rows]):
        assert model.predict(form) == alone


def test_a_pair_is_its_tokens_and_their_types(model):
    ids = [VOCABULARY.index(token) for token in ("[CLS]", "loan", "[SEP]", "card", "[SEP]")]
    row = {"input_ids": ids, "attention_mask": [1] * 5, "token_type_ids": [0, 0, 0, 1, 1]}
    assert model.predict([("Loan", "card")]) == model.predict([row])
    assert model.predict(["loan"]) == model.predict([ids[:3]])


def test_only_a_text_past_the_longest_length_is_cut_and_says_so(model):
    shorter, fits, cut = model.predict(["the " * 61, "the " * 62, "the " * 63])
    assert "truncated" not in fits
    assert cut == fits | {"truncated": True}
    assert shorter != fits


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        pytest.param("a" * (LONGEST_TEXT + 1), "over the limit of 100,000", id="huge"),
        pytest.param("a\ud800", "lone surrogate", id="surrogate"),
        (None, "Expected a text"),
        (7, "Expected a text"),
        (["a", "b", "c"], "Expected a text"),
        ([], "empty"),
        ([2.5], "not a whole number"),
        ([2] * 65, "takes 1 to 64"),
        ([2, 5000], "out of range"),
    ],
)
def test_a_bad_row_is_named(model, row, problem):
    with pytest.raises(InputError, match=f"In row 1.*{problem}"):
        model.predict(["the", row])


@pytest.mark.parametrize(("mask", "problem"), [([1], "one length"), ([0, 0], "all padding")])
def test_a_mask_must_fit_its_row(mask, problem):
    specs = [TensorSpec(name, "int64", (-1,)) for name in ("ids", "mask")]
    schema = schema_for(specs, None, Length(1, 8, padding=True, masks=("mask",), run_places=8))
    with pytest.raises(InputError, match=problem):
        schema.check(schema.encode_rows([{"ids": [2, 3], "mask": mask}]))


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".jsonl", ".parquet", ".npy"])
def test_a_files_texts_are_taken_as_they_are(suffix, model, text_models, cli, tmp_path):
    frame, data = pd.DataFrame({"body": AWKWARD}), tmp_path / f"in{suffix}"
    {
        ".txt": lambda: data.write_text("\r\n".join(AWKWARD)),
        ".csv": lambda: frame.to_csv(data, index=False),
        ".jsonl": lambda: frame.to_json(data, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(data),
        ".npy": lambda: np.save(data, AWKWARD),
    }[suffix]()
    lines = scored(cli, text_models / "bert", data)
    assert vectors(lines) == [answer["embedding"] for answer in model.predict(AWKWARD)]
    assert [line["truncated"] for line in lines] == [text == LONG for text in AWKWARD]


def test_two_columns_beside_the_kept_ones_are_pairs(model, text_models, cli, tmp_path):
    data, pairs = tmp_path / "in.csv", list(zip(texts(300), texts(300, seed=1), strict=True))
    with data.open("w", newline="") as file:
        csv.writer(file).writerows([("q", "d", "id"), *((*p, n) for n, p in enumerate(pairs))])
    lines = scored(cli, text_models / "bert", data, "--keep=id")
    assert vectors(lines) == [answer["embedding"] for answer in model.predict(pairs)]
    assert lines[-1]["id"] == "299"
    assert "--keep" in cli("predict", text_models / "bert", data).err


def test_each_row_of_numbers_keeps_its_own_length(signal, cli, tmp_path):
    model, rows = load(signal, device="cpu"), [[[1, 2.5]], [[0.5, 1], [2, 3], [4, 5]]]
    uneven = [row.tolist() for row in model.run({"x": rows})["y"]]
    assert list(map(len, uneven)) == [1, 3]
    assert model.run({"x": np.array(rows[1:])})["y"].tolist() == uneven[1:]
    assert [answer["y"] for answer in model.predict(rows)] == uneven
    pd.DataFrame({"x": rows}).to_parquet(tmp_path / "in.parquet")
    assert [line["prediction"] for line in scored(cli, signal, tmp_path / "in.parquet")] == uneven
    for bad in ([[1, None]], [[1]], [1, 2], "1"):
        with pytest.raises(InputError, match="In row 1"):
            model.predict([rows[0], bad])


@pytest.mark.parametrize(
    ("content", "flags", "problem"),
    [
        ("{}", [], "not a tokenizer.json"),
        (tokenizer_json([*VOCABULARY, "more"]), [], "came with the model"),
        (tokenizer_json(), ["--max-length=2"], "no room"),
        (tokenizer_json(), ["--shape=input_ids=8"], "fixed length of 8"),
    ],
    ids=["damaged", "another model's", "too short", "fixed"],
)
def test_export_refuses_a_tokenizer_that_cannot_serve(content, flags, problem, cli, tmp_path):
    source, tokenizer = write_bert(tmp_path)
    tokenizer.write_text(content)
    result = cli("export", source, "--out", tmp_path / "m", "--tokenizer", tokenizer, *flags)
    assert result.status == 2
    assert problem in result.err
