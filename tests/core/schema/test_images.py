"""From an image file to an answer."""

import csv
import io
import json
import os
import pickle
import shutil
import struct
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from PIL import Image, ImageOps

from batchproof import BatchproofError, InputError, load
from batchproof.bundle.manifest import ImageRecipe
from batchproof.schema import pixels
from batchproof.schema.pixels import read_pixels
from tests.graphs import plain
from tests.images import MEAN, STD, b64, check_same_bits, exported, files, network, picture, saved

RECIPE = ImageRecipe(20, (16, 16), "bilinear", "round", MEAN, STD)
FILES = files()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("images") / "photos")


@pytest.fixture(scope="module")
def model(photos):
    return load(photos, device="cpu")


def read(file, **changes):
    return read_pixels(file, structs.replace(RECIPE, **changes), 10**6)


def in_training(file):
    """The usual loader, Resize(20), CenterCrop(16) and Normalize, and the network's own answer."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    size = [int(20 * side / min(image.size)) for side in image.size]
    left, top = (round((side - 16) / 2) for side in size)
    kept = np.array(image.resize(size, Image.Resampling.BILINEAR))[top : top + 16, left : left + 16]
    x = ((kept / 255 - MEAN) / STD).transpose(2, 0, 1).astype("f4")
    scores = np.exp(plain(network())({"x": x[None]})["y"][0])
    return scores / scores.sum()


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gets_the_answer_that_training_would_give(model, kind):
    (answer,) = model.predict([FILES[kind]])
    assert list(answer["probabilities"]) == ["cat", "crane (1)", "dog", "crane (3)", "owl"]
    ours = list(answer["probabilities"].values())
    np.testing.assert_allclose(ours, in_training(FILES[kind]), atol=1e-5)


def test_control_a_file_that_is_not_turned_gets_another_answer():
    assert np.abs(in_training(FILES["orientation 6"]) - in_training(FILES["baseline"])).max() > 1e-2


def test_16_bits_of_grey_are_scaled_and_not_clipped():
    grey = picture().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert read(saved(deep, "PNG")).tobytes() == read(saved(grey, "PNG")).tobytes()


def test_a_palette_with_transparency_gives_its_colours_without_a_warning():
    palette = picture().quantize(16)
    clear = saved(palette, "PNG", transparency=bytes(range(0, 160, 10)))
    assert read(clear).tobytes() == read(saved(palette, "PNG")).tobytes()


def test_only_the_middle_of_a_thin_strip_is_resized(monkeypatch):
    assert read(saved(picture(1, 65_535), "PNG"), resize=4096).shape == (16, 16, 3)  # not 2**40
    whole = read(FILES["tall"]).astype(int)
    monkeypatch.setattr(pixels, "_MOST_RESIZED", 0)
    assert np.abs(read(FILES["tall"]) - whole).max() <= 1


def test_every_form_of_row_gives_the_same_bits_alone_and_together(model, tmp_path):
    every = list(FILES.values())
    assert model.predict(every) == [model.predict([file])[0] for file in every]
    file, path = FILES["orientation 6"], tmp_path / "a.jpg"
    path.write_bytes(file)
    expected = model.predict([file])
    with Image.open(path) as image:
        forms = [path, str(path), file, image, b64(file), {"image": b64(file)}]
        assert [model.predict(form) for form in forms] == [expected] * len(forms)
        assert model.predict(forms) == expected * len(forms)
    assert model.predict(pd.DataFrame({"path": [str(path)]})) == expected
    assert pickle.loads(pickle.dumps(model)).predict([file]) == expected
    assert model.predict([]) == []


def png_header(width, height):
    """A PNG that claims a size, and has no pixels to decode."""
    file = bytearray(saved(picture(1, 1), "PNG"))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *((FILES[kind][:-40], "cut short") for kind in ("baseline", "alpha", "WebP")),
        (FILES["progressive"][:-40], "cut short"),
        (FILES["progressive"] + b"\xff\xda" * 300, "over 256 scans"),
        *((saved(picture(), kind), "not a JPEG, PNG or WebP") for kind in ("GIF", "TIFF", "BMP")),
        (b"", "not a JPEG"),
        (png_header(12_000, 10_001), "12,000 by 10,001 pixels, over the limit of 120,000,000"),
        (png_header(1, 70_000), "a side may have"),
        ({"b64": "data:image/png;base64,AAAA"}, "not a file in base64"),
        (b64(FILES["grey"]) | {"id": 7}, "no other key"),
        ("absent.jpg", "absent.jpg: No such file"),
        (np.zeros((16, 16, 3), np.uint8), "Image.fromarray"),
        (picture().convert("F"), "mode F"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_is_no_whole_image_is_named(model, row, message):
    with pytest.raises(InputError, match=f"In row 1: .*{message}"):
        model.predict([FILES["baseline"], row])


def test_a_decoder_that_gives_other_pixels_is_noticed_at_load(photos, monkeypatch):
    monkeypatch.setattr(Image.Image, "transpose", lambda image, turn: image)
    with pytest.raises(BatchproofError, match="decode to other pixels"):
        load(photos, device="cpu")


def test_the_hash_covers_the_recipe(photos, model, tmp_path):
    assert load(exported(tmp_path / "other", resample="bicubic")).model_hash != model.model_hash
    copy = shutil.copytree(photos, tmp_path / "changed/1")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["image"]["resize"] = 18
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BatchproofError, match="not those of its model"):
        load(copy, device="cpu")


def test_predict_names_each_file_of_a_folder(photos, model, cli, tmp_path):
    kinds = {"b.JPG": "baseline", "day 2/a.png": "alpha", "._b.JPG": "grey", "c.heic": "grey"}
    (tmp_path / "day 2").mkdir()
    for name, kind in kinds.items():
        (tmp_path / name).write_bytes(FILES[kind])
    result = cli("predict", photos, tmp_path, "--top-k=1")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["file"] for row in rows] == ["b.JPG", "day 2/a.png"]
    for row in rows:
        (answer,) = model.predict([tmp_path / row["file"]], top_k=1)
        assert answer["probabilities"] == {row["top_1"]: float(row["top_1_probability"])}
    assert "Left out 1 file not named as JPEG, PNG or WebP, such as c.heic" in result.err
    assert cli("predict", photos, tmp_path / "b.JPG").out.splitlines()[1].startswith("b.JPG,")
    assert cli("verify", photos, "--data", tmp_path).status == 0

    (tmp_path / "cut.jpg").write_bytes(FILES["baseline"][:-40])
    result = cli("predict", photos, tmp_path)
    assert (result.status, "cut.jpg: The image is damaged" in result.err) == (2, True)


@pytest.mark.slow
def test_the_decoder_gives_the_same_bits_without_simd(photos):
    check_same_bits([sys.executable], os.environ | {"JSIMD_FORCENONE": "1"}, photos)
