"""Plain numbers are read by simdjson, with the bits and refusals of the usual decoder."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchproof.bundle.manifest import TensorSpec
from batchproof.schema.nested import from_flat
from batchproof_service.http.protocol.numbers import read_numbers

EDGES = [
    *("0", "-0", "-0.0", "-0e1", "1E2", "1e-46", "7.006492321624086e-46", "-1e-400", "16777217"),
    *("3.4028235e38", "3.4028235677973362e38", "9007199791611905", "18446744073709551615"),
    *("-9223372036854775808", "0." + "3" * 400, "1.00000005960464477539062500000000000001"),
]
NOT_PLAIN = ["null", "NaN", "true", '"1"', '"["', "[1]", "[]", "{}", "3.5e38", "1e999", "9" * 20]
SHAPES = ["[]", "[[]]", "[1,2,3]", "[[1,2]]", "[[1,2],[3,4,5,6]]", "[[1,2,3],4]", "[[[1,2,3]]]"]
SHAPES += ["[1,[2,3,4,5,6]]", "[[1,2,[3]],4]", "[[1,2,3],[4,5,6]]", "[[1,2,3],]", "null", "7"]


def usual(text):
    return from_flat(msgspec.json.decode(text), TensorSpec("x", "float32", ())).tobytes()


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from(EDGES)
        | st.floats(-3e38, 3e38).map(repr)
        | st.integers(-(2**63), 2**64 - 1).map(str)
        | st.from_regex(r"-?[1-9]\.[0-9]{1,30}e(-[0-9]{1,2}|[12]?[0-9])", fullmatch=True),
        min_size=1,
    )
)
def test_a_number_has_the_bits_that_the_usual_decoder_gives_it(numbers):
    text = f"[{', '.join(numbers)}]".encode()
    assert read_numbers(msgspec.Raw(text), 1).tobytes() == usual(text)


def test_control_rounding_straight_to_float32_is_found():
    assert np.int64([9007199791611905]).astype("f4").tobytes() != usual(b"[9007199791611905]")


@pytest.mark.parametrize("value", NOT_PLAIN)
def test_what_is_not_a_plain_number_is_left_to_the_usual_decoder(value):
    for text in (f"[1,{value},3]", f"[[1,2,3],[1,{value},3]]"):
        assert read_numbers(msgspec.Raw(text), 3) is None


@pytest.mark.parametrize(
    "rows", [*SHAPES, *(f"[[1,2,3],[0,{value},0]]" for value in EDGES + NOT_PLAIN)]
)
def test_a_body_that_is_long_enough_for_simdjson_is_answered_like_a_short_one(client, rows):
    tensor = '{"name":"x","datatype":"FP32","shape":[2,3],"data":%s}'
    for path, body in (
        ("/v1/models/sums:predict", f'{{"instances":{rows}}}'),
        ("/v1/models/sums:predict", f'{{"instances":{rows},"row_ids":[1]}}'),
        ("/v2/models/sums/infer", f'{{"inputs":[{tensor % rows}]}}'),
    ):
        short, long = (client.post(path, content=text) for text in (body, body.ljust(2000)))
        assert (long.status_code, long.content) == (short.status_code, short.content)
