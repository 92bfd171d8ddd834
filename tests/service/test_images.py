"""Image files over HTTP, and in the decision log."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image

import batchproof
from tests.images import b64, exported, files, picture, saved
from tests.wire import predict, serving

pytestmark = pytest.mark.slow

FILES = list(files().values())
PREDICT, INFER = "/v1/models/photos:predict", "/v2/models/photos/infer"
MOST_BYTES = 2**23


@pytest.fixture(scope="module")
def models(tmp_path_factory, ready):
    folder = tmp_path_factory.mktemp("images") / "models"
    exported(folder / "photos")
    shutil.copytree(ready.parent, folder / "table")
    return folder


@pytest.fixture(scope="module")
def model(models):
    return batchproof.load(models / "photos", device="cpu")


@pytest.fixture(scope="module")
def client(models):
    flags = [f"--decision-log={models.with_name('log')}", f"--max-body-bytes={MOST_BYTES}"]
    with serving(models, *flags, "--max-image-pixels=2000000") as (_, client):
        yield client


def answers(response):
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def test_files_get_their_own_bits_beside_any_others_and_beside_bad_ones(client, model):
    sent = [file for good in FILES for file in (good, good[: len(good) // 2])]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda file: predict(client, "photos", [b64(file)]), sent))
    expected = model.predict(FILES)
    assert [answers(response)[0] for response in responses[::2]] == expected
    assert answers(predict(client, "photos", list(map(b64, FILES)))) == expected
    # The first frame of one file is whole, though its second is lost.
    assert [response.status_code for response in responses[1::2]].count(400) >= len(FILES) - 1


def test_a_file_of_megabytes_is_one_row(client, model):
    noise = np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)
    large = saved(Image.fromarray(noise), "PNG", compress_level=0)
    expected = model.predict([FILES[0], large])
    assert answers(predict(client, "photos", [b64(FILES[0]), b64(large)])) == expected
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(large)["b64"]]}
    (output,) = client.post(INFER, json={"inputs": [tensor]}).json()["outputs"]
    assert output["data"] == list(expected[1]["probabilities"].values())


def test_top_k_is_for_each_request_and_for_any_classifier(client, model, ready):
    for count in (2, None):
        body = {"instances": [b64(FILES[0])], "top_k": count}
        sent, expected = answers(client.post(PREDICT, json=body)), model.predict(FILES[:1], count)
        assert json.dumps(sent) == json.dumps(expected)
    for verb in ("predict", "explain"):
        body = {"instances": [[1.0] * 30], "top_k": 1}
        (answer,) = answers(client.post(f"/v1/models/table:{verb}", json=body))
        assert list(answer["probabilities"]) == [str(answer["prediction"])]
    assert client.post(PREDICT, json={"instances": [b64(FILES[0])], "top_k": 0}).status_code == 400


def test_over_v2_a_file_is_one_element_of_bytes(client, model):
    assert client.get("/v2/models/photos").json()["inputs"] == [
        {"name": "image", "datatype": "BYTES", "shape": [-1]}
    ]
    expected = np.array([list(x["probabilities"].values()) for x in model.predict(FILES[:2])], "f4")
    with triton.InferenceServerClient(client.base_url.netloc.decode()) as theirs:
        image = triton.InferInput("image", [2, 1], "BYTES")
        image.set_data_from_numpy(np.array(FILES[:2], object)[:, None])
        found = theirs.infer("photos", [image]).as_numpy("probabilities")
    assert found.tobytes() == expected.tobytes()
    raw = client.post(INFER, content=FILES[0], headers={"inference-header-content-length": "0"})
    assert raw.content.endswith(expected[0].tobytes())


@pytest.mark.parametrize(
    "change",
    [{"shape": [2]}, {"shape": []}, {"datatype": "UINT8"}, {"data": [7]}, {"data": None}],
)
def test_a_tensor_that_holds_no_files_gets_400(client, change):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(FILES[0])["b64"]]}
    assert client.post(INFER, json={"inputs": [tensor | change]}).status_code == 400


def test_the_server_opens_no_path_and_fetches_no_url(client, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])
    for row in (str(path), {"image": str(path)}, {"url": f"{client.base_url}/v2"}):
        response = predict(client, "photos", [b64(FILES[0]), row])
        assert response.status_code == 400
        assert response.json()["error"].startswith('In row 1: Expected an image file as {"b64"')


def test_pixels_are_limited_in_a_file_and_in_a_request(client):
    large = predict(client, "photos", [b64(saved(Image.new("1", (2000, 1001)), "PNG"))])
    assert (large.status_code, "over the limit of 2,000,000" in large.text) == (400, True)
    most = MOST_BYTES // (16 * 16 * 3)
    many = predict(client, "photos", [b64(b"")] * (most + 1))
    assert (many.status_code, f"at most {most:,}" in many.text) == (413, True)


def test_verify_tries_a_served_model_of_images(client, cli):
    assert cli("verify", f"{client.base_url}/v2/models/photos").status == 0


def test_the_log_keeps_a_file_replays_it_and_forgets_it(client, models, cli):
    log, file = models.with_name("log"), saved(picture(300, 200, seed=9))
    text, named = b64(file)["b64"].encode(), {"x-request-id": "photo"}

    def lines():
        every = (line for path in log.glob("*.jsonl") for line in path.read_bytes().splitlines())
        return [line for line in every if text in line]

    client.post(PREDICT, json={"instances": [b64(file)], "top_k": 1}, headers=named)
    client.post(INFER, content=file, headers=named | {"inference-header-content-length": "0"})
    assert [len(line) < 2 * len(file) for line in lines()] == [True, True]
    found = batchproof.replay(log, models, id="photo")
    assert (found.status, found.same) == (0, 2)
    log = shutil.copytree(log, log.with_name("copy"))  # which no server is writing to
    assert cli("forget", log, "--request-id=photo").status == 0
    assert (lines(), batchproof.replay(log, models).status) == ([], 0)
